// GET /admin/cache, with what its figures mean when there are several replicas.

import { byName, get } from "./api.js";

/**
 * The report adds up what tenants use, but gives reserves and caps for each replica. In `shares`
 * those are added up too, so that the two can be compared.
 */
export async function loadPool(signal, query = "") {
  const [cache, { data: replicas }] = await Promise.all([
    get(`/cache${query}`, signal),
    get("/replicas", signal),
  ]);
  const dedicated = new Set(replicas.map((replica) => replica.tenant));
  const sharedCount = replicas.filter((replica) => replica.tenant === null).length;
  const shares = [...byName(cache.tenants)].map(([name, share]) => {
    const copies = dedicated.has(name) ? 1 : sharedCount;
    const [reserve, limit] = [share.reserved_tokens, share.limit_tokens];
    return {
      ...share,
      name,
      reserved_tokens: reserve * copies,
      limit_tokens: limit && limit * copies,
    };
  });
  const caveat = sharedCount > 1 && `Reserves and caps are summed over ${sharedCount} replicas.`;
  return { cache, shares, caveat };
}

export const usedTokens = (share) => share.cached_tokens + share.held_tokens;

/** Pairs of a name and the tokens lost to it, the most first. */
export const evictorsOf = (share) => Object.entries(share.evicted_by).sort((a, b) => b[1] - a[1]);
