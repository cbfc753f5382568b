// The REST API, and the admin key that opens it. The key is kept for this tab alone.

import { redraw } from "./dom.js";

const STORED_KEY = "kvgrove-admin-key";
const PATIENCE_SECONDS = 30;

export const session = {
  key: sessionStorage.getItem(STORED_KEY),
  holder: null, // its name and scopes, once the server has accepted it
  problem: null, // why the last key was dropped
  tenantKeys: new Map(), // by tenant: keys made since the page was loaded, for the playground
};

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const can = (scope) => session.holder.scopes.includes(scope);

export async function signIn(key) {
  session.holder = await (await send("GET", "/admin/me", { key })).json();
  Object.assign(session, { key, problem: null });
  sessionStorage.setItem(STORED_KEY, key);
}

export function signOut(problem = null) {
  sessionStorage.removeItem(STORED_KEY);
  Object.assign(session, { key: null, holder: null, problem, tenantKeys: new Map() });
  redraw();
}

/** A template tag that escapes each value, for a path or a query. */
export function url(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/** Resolves to a successful Response, or rejects with the server's own words. */
export async function send(method, path, { key, body, signal } = {}) {
  const headers = {};
  // A header holds bytes, and the server reads a key's as UTF-8.
  if (key)
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (body) headers["content-type"] = "application/json";
  let response;
  try {
    response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    const late = error.name === "TimeoutError";
    throw new ApiError(
      late ? `No answer came in ${PATIENCE_SECONDS} seconds.` : "The server cannot be reached.",
    );
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  throw new ApiError(message, response.status);
}

export async function admin(method, path, body, signal) {
  const key = session.key;
  try {
    const response = await send(method, `/admin${path}`, { key, body, signal });
    if (response.status === 204) return null;
    const reply = await response.json();
    // A revocation or suspension that only this gateway has: the operator must read why.
    if (reply.stored === false) throw new ApiError(reply.message, response.status);
    return reply;
  } catch (error) {
    if (error.status === 401 && key === session.key) signOut(error);
    throw error;
  }
}

/** Without a limit, a server that hangs would leave old figures looking live. */
export const impatient = (signal) =>
  AbortSignal.any([signal, AbortSignal.timeout(1000 * PATIENCE_SECONDS)]);

export const get = (path, signal) => admin("GET", path, undefined, impatient(signal));

/** Every page of a list. */
export async function getAll(path, signal) {
  const rows = [];
  let page = null;
  do {
    const cursor = page ? url`&cursor=${page.next_cursor}` : "";
    page = await get(`${path}?limit=1000${cursor}`, signal);
    rows.push(...page.data);
  } while (page.has_more);
  return rows;
}

/** An object that is keyed by tenants' names, any of which may be "constructor". */
export const byName = (object) => new Map(Object.entries(object ?? {}));
