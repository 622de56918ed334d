// The API's reports as pieces of the page.

import { html, svg } from "./dom.js";
import { ago, dateTime, number, size, until, visible } from "./format.js";

export const STATES = [
  "scheduled", "queued", "sending", "delivered", "dead", "expired", "halted", "cancelled", "superseded",
];

const TONES = {
  good: ["running", "delivered"],
  busy: ["queued", "sending", "limit", "turn"],
  warn: ["paused", "expired", "slow_down", "retry"],
  bad: ["dead", "hold", "destination", "template", "store", "no_relay"],
};
const HEADLINES = {
  uninstalled: "Uninstalled",
  paused: "Paused",
  no_relay: "Not dispatched",
  destination: "Held",
  template: "Templates do not fit",
  not_before: "Scheduled",
  batch: "Filling a batch",
  store: "Store at fault",
  slow_down: "Told to slow down",
  retry: "Waiting to retry",
  limit: "At its limit",
  turn: "Moving",
};

const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "neutral";
const flowTone = (flow) => tone(flow.waiting?.reason ?? flow.state);
const keyName = (key) => visible(key) || "(default key)";

export const link = (place) => `#${new URLSearchParams(place)}`;
export const pill = (word) => html("span", { class: `pill ${tone(word)}` }, word.replace("_", " "));

export function flowLink(flow, current) {
  const { queued, dead } = flow.counts;
  const notes = [
    flow.state !== "running" && flow.state,
    ["destination", "template", "store", "no_relay"].includes(flow.waiting?.reason) && "held",
    `${number(queued)} queued`,
    dead && `${number(dead)} dead`,
  ];
  return html(
    "a",
    {
      "data-key": flow.name,
      href: link({ flow: flow.name }),
      class: flowTone(flow),
      "aria-current": current && "page",
    },
    html("b", {}, flow.name),
    html("small", {}, notes.filter(Boolean).join(" · ")),
  );
}

export function limits(flow) {
  return [
    flow.limits.length && `Limit ${flow.limits.join(", ")}`,
    flow.overridden && "overrides the flow file",
    flow.overall.length && `overall ${flow.overall.join(", ")}`,
    flow.budget !== flow.name && `budget ${flow.budget}`,
    `${size(flow.bytes)} stored`,
  ].filter(Boolean).join(" · ");
}

function explanation({ reason, text, since, until: end }) {
  const times = [since && `Since ${dateTime(since)}`, end && `Until ${dateTime(end)}`];
  return html(
    "p",
    { class: `why ${tone(reason)}`, title: times.filter(Boolean).join(". ") },
    html("b", {}, `${HEADLINES[reason]}. `),
    visible(text),
  );
}

export const why = (flow) =>
  flow.waiting
    ? explanation(flow.waiting)
    : html("p", { class: `why ${flowTone(flow)}` }, "Nothing is waiting.");

function fact(name, value, kind = null) {
  return html("div", { class: kind }, html("dt", {}, name), html("dd", {}, value));
}

export function figures({ counts, eta, oldest_at }, now) {
  const ended = (name, state) =>
    fact(name, number(counts[state]), counts[state] ? `card ${tone(state)}` : "card");
  return [
    fact("Backlog", number(counts.queued + counts.sending), "card"),
    fact("Clears in", eta ? until(eta, now) : counts.queued ? "unknown" : "–", "card"),
    fact("Oldest waiting", oldest_at ? until(now, oldest_at) : "–", "card"),
    fact("Delivered", number(counts.delivered), "card"),
    ended("Dead", "dead"),
    ended("Expired", "expired"),
  ];
}

export function keys(flow, now) {
  if (!flow.keys.length) return html("li", { class: "muted" }, "No key has a backlog.");
  return flow.keys.map(({ key, queued, eta, waiting }) =>
    html(
      "li",
      { "data-key": key, class: tone(waiting.reason), title: visible(waiting.text) },
      html("a", { href: link({ flow: flow.name, key }) }, keyName(key)),
      html("b", {}, number(queued)),
      svg(
        "svg",
        { "aria-hidden": "true" },
        svg("rect", { width: `${(100 * queued) / flow.keys[0].queued}%`, height: "100%" }),
      ),
      html(
        "small",
        {},
        [HEADLINES[waiting.reason], eta && `clears in ${until(eta, now)}`].filter(Boolean).join(" · "),
      ),
    ),
  );
}

export const keyFilter = (key) => `Queued for ${keyName(key).slice(0, 24)} ✕`;

function note({ state, reason, last_attempt: last }) {
  if (reason || !last || state === "delivered") return reason ?? "";
  return `Last attempt: ${last.status ?? ""} ${last.reply}`;
}

export function messageRows(messages, place, now) {
  if (!messages.length) return html("tr", {}, html("td", { colspan: 6, class: "muted" }, "No messages."));
  return messages.map((message) =>
    html(
      "tr",
      { "data-key": message.id },
      html("td", {}, html("a", { class: "id", href: link({ ...place, message: message.id }) }, message.id)),
      html("td", {}, pill(message.state)),
      html("td", { class: "wide" }, visible(message.key) || "–"),
      html("td", { title: dateTime(message.arrived_at) }, ago(message.arrived_at, now)),
      html("td", { class: "wide" }, size(message.bytes)),
      html("td", { class: "wide note muted" }, visible(note(message))),
    ),
  );
}

const block = (text) => html("pre", { tabindex: 0 }, visible(text));

function attempt({ at, verdict, status, reply }) {
  const outcome = ` ${status ?? "no reply"} · ${dateTime(at)}`;
  return html("li", {}, html("p", {}, pill(verdict), outcome), reply !== "" && block(reply));
}

export function messageDetails(message, now) {
  const { state, eta, finished_at, split_size, attempts } = message;
  return [
    message.waiting
      ? explanation(message.waiting)
      : message.reason && html("p", { class: `why ${tone(state)}` }, visible(message.reason)),
    html(
      "dl",
      { class: "facts" },
      fact("State", pill(state)),
      fact("Flow", message.flow),
      fact("Key", keyName(message.key)),
      fact("Arrived", dateTime(message.arrived_at)),
      eta && fact("Leaves in", until(eta, now)),
      finished_at ? fact("Finished", dateTime(finished_at)) : fact("Expires", dateTime(message.expires_at)),
      split_size && fact("Part", `${message.split_index + 1} of ${split_size}`),
      fact("Content", `${size(message.bytes)}, ${visible(message.content_type)}`),
    ),
    html("h3", {}, message.truncated ? "Start of the body" : "Body"),
    message.body === null ? html("p", { class: "muted" }, "None.") : block(message.body),
    html("h3", {}, "Attempts"),
    attempts.length
      ? html("ol", { class: "attempts" }, attempts.toReversed().map(attempt))
      : html("p", { class: "muted" }, "None."),
  ];
}
