import { get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, bytes, capitalised, compact, percent, plural, sum } from "../lib/format.js";
import { polled } from "../lib/live.js";
import { evictorsOf, loadPool, usedTokens } from "../lib/pool.js";
import { rate, scaleFor, shareBar, shareLegend, stateLegend } from "../widgets/bars.js";
import { icicle } from "../widgets/icicle.js";
import { card, empty, heading, loaded, tile } from "../widgets/parts.js";
import { figures, table } from "../widgets/table.js";
import { tenantLink } from "../widgets/tenant.js";

const snapshotSign = () => [
  h("span.swatch.fill", { "data-state": "idle", "data-kind": "snapshot" }),
  "Snapshot",
];

function tiles(cache, rows) {
  const total = (name) => sum(rows.map((row) => row[name]));
  const used = cache.capacity_tokens - cache.free_tokens;
  const part = (label, tokens, note) => tile(label, percent(tokens / cache.capacity_tokens), note);
  const pinned = total("pinned_tokens") + cache.published.pinned_tokens;
  const snapshots = total("snapshots") + cache.published.snapshots;
  const snapshotTokens = total("snapshot_tokens") + cache.published.snapshot_tokens;
  return h(
    "div.tiles",
    tile("Policy", cache.policy, h("a", { href: "#/what-if" }, "Try another")),
    part("Filled", used, `${compact(used)} of ${compact(cache.capacity_tokens)} tokens`),
    part("In use", cache.held_tokens, `${compact(cache.held_tokens)} tokens, by running requests`),
    part(
      "Leased or pinned",
      total("leased_tokens") + pinned,
      `${compact(total("leased_tokens"))} leased, ${compact(pinned)} pinned`,
    ),
    part(
      "Reserved",
      total("reserved_tokens"),
      `${compact(total("reserved_tokens"))} tokens, under this policy`,
    ),
    snapshots > 0 &&
      part(
        "Snapshots",
        snapshotTokens,
        `${plural(snapshots, "snapshot")}, as large as ${compact(snapshotTokens)} tokens`,
      ),
  );
}

/** With a name, the tree is that owner's alone. */
export function cachePage(signal, name) {
  const report = polled(signal, loadPool);
  const tree = polled(signal, () =>
    get(name ? url`/cache/tree?tenant=${name}` : "/cache/tree", signal),
  );
  const drawTree = icicle((owner) => (location.hash = name ? "#/cache" : url`#/cache/${owner}`));
  let scale = 1;
  const rival = (row) => evictorsOf(row).find(([other]) => other !== row.name)?.[0];
  const shares = table({
    label: "shares",
    sort: "Tokens",
    none: "There are no tenants yet.",
    columns: [
      { title: "Tenant", by: (row) => row.name, cell: (row) => tenantLink(row.name) },
      figures("Tokens", usedTokens),
      { title: "Against reserve and cap", cell: (row) => h("div.wide", shareBar(row, scale)) },
      figures("Reserve", (row) => row.reserved_tokens || null),
      figures("Cap", (row) => row.limit_tokens),
      figures("Weight", (row) => row.weight, String),
      figures("Evicted", (row) => row.evicted_tokens, compact),
      { title: "Main rival", cell: (row) => (rival(row) ? tenantLink(rival(row)) : NONE) },
    ],
  });

  const tiers = table({
    label: "tiers",
    columns: [
      { title: "Tier", cell: (row) => capitalised(row.name) },
      figures("Size", (row) => row.capacity_bytes, bytes),
      figures("Filled", (row) => row.used_bytes / (row.capacity_bytes || 1), rate),
      figures("Tokens", (row) => row.cached_tokens, compact),
      ...["restored", "evicted", "dropped", "damaged"].map((fate) =>
        figures(capitalised(fate), (row) => row[`${fate}_tokens`], compact),
      ),
    ],
  });

  function treeView(outline) {
    if (!outline.owners.length) {
      const whose = name !== "" && [" for ", h("bdi.name", name)];
      return empty("Nothing is cached", whose, ". A request's prompt will appear here.");
    }
    const partial = outline.owners.some((owner) => !owner.complete);
    return [
      drawTree(outline, Boolean(name)),
      outline.owners.some((owner) => owner.snapshots) ? stateLegend(snapshotSign()) : stateLegend(),
      partial &&
        h(
          "p.note",
          "The tree is too large to list in full. Tenants' totals are exact, and “…” stands for the rest.",
        ),
    ];
  }

  function view({ cache, shares: rows, caveat }) {
    const lower = Object.entries(cache.tiers).map(([name, tier]) => ({ name, ...tier }));
    scale = scaleFor(rows, cache.capacity_tokens);
    const note =
      "Prompts run from top to bottom. A block is as wide as its tokens and all that continue them";
    const tools = name !== "" && h("a.button", { href: "#/cache" }, "Show all tenants");
    return [
      tiles(cache, rows),
      card("The tree", { note, tools }, loaded(tree, treeView)),
      card(
        "Shares",
        { note: "A rival is the other tenant that has evicted the most, since the server's start" },
        shares(rows),
        rows.length > 0 && shareLegend(),
        caveat && h("p.note", caveat),
      ),
      lower.length > 0 &&
        card("Below the pool", { note: "Evicted pages wait here to be restored" }, tiers(lower)),
    ];
  }

  return () => [heading("Cache"), loaded(report, view)];
}
