// The small charts. Their lines are SVG, and their text is HTML so that it does not stretch.

import { duration, element, number, percent, quiet, timeOfDay } from "./shared.js";

const SPAN_S = 300;
// Points that are further apart than this have no line between them.
const GAP_S = 12;
const HEIGHT = 100;

// Each line is a field of the points, its name, and its colour. An axis reaches `least` or higher.
const CHARTS = [
  {
    title: "Requests a second",
    format: number,
    least: 1,
    lines: [
      ["requests", "finished", "first"],
      ["refused", "refused", "warning"],
      ["failed", "failed", "critical"],
    ],
  },
  {
    title: "Time to first token",
    format: duration,
    least: 0.1,
    lines: [
      ["first_token_p50", "median", "first"],
      ["first_token_p95", "p95", "second"],
    ],
  },
  {
    title: "Queue, in choices",
    format: number,
    least: 2,
    lines: [
      ["running", "running", "first"],
      ["waiting", "waiting", "second"],
    ],
  },
  {
    title: "Tokens a second",
    format: number,
    least: 10,
    lines: [
      ["output_tokens", "output", "first"],
      ["prompt_tokens", "prompt", "second"],
    ],
  },
  {
    title: "Time between tokens",
    format: duration,
    least: 0.01,
    lines: [
      ["between_tokens_p50", "median", "first"],
      ["between_tokens_p95", "p95", "second"],
    ],
  },
  { title: "KV cache", format: percent, least: 1, lines: [["kv_used", "in use", "first"]] },
];

// `marks` are the times of lost replicas. `pointer` is from 0 to 1 across a plot, or null.
export function charts(allPoints, now, marks, pointer) {
  const x = (at) => (at - now + SPAN_S).toFixed(1);
  const points = allPoints.filter((point) => point.at > now - SPAN_S);
  const moment = now - SPAN_S * (1 - (pointer ?? 1));
  const distance = (point) => Math.abs(point.at - moment);
  const [shown] = points
    .filter((one) => distance(one) < GAP_S)
    .sort((a, b) => distance(a) - distance(b));
  const upright = (at, kind) => element("line", { x1: x(at), x2: x(at), y2: HEIGHT, class: kind });

  return CHARTS.map(({ title, format, least, lines }) => {
    const peak = Math.max(0, ...lines.flatMap(([field]) => points.map((point) => point[field])));
    const top = roundUp(Math.max(peak, least));
    const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
    const plot = element(
      "svg",
      {
        viewBox: `0 0 ${SPAN_S} ${HEIGHT}`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": `${title}: at most ${format(peak)} in the last five minutes`,
      },
      [0, top / 2, top].map((at) => element("line", { x2: SPAN_S, y1: y(at), y2: y(at) })),
      marks.filter((at) => at > now - SPAN_S).map((at) => upright(at, "mark")),
      // The first line is drawn last, and so on top. Others that stay at 0 would only be noise.
      lines
        .filter(([field], index) => !index || points.some((point) => point[field]))
        .reverse()
        .map(([field, , colour]) =>
          element("path", { d: path(points, field, x, y), class: colour }),
        ),
      pointer !== null && shown && upright(shown.at, "pointer"),
    );
    const legend = lines.map(([field, name, colour]) =>
      element(
        "span",
        { class: `dot ${colour}` },
        element("b", {}, format(shown?.[field])),
        " ",
        quiet(name),
      ),
    );
    return element(
      "figure",
      { class: "card" },
      element(
        "figcaption",
        {},
        title,
        pointer !== null && shown && quiet(` at ${timeOfDay(shown.at)}`),
      ),
      element("div", { class: "legend" }, legend),
      element("div", { class: "y-axis" }, quiet(format(top)), quiet(format(top / 2)), quiet("0")),
      plot,
      element("div", { class: "x-axis" }, quiet(timeOfDay(now - SPAN_S)), quiet(timeOfDay(now))),
    );
  });
}

function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 10].map((step) => step * decade).find((top) => top >= value);
}

function path(points, field, x, y) {
  return points
    .map((point, index) => {
      if (point[field] === null) return "";
      const before = points[index - 1];
      const goesOn = before && before[field] !== null && point.at - before.at < GAP_S;
      // A line of no length shows a point that stands alone.
      return `${goesOn ? "L" : "M"}${x(point.at)} ${y(point[field])}${goesOn ? "" : "h0"}`;
    })
    .join("");
}
