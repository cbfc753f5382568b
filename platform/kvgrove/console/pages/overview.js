import { byName, get, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, compact, count, milliseconds, percent, times, words } from "../lib/format.js";
import { polled } from "../lib/live.js";
import { bar, legend, rate } from "../widgets/bars.js";
import { card, heading, loaded, notice, select } from "../widgets/parts.js";
import { replicasCard } from "../widgets/replicas.js";
import { figures, table } from "../widgets/table.js";
import { colourOf, swatch, tenantLink } from "../widgets/tenant.js";
import { totalOf, trafficCharts, trafficTiles } from "../widgets/traffic.js";

const WINDOWS = [
  ["60", "Last minute"],
  ["300", "Last 5 minutes"],
];
const NAMED_OWNERS = 8;
const FINDINGS = 3;
const NOTABLE_LOSS = 0.1; // of a tenant's prompt tokens
const LOSSES = {
  evicted: "other prompts pushed its own out of the cache",
  expired: "its sessions or entries expired",
  system_changed: "its system prompt keeps changing",
  tools_changed: "its tools keep changing",
  messages_changed: "it rewrites earlier messages",
  no_snapshot: "its prompts matched where no snapshot was kept",
};

let windowSeconds = "300";

const costliest = (row) => Object.entries(row.lost_tokens)[0] ?? [null, 0];
const lostShare = (row) => costliest(row)[1] / (row.cached_tokens + row.computed_tokens || 1);

function finding(row) {
  const [reason] = costliest(row);
  const why = LOSSES[reason] ?? `of ${words(reason)}`;
  const text = ` computed ${percent(lostShare(row))} of its prompt tokens again, because ${why}.`;
  const remedy = ["evicted", "expired"].includes(reason)
    ? h("a.button", { href: "#/what-if/run" }, "Find a better setting")
    : h("a.button", { href: url`#/tenants/${row.name}` }, "See the remedy");
  return notice("warn", [h("bdi.name", row.name), text], remedy);
}

function pool(tree) {
  const owners = tree.owners.slice(0, NAMED_OWNERS).sort((a, b) => (a.tenant < b.tenant ? -1 : 1));
  const parts = owners.map(({ tenant, total_tokens }) => ({
    label: tenant,
    value: total_tokens,
    colour: colourOf(tenant),
  }));
  const otherTokens = parts.reduce(
    (left, part) => left - part.value,
    tree.capacity_tokens - tree.free_tokens,
  );
  const rest = otherTokens
    ? [{ label: "Other tenants", value: otherTokens, colour: "var(--computed)" }]
    : [];
  const share = (tokens) => h("b", percent(tokens / tree.capacity_tokens));
  return [
    h("div.thick", bar([...parts, ...rest], tree.capacity_tokens)),
    legend(
      ...parts.map((part) => [tenantLink(part.label), share(part.value)]),
      ...rest.map((part) => [swatch(part.colour), part.label, share(part.value)]),
      [swatch("var(--track)"), "Free", share(tree.free_tokens)],
    ),
  ];
}

export function overviewPage(signal) {
  const traffic = polled(signal, () => get(`/overview?window_seconds=${windowSeconds}`, signal));
  const tree = polled(signal, () => get("/cache/tree?limit=0", signal));
  const replicas = replicasCard(signal);
  const tenants = table({
    label: "tenants",
    sort: "Tokens lost",
    pageRows: 8,
    none: "No tenant has sent a request in this time. The playground can send one.",
    columns: [
      { title: "Tenant", by: (row) => row.name, cell: (row) => tenantLink(row.name) },
      figures("Hit rate", (row) => row.hit_rate, rate),
      figures("Amplification", (row) => row.prefill_amplification, times),
      figures("Requests", (row) => row.requests),
      figures("First token", (row) => row.first_token?.p50_ms, milliseconds),
      figures("Rejections", (row) => totalOf(row.rejections)),
      figures("Tokens lost", (row) => totalOf(row.lost_tokens), compact),
      { title: "Main cause", cell: (row) => words(costliest(row)[0] ?? NONE) },
    ],
  });

  function setWindow(seconds) {
    windowSeconds = seconds;
    traffic.refresh();
  }

  function view(overview) {
    const rows = [...byName(overview.tenants)].map(([name, each]) => ({ name, ...each }));
    const suffering = rows.filter((row) => lostShare(row) >= NOTABLE_LOSS);
    suffering.sort((a, b) => costliest(b)[1] - costliest(a)[1]);
    const capacity = tree.data && `A pool of ${count(tree.data.capacity_tokens)} tokens`;
    return [
      trafficTiles(overview),
      suffering.length > 0 && h("div.findings", suffering.slice(0, FINDINGS).map(finding)),
      trafficCharts(overview),
      card(
        "Who holds the cache",
        { note: capacity, tools: h("a", { href: "#/cache" }, "See the tree") },
        loaded(tree, pool),
      ),
      card(
        "Tenants",
        { note: "Lost tokens were computed before, and could have been hits" },
        tenants(rows),
      ),
      replicas(),
    ];
  }

  return () => [
    heading("Overview", select(windowSeconds, setWindow, WINDOWS, { "aria-label": "Time" })),
    loaded(traffic, view),
  ];
}
