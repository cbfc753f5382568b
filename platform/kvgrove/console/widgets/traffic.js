// The figures and charts of GET /admin/overview, for all tenants or for one.

import { h } from "../lib/dom.js";
import { compact, count, milliseconds, percent, plural, sum, times, words } from "../lib/format.js";
import { columns } from "./charts.js";
import { card, tile } from "./parts.js";

export const CACHED = {
  label: "Cached",
  colour: "var(--cached)",
  of: (each) => each.cached_tokens,
};
export const COMPUTED = {
  label: "Computed",
  colour: "var(--computed)",
  of: (each) => each.computed_tokens,
};
const PARTS = [
  ["Prefill", "prefill_ms", "var(--computed)"],
  ["Queue", "queue_ms", "var(--queue)"],
  ["Prepare", "prepare_ms", "var(--prepare)"],
];

const LEAST_INTERVALS = 12;

export const totalOf = (counts) => sum(Object.values(counts));

export function trafficTiles({ total, open_requests: open }) {
  const needed = total.cached_tokens + total.computed_tokens + total.output_tokens;
  const causes = Object.entries(total.rejections).map(
    ([cause, n]) => `${words(cause)}: ${count(n)}`,
  );
  const timing = total.first_token;
  return h(
    "div.tiles",
    tile("Hit rate", percent(total.hit_rate), `of tokens, in ${plural(total.requests, "request")}`),
    tile(
      "Compute saved",
      [compact(total.cached_tokens), h("small", " tokens")],
      needed
        ? `${percent(total.cached_tokens / needed)} of prompts and replies`
        : "nothing was asked",
    ),
    tile(
      "Prefill amplification",
      times(total.prefill_amplification),
      "of what an unbounded cache computes",
    ),
    tile(
      "Time to first token",
      milliseconds(timing?.p50_ms),
      timing ? `median; 95% within ${milliseconds(timing.p95_ms)}` : "no reply yet",
    ),
    tile(
      "Queue",
      [count(open.reading + open.preparing + open.queued), h("small", " waiting")],
      `${count(open.running)} being answered`,
    ),
    tile("Rejections", count(totalOf(total.rejections)), causes.join(", ") || "none"),
  );
}

export function trafficCharts({ total, intervals: all }) {
  // They begin where the traffic does.
  const first = all.findIndex(
    (each, index) => each.requests || all.length - index <= LEAST_INTERVALS,
  );
  const intervals = all.slice(first);
  const parts = PARTS.map(([label, name, colour]) => ({
    label,
    figure: total.first_token && milliseconds(total.first_token[name]),
    colour,
    of: (interval) => interval.first_token?.[name],
  }));
  return h(
    "div.halves",
    card(
      "Prompt tokens",
      { note: "In each 5 seconds" },
      columns("Prompt tokens", intervals, [CACHED, COMPUTED], compact),
    ),
    card(
      "Parts of the time to first token",
      { note: "Means" },
      columns("Time to first token", intervals, parts, milliseconds),
    ),
  );
}
