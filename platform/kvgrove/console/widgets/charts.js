// Stacked columns over time, and lines of hit rate against memory.

import { h } from "../lib/dom.js";
import { clock, compact, fraction, percent, sum } from "../lib/format.js";
import { colourLegend } from "./bars.js";

/** The next round number, so that the axis seldom moves. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((steps) => steps * unit >= value);
}

const frame = (yLabels, plot, xLabels) =>
  h(
    "div.chart",
    h(
      "div.y",
      { "aria-hidden": true },
      yLabels.map((label) => h("span", label)),
    ),
    plot,
    h(
      "div.x",
      { "aria-hidden": true },
      xLabels.map((label) => h("span", label)),
    ),
  );

/** Each of `series` has a `label`, a `colour` and `of(interval)`. */
export function columns(label, intervals, series, format) {
  const values = intervals.map((interval) => series.map((each) => each.of(interval) ?? 0));
  const highest = Math.max(...values.map(sum));
  const top = ceiling(Math.max(highest, 2));
  const column = (parts, index) => {
    const lines = series.map((each, place) => `${each.label}: ${format(parts[place])}`);
    const fill = (value, place) =>
      value > 0 &&
      h("span", { style: { height: fraction(value, top), "--colour": series[place].colour } });
    return h(
      "div.column",
      { title: [clock(intervals[index].start), ...lines].join("\n") },
      parts.map(fill),
    );
  };
  const described = { role: "img", "aria-label": `${label}, at most ${format(highest)}` };
  return [
    frame(
      [format(top), format(top / 2), "0"],
      h(
        "div.plot",
        described,
        values.map(column),
        !highest && h("p.empty", "No traffic in this time."),
      ),
      [clock(intervals[0].start), "now"],
    ),
    colourLegend(series),
  ];
}

/** Each of `series` has a `label`, a `colour` and `of(point)`. Sizes double from point to point. */
export function curve(points, series) {
  const x = (index) => (100 * (index + 0.5)) / points.length;
  const line = (each) => {
    const path = points.map((point, index) => `${x(index)},${100 * (1 - each.of(point))}`);
    return h("polyline", { points: path.join(" "), style: { "--colour": each.colour } });
  };
  const describe = (each, point) =>
    `${each.label}: ${percent(each.of(point))} with ${compact(point.capacity_tokens)} tokens`;
  const dots = (each) =>
    points.map((point, index) =>
      h("span.dot", {
        title: describe(each, point),
        style: {
          left: `${x(index)}%`,
          bottom: fraction(each.of(point), 1),
          "--colour": each.colour,
        },
      }),
    );
  const label = points.map((point) => describe(series[0], point)).join(", ");
  const lines = h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, series.map(line));
  return [
    h(
      "div.curve",
      frame(
        ["100%", "50%", "0"],
        h("div.plot", { role: "img", "aria-label": label }, lines, series.map(dots)),
        points.map((point) => compact(point.capacity_tokens)),
      ),
    ),
    colourLegend(series),
  ];
}
