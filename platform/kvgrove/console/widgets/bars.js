// Horizontal bars, and the legends that say what their fills mean.

import { h } from "../lib/dom.js";
import { count, fraction, percent } from "../lib/format.js";
import { usedTokens } from "../lib/pool.js";
import { colourOf, swatch } from "./tenant.js";

const STATES = [
  ["held", "In use"],
  ["pinned", "Pinned"],
  ["leased", "Leased"],
  ["idle", "Idle"],
];

/** Parts have a `value`, a `label`, and a `colour` or a `state`. */
export function bar(parts, whole, ...marks) {
  const present = parts.filter((part) => part.value > 0);
  const describe = (part) => `${part.label}: ${count(part.value)}`;
  const fill = (part) =>
    h("span.fill", {
      "data-state": part.state,
      title: describe(part),
      style: { width: fraction(part.value, whole), "--colour": part.colour },
    });
  const label = present.map(describe).join(", ") || "Empty";
  return h("div.bar", { role: "img", "aria-label": label }, present.map(fill), marks);
}

export function rate(share) {
  const fill = h("span.fill", { style: { width: fraction(share ?? 0, 1) } });
  return h("div.rate", h("div.bar", fill), h("span", percent(share)));
}

export const legend = (...entries) =>
  h(
    "ul.legend",
    entries.map(([sign, ...label]) => h("li", sign, label)),
  );

export const colourLegend = (series) =>
  legend(
    ...series.map((each) => [
      swatch(each.colour),
      h("bdi", each.label),
      each.figure && h("b", each.figure),
    ]),
  );

export const stateLegend = (...more) =>
  legend(
    ...STATES.map(([state, label]) => [h("span.swatch.fill", { "data-state": state }), label]),
    ...more,
  );

export const shareLegend = () =>
  stateLegend([h("span.sign.reserve"), "Reserve"], [h("span.sign.cap"), "Cap"]);

/** The tokens that a bar's whole length stands for, so that these shares and their marks show. */
export function scaleFor(shares, capacityTokens) {
  const extent = (share) =>
    Math.max(usedTokens(share), share.reserved_tokens, share.limit_tokens ?? 0);
  return Math.min(
    capacityTokens,
    1.1 * shares.reduce((most, share) => Math.max(most, extent(share)), 1),
  );
}

/** What a tenant uses against its reserve and cap, on a scale of `whole`. */
export function shareBar(share, whole) {
  // The report counts a pin that a request holds as both pinned and held.
  const unleased = share.cached_tokens - share.leased_tokens;
  const pinned = Math.min(share.pinned_tokens, unleased);
  const tokens = {
    held: share.held_tokens,
    pinned,
    leased: share.leased_tokens,
    idle: unleased - pinned,
  };
  const colour = colourOf(share.name);
  const mark = (kind, at) => h(`span.mark.${kind}`, { style: { left: fraction(at, whole) } });
  return bar(
    STATES.map(([state, label]) => ({ state, label, colour, value: tokens[state] })),
    whole,
    share.reserved_tokens > 0 && mark("reserve", share.reserved_tokens),
    share.limit_tokens != null && share.limit_tokens <= whole && mark("cap", share.limit_tokens),
  );
}
