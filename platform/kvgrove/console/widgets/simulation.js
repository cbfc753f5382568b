// The answer of POST /admin/cache/simulate.

import { byName } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, duration, percent, plural, times, words } from "../lib/format.js";
import { curve } from "./charts.js";
import { button, card, notice, prose, tile } from "./parts.js";
import { colourOf } from "./tenant.js";

const CURVES = 5;
const LISTED_CHANGES = 8;

/** A difference of hit rates, in percentage points. */
export function gain(difference) {
  if (difference == null) return NONE;
  const points = Math.round(1000 * difference) / 10;
  const [tone, sign] = points > 0 ? ["good", "+"] : points < 0 ? ["bad", "−"] : [null, ""];
  return h(
    "span.gain",
    { "data-tone": tone },
    `${sign}${Math.abs(points).toFixed(1)}`,
    h("small", " pts"),
  );
}

/** Each change has a `tenant` or null, a `field`, an `after` and perhaps a `before`. */
export function changeList(changes) {
  const item = ({ tenant, field, before, after }) =>
    h(
      "li",
      tenant !== null && [h("bdi.name", tenant), " "],
      `${words(field)} `,
      before && `${before} → `,
      h("b", String(after)),
    );
  const more = changes.length - LISTED_CHANGES;
  return h(
    "ul.changes",
    changes.slice(0, LISTED_CHANGES).map(item),
    more > 0 && h("li", `and ${more} more`),
  );
}

export function outcomeTiles(result) {
  return h(
    "div.tiles",
    tile(
      "Hit rate now",
      percent(result.hit_rate_now),
      `replayed; requests found ${percent(result.hit_rate_observed)}`,
    ),
    tile(
      "With this setting",
      [percent(result.hit_rate), " ", gain(result.hit_rate - result.hit_rate_now)],
      `under ${result.policy}`,
    ),
    tile(
      "Prefill amplification",
      times(result.prefill_amplification),
      `with this setting; ${times(result.prefill_amplification_now)} now`,
    ),
    tile("Best possible", percent(result.hit_rate_optimal), "if a policy knew the future"),
    tile(
      "Replayed",
      plural(result.requests, "request"),
      `from ${duration(result.span_seconds)} of traffic`,
    ),
  );
}

export const outcomeNotes = (result) => result.notes.map((note) => notice("warn", prose(note)));

/** `onTry(setting)` hears when it is chosen. */
export function recommendationCard(result, onTry, busy) {
  const { setting, hit_rate: hitRate, tenants: rates } = result.recommendation;
  const { tenants, ...pool } = setting;
  const changes = [[null, pool], ...byName(tenants)].flatMap(([tenant, values]) =>
    Object.entries(values).map(([field, after]) => ({ tenant, field, after })),
  );
  const note = "The best setting found for this pool. A quiet tenant counts as much as a busy one";
  if (!changes.length) {
    return card(
      "Recommendation",
      { note },
      h("p.empty", "No setting was clearly better than the one in force."),
    );
  }
  const before = byName(result.tenants);
  const gains = [...byName(rates)].map(([name, rate]) => [
    name,
    rate - before.get(name).hit_rate_now,
  ]);
  gains.sort((a, b) => b[1] - a[1]);
  const line = (label, [name, difference]) =>
    h("p", label, h("bdi.name", name), " ", gain(difference));
  return card(
    "Recommendation",
    { note },
    changeList(changes),
    h("p", "Hit rate ", h("b", percent(hitRate)), " ", gain(hitRate - result.hit_rate_now)),
    line("Gains most: ", gains[0]),
    gains.at(-1)[1] <= -0.0005 ? line("Loses most: ", gains.at(-1)) : h("p", "No tenant loses."),
    h("div.tools", button("Try the recommendation", { busy, onclick: () => onTry(setting) })),
  );
}

export function curveCard(result) {
  const busiest = [...byName(result.tenants)].filter(([name, each]) => name && each.requests);
  busiest.sort((a, b) => b[1].prompt_tokens - a[1].prompt_tokens);
  const series = busiest.slice(0, CURVES).map(([name]) => ({
    label: name,
    colour: colourOf(name),
    of: (point) => point.tenants[name],
  }));
  const all = { label: "All traffic", colour: "var(--text)", of: (point) => point.hit_rate };
  const note = "By the pool's size in tokens, under this setting";
  return card("Hit rate against memory", { note }, curve(result.curve, [all, ...series]));
}
