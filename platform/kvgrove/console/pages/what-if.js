import { admin, byName, can, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { Draft } from "../lib/draft.js";
import { compact, percent, times } from "../lib/format.js";
import { action, resource } from "../lib/live.js";
import { rate } from "../widgets/bars.js";
import {
  button,
  card,
  empty,
  failure,
  field,
  heading,
  input,
  loaded,
  notice,
  select,
} from "../widgets/parts.js";
import {
  changeList,
  curveCard,
  gain,
  outcomeNotes,
  outcomeTiles,
  recommendationCard,
} from "../widgets/simulation.js";
import { figures, table } from "../widgets/table.js";
import { tenantLink } from "../widgets/tenant.js";

const POLICIES = {
  lru: "The oldest prefix goes. Weights and reserves are ignored",
  weighted_lru: "The oldest by weight goes. Reserves are ignored",
  hard_partition: "Reserves are fixed, and never lent",
  elastic: "Reserves hold, and are lent while unused",
  adaptive: "As elastic, but it learns what will be used again",
};

/** With a `start`, it replays the setting in force at once. */
export function whatIfPage(signal, start) {
  let draft, replicas;
  let replica = ""; // all the shared ones
  let tried = null; // the last body that was replayed, and its result
  let applied = null; // versions before and after
  let [replay, applyButton] = [null, null];

  const report = resource(signal, async () => {
    const [cache, { data }] = await Promise.all([get("/cache", signal), get("/replicas", signal)]);
    [replicas, replica] = [data, ""];
    startFrom(cache);
    applied = changing.error = null;
    return cache;
  });
  const running = action(async () => {
    const body = question();
    replay = new AbortController();
    const result = await admin(
      "POST",
      "/cache/simulate",
      body,
      AbortSignal.any([signal, replay.signal]),
    );
    tried = { body: JSON.stringify(body), result, tenants: byName(result.tenants) };
    changing.error = null;
  });
  // Both refuse to go over a change that somebody else has made since.
  const changing = action(async (method, path, body) => {
    const before = draft.cache.version;
    const cache = await admin(method, path, { ...body, if_version: before });
    applied = { before, after: cache.version, undone: method === "POST" };
    startFrom(cache);
  });
  if (start) report.first.then(() => draft && running.run());

  function startFrom(cache) {
    replay?.abort(); // its "now" is the setting that has just gone
    [draft, tried] = [new Draft(cache, replicas[0].capacity_tokens), null];
  }

  const question = () => ({ ...draft.body(), replica: replica || null });
  const isTried = () => tried?.body === JSON.stringify(question());
  const outcome = (row) => tried?.tenants.get(row.name);
  const box = (tenant, name, label) =>
    input(draft.text(tenant, name), (text) => draft.set(tenant, name, text), {
      placeholder: draft.placeholder(tenant, name),
      "aria-label": label,
    });
  const editable = (title, name) => ({
    title,
    number: true,
    cell: (row) => box(row.name, name, `${title} of ${row.name}`),
  });
  const tenants = table({
    label: "tenants",
    sort: "Prompt tokens",
    pageRows: 8,
    none: "There are no tenants yet.",
    columns: [
      { title: "Tenant", by: (row) => row.name, cell: (row) => tenantLink(row.name) },
      figures("Hit rate now", (row) => outcome(row)?.hit_rate_now, percent),
      figures("After", (row) => outcome(row)?.hit_rate, rate),
      figures(
        "Change",
        (row) => outcome(row) && outcome(row).hit_rate - outcome(row).hit_rate_now,
        gain,
      ),
      figures("Amplification", (row) => outcome(row)?.prefill_amplification, times),
      figures("Prompt tokens", (row) => outcome(row)?.prompt_tokens, compact),
      editable("Weight", "weight"),
      editable("Reserve", "cache_reserved_tokens"),
      editable("Cap", "cache_max_tokens"),
    ],
  });

  async function tryOut(setting) {
    if (running.busy) return;
    draft.load(setting);
    await running.run();
    applyButton.focus();
  }

  /** Why it cannot be applied, if it cannot. */
  function obstacle(changes) {
    if (!changes.length) return "Nothing is changed yet. A replay also recommends a setting.";
    if (!isTried())
      return tried
        ? "The figures are from before these changes. Run it again."
        : "Run it before you apply it.";
    if (changes.some((each) => each.field === "capacity_tokens")) {
      return "Only --kv-cache-tokens sets the pool's size. Clear it to apply the rest.";
    }
    return can("operate")
      ? null
      : "This key lacks the operate scope, so it cannot apply a setting.";
  }

  function form() {
    const { cache } = draft;
    const [changes, policy] = [draft.changes(), draft.text(null, "policy") || cache.policy];
    const names = new Set([...Object.keys(POLICIES), cache.policy]);
    const policies = [...names].map((name) => [
      name,
      name === cache.policy ? `${name} (in force)` : name,
    ]);
    const problem = obstacle(changes);
    const apply = () => changing.run("PATCH", "/cache", draft.body());
    return h(
      "form.stack",
      { onsubmit: running.run },
      h(
        "div.fields.roomy",
        field(
          "Policy",
          select(policy, (name) => draft.set(null, "policy", name), policies),
          POLICIES[policy],
        ),
        field(
          "Pool size in tokens",
          box(null, "capacity_tokens"),
          "To see what more or less memory would do",
        ),
        replicas.length > 1 &&
          field(
            "Replica",
            select(replica, (name) => (replica = name), [
              ["", "All shared replicas"],
              ...replicas.map(({ name }) => [name, name]),
            ]),
            "Whose traffic is replayed. Sizes are for each replica, and a setting applies to all",
          ),
      ),
      tenants([...draft.tenants.keys()].map((name) => ({ name }))),
      changes.length > 0 && changeList(changes),
      failure(running.error),
      failure(
        changing.error,
        changing.error?.status === 409 && button("Start again", { onclick: report.refresh }),
      ),
      h(
        "div.tools",
        button(running.busy ? "Replaying…" : "Run what-if", {
          tone: problem ? "primary" : null,
          busy: running.busy,
        }),
        button("Apply", {
          tone: problem ? null : "primary",
          disabled: problem || running.busy,
          busy: changing.busy,
          onclick: apply,
          mounted: (node) => (applyButton = node),
        }),
        running.busy && button("Cancel", { tone: "quiet", onclick: () => replay.abort() }),
        !running.busy &&
          changes.length > 0 &&
          button("Clear", { tone: "quiet", onclick: () => draft.load({}) }),
        h("p.note", problem),
      ),
    );
  }

  function confirmation() {
    if (applied.undone) return notice("good", "Undone. The earlier setting is in force again.");
    const undo = () => changing.run("POST", "/cache/revert", { version: applied.before });
    return notice(
      "good",
      `Applied as version ${applied.after}. It holds for all requests from now on.`,
      button("Undo", { onclick: undo, busy: changing.busy }),
      h("a.button", { href: "#/overview" }, "Watch the effect"),
    );
  }

  function results({ result }) {
    if (!result.requests) {
      const why = result.notes.length > 1 ? outcomeNotes(result).slice(1) : null;
      return [
        empty("The server has no recent traffic to replay. Send some, and run it again."),
        why,
      ];
    }
    const cards = [recommendationCard(result, tryOut, running.busy), curveCard(result)];
    return [outcomeNotes(result), outcomeTiles(result), h("div.halves", cards)];
  }

  const note = "Recent traffic is replayed under it. Nothing changes until you apply it";
  return () => [
    heading("What-if"),
    loaded(report, () => [
      applied &&
        !tried &&
        h(
          "div",
          { key: applied.after, tabindex: -1, mounted: (node) => node.focus() },
          confirmation(),
        ),
      card("Setting", { note }, form()),
      tried && h("div.stack.results", { "data-stale": running.busy || !isTried() }, results(tried)),
    ]),
  ];
}
