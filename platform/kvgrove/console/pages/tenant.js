import { admin, can, get, session, url } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capitalised, compact, count, percent, plural, words } from "../lib/format.js";
import { action, polled, resource } from "../lib/live.js";
import { evictorsOf, loadPool, usedTokens } from "../lib/pool.js";
import { scaleFor, shareBar, shareLegend } from "../widgets/bars.js";
import { ask } from "../widgets/dialog.js";
import { keysCard } from "../widgets/keys.js";
import { badge, button, card, empty, failure, heading, loaded } from "../widgets/parts.js";
import { figures, table } from "../widgets/table.js";
import { colourOf, swatch, tenantLink } from "../widgets/tenant.js";
import { loadTerms, termsForm } from "../widgets/terms-form.js";
import { trafficCharts, trafficTiles } from "../widgets/traffic.js";

const EVICTORS = 3;

function missesView({ misses }) {
  if (!misses.length) return empty("It has not had to compute a prompt twice.");
  const item = (miss) =>
    h(
      "li",
      h(
        "p",
        h("b", capitalised(words(miss.cause))),
        ` ${count(miss.lost_tokens)} tokens lost in ${plural(miss.requests, "request")}`,
      ),
      h(
        "p.note",
        `${capitalised(miss.remedy)}.`,
        miss.diverged_at !== "" && [" Last at ", h("code", miss.diverged_at), "."],
      ),
    );
  return h("ol.misses", misses.map(item));
}

function shareView({ cache, shares: [share], caveat }) {
  const hasMarks = share.reserved_tokens > 0 || share.limit_tokens !== null;
  const scale = hasMarks ? scaleFor([share], cache.capacity_tokens) : cache.capacity_tokens;
  const evictors = evictorsOf(share).slice(0, EVICTORS);
  const fact = (label, value) => h("div", h("dt", label), h("dd", value));
  return [
    h("div.thick", shareBar(share, scale)),
    shareLegend(),
    h(
      "dl.facts",
      fact("Tokens", count(usedTokens(share))),
      fact("Of the pool", percent(usedTokens(share) / cache.capacity_tokens)),
      fact("Reserve", count(share.reserved_tokens || null)),
      fact("Cap", count(share.limit_tokens)),
      fact("Sessions", count(share.sessions)),
      share.snapshots > 0 && fact("Snapshots", count(share.snapshots)),
      Object.keys(cache.tiers).map((tier) =>
        fact(capitalised(tier), count(share[`${tier}_tokens`])),
      ),
    ),
    caveat && h("p.note", caveat),
    evictors.length > 0 &&
      h(
        "ul.legend",
        h("li", "Tokens lost to"),
        evictors.map(([other, tokens]) => h("li", tenantLink(other), h("b", compact(tokens)))),
      ),
  ];
}

function settingsCard(signal, path, tenant) {
  let [form, saved] = [null, false];
  const terms = resource(signal, () => loadTerms(signal));
  const saving = action(async () => {
    tenant.data = await admin("PATCH", path, form.changes());
    [form, saved] = [null, true];
  });

  function view(known) {
    form ??= termsForm(known, tenant.data);
    saved &&= !form.isEdited();
    return h(
      "form",
      { onsubmit: saving.run },
      h(
        "fieldset.stack",
        { disabled: !can("provision") },
        form.view(2),
        failure(saving.error),
        h(
          "div.tools",
          button("Save", { tone: "primary", scope: "provision", busy: saving.busy }),
          h(
            "p.note",
            { role: "status" },
            saved ? "Saved." : form.isEdited() && "There are unsaved changes.",
          ),
        ),
      ),
    );
  }

  const note = "A blank field takes the value shown, from the plan or the defaults";
  return () => card("Limits and settings", { note }, loaded(terms, view));
}

export function tenantPage(signal, name) {
  const path = url`/tenants/${name}`;
  const tenant = resource(signal, () => get(path, signal));
  const traffic = polled(signal, () => get(url`/overview?tenant=${name}`, signal));
  const cache = polled(signal, () => loadPool(signal, url`?tenant=${name}`));
  const misses = polled(signal, () => get(`${path}/misses`, signal));
  const usage = resource(signal, () => get(`${path}/usage`, signal));
  const [keys, settings] = [keysCard(signal, name), settingsCard(signal, path, tenant)];
  const days = table({
    label: "days",
    name: (row) => row.day,
    pageRows: 7,
    none: "It has sent no request this month.",
    columns: [
      { title: "Day (UTC)", cell: (row) => row.day },
      figures("Requests", (row) => row.requests),
      figures("Cached", (row) => row.cached_tokens, compact),
      figures("Computed", (row) => row.computed_tokens, compact),
      figures("Output", (row) => row.output_tokens, compact),
      { title: "Cost", number: true, cell: (row) => row.cost },
    ],
  });

  const confirm = (verb, consequence, work) => () =>
    ask(verb, { verb, tone: "danger", body: () => h("p", h("bdi.name", name), consequence), work });
  const purge = confirm(
    "Purge cache",
    " will lose its sessions and all that it has not pinned.",
    async () => {
      await admin("POST", "/cache/purge", { tenant: name });
      await cache.refresh();
    },
  );
  const remove = confirm(
    "Delete tenant",
    " will lose its keys and its cache for good. Its usage stays.",
    async () => {
      await admin("DELETE", path);
      session.tenantKeys.delete(name);
      location.hash = "#/tenants";
    },
  );

  const view = () => [
    h("p.note", "Traffic is that of the last 5 minutes."),
    loaded(traffic, trafficTiles),
    h(
      "div.halves",
      card(
        "Why it misses",
        {
          note: "Since the server's start, the costliest first",
          tools: h("a", { href: "#/what-if/run" }, "What-if"),
        },
        loaded(misses, missesView),
      ),
      card(
        "Its share of the cache",
        { tools: h("a", { href: url`#/cache/${name}` }, "See its tree") },
        loaded(cache, shareView),
      ),
    ),
    traffic.data && trafficCharts(traffic.data),
    h(
      "div.halves",
      keys(),
      card(
        "Usage this month",
        {},
        loaded(usage, (report) => days(report.data.toReversed())),
      ),
    ),
    settings(),
  ];

  return () => [
    heading(
      [swatch(colourOf(name)), h("bdi", name), tenant.data?.suspended && badge("Suspended", "bad")],
      tenant.data && [
        button("Purge cache…", { scope: "operate", onclick: purge }),
        button("Delete…", { scope: "provision", onclick: remove }),
      ],
    ),
    loaded(tenant, view),
  ];
}
