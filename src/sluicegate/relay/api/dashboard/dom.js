// Builds and updates the page. Text only ever enters it as text nodes, never as markup.

const RESTING_MS = 60000; // a pointer that has lain still for this long holds nothing still

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

export const $ = (id) => document.getElementById(id);

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Give `parent` these children, keeping the nodes it has, and with them focus and selection. */
export function show(parent, ...children) {
  const focused = document.activeElement;
  morphChildren(parent, fill(document.createDocumentFragment(), {}, children));
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function morphChildren(parent, model) {
  const spare = new Map();
  for (const node of parent.childNodes)
    spare.set(identity(node), [...(spare.get(identity(node)) ?? []), node]);
  const pairs = [...model.childNodes].map((next) => [spare.get(identity(next))?.shift(), next]);
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const [kept, next] of pairs) {
    if (kept) morph(kept, next);
    if (kept && kept === place) place = place.nextSibling;
    else parent.insertBefore(kept ?? next, place);
  }
}

function morph(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  node.onclick = model.onclick;
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morphChildren(node, model);
}

// What is under the pointer stays where it is, so that a click lands on what was aimed at.

const drawn = new WeakMap();
let pointed = null;
let pointedAt = 0;

document.addEventListener("pointermove", (event) => {
  pointed = event.pointerType === "touch" ? null : (event.target.closest?.("[data-steady]") ?? null);
  pointedAt = event.timeStamp;
});
document.documentElement.addEventListener("pointerleave", letGo);

export function letGo() {
  pointed = null;
}

const held = () => (performance.now() - pointedAt < RESTING_MS ? pointed : null);

/**
 * The items to draw in `list`. Under the pointer they keep their places, and one that has left is
 * marked `gone`. New ones wait, unless the list `grows` at its end. The one with the focus always stays.
 */
export function steady(list, subject, items, id, grows = false) {
  const before = drawn.get(list)?.subject === subject ? drawn.get(list).items : [];
  const fresh = new Map(items.map((item) => [id(item), item]));
  const isHeld = list === held() && before.length > 0;
  const focus = document.activeElement?.closest("li[data-key], tr[data-key]");
  const stays = (item) =>
    isHeld || (list.contains(focus) && focus.dataset.key === id(item) && !fresh.has(id(item)));
  const kept = before.filter(stays).map((item) => fresh.get(id(item)) ?? { ...item, gone: true });
  const known = new Set(kept.map(id));
  const others = items.filter((item) => !known.has(id(item)));
  const shown = isHeld ? [...kept, ...(grows ? others : [])] : [...others, ...kept];
  drawn.set(list, { subject, items: shown });
  return { shown, waiting: isHeld && !grows && others.length > 0 };
}

/** Redraw, and scroll by as much as the list under the pointer was pushed down. */
export function anchored(draw) {
  const list = held();
  const top = list?.getBoundingClientRect().top;
  draw();
  const pushed = list?.offsetParent ? list.getBoundingClientRect().top - top : 0;
  if (pushed) {
    document.body.style.minHeight = `${scrollY + pushed + innerHeight}px`;
    scrollBy(0, pushed);
  }
}
