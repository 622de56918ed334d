// What came in, what was sent against the limit, and how that was answered. Each has its own scale,
// because one burst of arrivals would flatten the rest.

import { svg } from "./dom.js";
import { duration, number } from "./format.js";

const LEFT = 40;
const PANEL = 96;
const HEIGHT = 3 * PANEL + 18;
const WORDS = {
  arrived: "arrived",
  refused: "refused",
  released: "sent",
  delivered: "delivered",
  failed: "failed",
};
const compact = new Intl.NumberFormat("en", { notation: "compact" });
const sum = (counts) => counts.reduce((a, b) => a + b, 0);

function roundUp(value) {
  const unit = Math.ceil(10 ** Math.floor(Math.log10(value)) / 2);
  return Math.ceil(value / unit) * unit;
}

export function chart(activity, width) {
  if (!activity?.step || width <= LEFT) return null;
  const { arrived, step, limit, limit_text, per_key } = activity;
  const slot = (width - LEFT) / arrived.length;
  const total = (kind) => `${number(sum(activity[kind]))} ${WORDS[kind]}`;
  const rule = (kind, y) => svg("line", { class: kind, x1: LEFT, x2: width, y1: y, y2: y });
  const label = (text, x, y, anchor, kind = null) =>
    svg("text", { x, y, "text-anchor": anchor, class: kind }, text);

  function panel(row, kinds, ceiling = null, remark = null) {
    const [top, bottom] = [row * PANEL + 22, (row + 1) * PANEL - 10];
    const stacks = arrived.map((_, index) => kinds.map((kind) => activity[kind][index]));
    const most = roundUp(Math.max(1, ...stacks.map(sum), (ceiling ?? 0) * 1.1));
    const y = (count) => bottom - (count / most) * (bottom - top);
    const bars = (counts, index) => {
      const time = new Date(Date.parse(activity.start) + index * step * 1000).toLocaleTimeString();
      let base = bottom;
      return counts.map((count, layer) => {
        const height = count && Math.max(2, bottom - y(count));
        const place = { x: LEFT + (index + 0.14) * slot, y: (base -= height), width: slot * 0.72, height };
        return svg(
          "rect",
          { class: kinds[layer], ...place },
          svg("title", {}, `${time}: ${number(count)} ${WORDS[kinds[layer]]}`),
        );
      });
    };
    const legend = kinds.filter((kind, layer) => !layer || sum(activity[kind]));
    return svg(
      "g",
      {},
      label(
        legend.map((kind, layer) => svg("tspan", { class: kind, dx: layer * 12 }, total(kind))),
        LEFT,
        top - 8,
        "start",
        "caption",
      ),
      [0, most].map((n) => [rule("grid", y(n)), label(compact.format(n), LEFT - 8, y(n) + 4, "end")]),
      stacks.map(bars),
      ceiling !== null && rule("limit", y(ceiling)),
      remark && label(remark, width, top - 8, "end", ceiling === null ? null : "limit"),
    );
  }

  // One key's limit is no ceiling for all the keys together.
  const remark = limit_text && (per_key ? `all keys; each has ${limit_text}` : `limit ${limit_text}`);
  const span = duration(arrived.length * step);
  const summary = `In the last ${span}: ${Object.keys(WORDS).map(total).join(", ")}`;
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, role: "img", "aria-label": summary },
    panel(0, ["arrived", "refused"]),
    panel(1, ["released"], per_key ? null : limit, remark),
    panel(2, ["delivered", "failed"]),
    label(`${span} ago`, LEFT, HEIGHT - 8, "start"),
    label(`a bar is ${duration(step)}`, (LEFT + width) / 2, HEIGHT - 8, "middle"),
    label("now", width, HEIGHT - 8, "end"),
  );
}
