// A setting that is being tried: the texts typed over the values of GET /admin/cache.

import { byName } from "./api.js";
import { typed } from "./format.js";

const shown = (value) => String(value ?? "unlimited");

export class Draft {
  #texts = new Map(); // by tenant, then by field. The pool's own are under null

  /** `poolTokens` is one replica's size, since a replay is of one. */
  constructor(cache, poolTokens) {
    this.cache = { ...cache, capacity_tokens: poolTokens };
    this.tenants = byName(cache.tenants);
  }

  #inForce(tenant, field) {
    return (tenant === null ? this.cache : this.tenants.get(tenant))[field];
  }

  /** What a blank field stands for. */
  placeholder(tenant, field) {
    return shown(this.#inForce(tenant, field));
  }

  text(tenant, field) {
    return this.#texts.get(tenant)?.get(field) ?? "";
  }

  set(tenant, field, text) {
    this.#texts.set(tenant, (this.#texts.get(tenant) ?? new Map()).set(field, text));
  }

  /** Replace all with a body of PATCH /admin/cache. */
  load({ tenants, ...pool }) {
    this.#texts.clear();
    for (const [tenant, values] of [[null, pool], ...byName(tenants)]) {
      if (tenant !== null && !this.tenants.has(tenant)) continue;
      for (const [field, value] of Object.entries(values)) this.set(tenant, field, String(value));
    }
  }

  /** Those values that differ from the ones in force. */
  changes() {
    const all = [...this.#texts].flatMap(([tenant, texts]) =>
      [...texts]
        .filter(([, text]) => text.trim())
        .map(([field, text]) => ({
          tenant,
          field,
          before: this.placeholder(tenant, field),
          after: typed(text),
        })),
    );
    return all.filter(({ before, after }) => before !== shown(after));
  }

  /** For POST /admin/cache/simulate. */
  body() {
    const [pool, tenants] = [{}, new Map()];
    for (const { tenant, field, after } of this.changes()) {
      if (tenant === null) pool[field] = after;
      else tenants.set(tenant, { ...tenants.get(tenant), [field]: after });
    }
    return { ...pool, tenants: Object.fromEntries(tenants) };
  }
}
