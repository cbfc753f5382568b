import { admin, get, getAll } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, compact } from "../lib/format.js";
import { resource } from "../lib/live.js";
import { rate } from "../widgets/bars.js";
import { ask } from "../widgets/dialog.js";
import { showKey } from "../widgets/new-key.js";
import { badge, button, card, field, heading, input, loaded } from "../widgets/parts.js";
import { figures, table } from "../widgets/table.js";
import { tenantLink } from "../widgets/tenant.js";
import { loadTerms, termsForm } from "../widgets/terms-form.js";

const hitRateOf = (usage) =>
  usage?.prompt_tokens
    ? usage.cached_tokens / (usage.cached_tokens + usage.computed_tokens || 1)
    : null;

function onboard(signal, onMade) {
  const form = resource(signal, async () => termsForm(await loadTerms(signal)));
  let name = "";
  const hint = "Only the name is needed, and it cannot be changed later";
  ask("New tenant", {
    verb: "Create tenant",
    body: () => [
      field(
        "Name",
        input(name, (text) => (name = text), { required: true }),
        hint,
      ),
      loaded(form, ({ view }) => view(1)),
    ],
    async work() {
      const made = await admin("POST", "/tenants", { name: name.trim(), ...form.data?.changes() });
      showKey(made.name, made.api_key);
      onMade();
    },
  });
}

export function tenantsPage(signal) {
  const tenants = resource(signal, async () => {
    const [rows, report] = await Promise.all([getAll("/tenants", signal), get("/usage", signal)]);
    const usage = new Map(report.data.map((each) => [each.tenant_id, each]));
    return rows.map((row) => ({ ...row, usage: usage.get(row.id) }));
  });
  const name = (row) =>
    h("div.tools.nowrap", tenantLink(row.name), row.suspended && badge("Suspended", "bad"));
  const list = table({
    label: "tenants",
    sort: "Tenant",
    pageRows: 20,
    none: "There are no tenants yet.",
    columns: [
      { title: "Tenant", by: (row) => row.name, cell: name },
      { title: "Plan", by: (row) => row.plan ?? "", cell: (row) => h("bdi", row.plan ?? NONE) },
      figures("Requests", (row) => row.usage?.requests ?? 0),
      figures("Prompt tokens", (row) => row.usage?.prompt_tokens ?? 0, compact),
      figures("Output tokens", (row) => row.usage?.output_tokens ?? 0, compact),
      figures("Hit rate", (row) => hitRateOf(row.usage), rate),
      figures("Tokens a minute", (row) => row.tokens_per_minute),
      figures("Reserve", (row) => row.cache_reserved_tokens || null),
    ],
  });
  const onclick = () => onboard(signal, tenants.refresh);

  return () => [
    heading("Tenants", button("New tenant", { tone: "primary", scope: "provision", onclick })),
    loaded(tenants, (rows) =>
      card("All tenants", { note: "With their usage this month, and their limits" }, list(rows)),
    ),
  ];
}
