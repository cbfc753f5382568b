// A tenant's fields, as the OpenAPI document lists them. One that is blank is inherited.

import { getAll, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capitalised, typed, words } from "../lib/format.js";
import { field, input, select } from "./parts.js";

// A field that matches none of these stands under the last.
const GROUPS = [
  ["Limits", /_per_minute$|^max_concurrent|_budget$|^priority$|^suspended$/],
  ["Share of the cache", /^weight$|^cache_/],
  ["Sessions and leases", /session|lease/],
  ["Prices", /price|discount/],
  ["Other settings", /./],
];
const HINTS = {
  weight: "More keeps its prefixes longer",
  cache_reserved_tokens: "No other tenant can take these",
  cache_max_tokens: "Its cap, which limits its context too",
  priority: "Decides who waits under overload",
  isolation: "Dedicated is a worker of its own",
  suspended: "Refuses its new requests",
  input_price: "For a million tokens",
  cached_input_price: "For a million tokens",
  output_price: "For a million tokens",
  cached_token_discount: "The share, 0 to 1, that quotas ignore",
  canonical_tools: "Renders reordered tools alike",
  end_user_quota: "JSON, with any of the four quotas",
  metadata: "Your own JSON object",
};

/** What `termsForm` needs from the server. */
export async function loadTerms(signal) {
  const [openapi, plans] = await Promise.all([
    send("GET", "/schema", { signal }).then((response) => response.json()),
    getAll("/plans", signal),
  ]);
  const { TenantChanges, Tenant } = openapi.components.schemas;
  const fields = Object.entries(TenantChanges.properties)
    .filter(([name]) => name !== "plan")
    .map(([name, schema]) => ({
      name,
      ...kindOf(schema),
      fallback: Tenant.properties[name]?.default,
    }));
  return { fields, plans };
}

function kindOf(schema) {
  const options = (each) => (each.anyOf ? each.anyOf.flatMap(options) : [each]);
  const all = options(schema);
  const has = (...types) => all.some((each) => types.includes(each.type));
  const choices = all.flatMap((each) => each.enum ?? []);
  const hint = all.find((each) => each.description)?.description;
  if (has("integer", "number"))
    return { hint, read: typed, isLimit: choices.includes("unlimited") };
  if (has("boolean")) return { hint, read: JSON.parse, choices: ["true", "false"] };
  if (choices.length) return { hint, read: String, choices };
  return { hint, read: has("string") ? String : JSON.parse };
}

function textOf(value) {
  if (value == null) return "";
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

/** Returns a `view(openGroups)` and the `changes()` that were made in it, as a body for the API. */
export function termsForm({ fields, plans }, tenant = { plan: null, own: {} }) {
  const texts = new Map(fields.map(({ name }) => [name, textOf(tenant.own[name])]));
  let plan = tenant.plan ?? "";
  const edited = () =>
    fields.filter(({ name }) => texts.get(name).trim() !== textOf(tenant.own[name]));

  function changes() {
    const body = plan === (tenant.plan ?? "") ? {} : { plan: plan || null };
    for (const { name, read } of edited()) {
      const text = texts.get(name).trim();
      try {
        body[name] = text ? read(text) : null;
      } catch (error) {
        throw new Error(`\`${name}\` is not valid JSON: ${error.message}`);
      }
    }
    return body;
  }

  function control({ name, fallback, choices, isLimit, hint }) {
    const inherited = textOf(plans.find((each) => each.name === plan)?.own[name] ?? fallback);
    const onValue = (text) => texts.set(name, text);
    const unsetLimit = name === "cache_max_pinned_tokens" ? "3/8 of the pin budget" : "unlimited";
    const options = choices && [
      ["", `${inherited} (inherited)`],
      ...choices.map((each) => [each, each]),
    ];
    return field(
      capitalised(words(name)),
      choices
        ? select(texts.get(name), onValue, options)
        : input(texts.get(name), onValue, {
            placeholder: inherited || (isLimit ? unsetLimit : ""),
          }),
      HINTS[name] ?? hint,
    );
  }

  function view(openGroups) {
    const groupOf = ({ name }) => GROUPS.findIndex(([, pattern]) => pattern.test(name));
    const planOptions = [["", "None"], ...plans.map(({ name }) => [name, name])];
    return [
      plans.length > 0 &&
        h(
          "div.fields",
          field(
            "Plan",
            select(plan, (name) => (plan = name), planOptions),
          ),
        ),
      GROUPS.map(([title], index) =>
        h(
          "details",
          { open: index < openGroups },
          h("summary", title),
          h("div.fields", fields.filter((each) => groupOf(each) === index).map(control)),
        ),
      ),
    ];
  }

  return { view, changes, isEdited: () => edited().length > 0 || plan !== (tenant.plan ?? "") };
}
