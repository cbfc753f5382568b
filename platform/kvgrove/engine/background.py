"""Decides whether an idle engine takes a background prompt, which no client waits for."""

from kvgrove.protocol import Submit
from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.state import StateSize
from kvgrove_radix.tree.tokens import as_tokens


def obstacle(cache: PrefixCache, state: StateSize | None, submit: Submit) -> str:
    """Why the prompt is not computed, or nothing if it is."""
    caching, tokens = submit.caching, as_tokens(submit.prompt)
    if not caching.store:
        return "A purge has overtaken it."
    if caching.session_id and cache.leases.find(submit.tenant_id, caching.session_id) is None:
        return "Its session has ended."
    # A look-up leaves out the last token, and here that counts too.
    cached_tokens = cache.lookup(caching.namespace(submit.tenant_id), tokens + tokens[-1:])
    if cached_tokens >= len(tokens) - 1:
        return "It is cached."
    path_pages = cached_tokens // cache.page_tokens
    pages = len(tokens) // cache.page_tokens + 1 - path_pages
    if state is not None:
        pages += state.running_pages(cached_tokens, len(tokens))
        pages += max(len(caching.snapshots), 1) * state.largest_snapshot_pages
    if _may_evict_protected_pages(cache, cache.accounts[submit.tenant_id], pages, path_pages):
        return "It could evict another tenant's protected pages."
    return ""


def _may_evict_protected_pages(
    cache: PrefixCache, account: PageAccount, new_pages: int, path_pages: int
) -> bool:
    """A lease or a pin yields to a tenant that has less of the pool, or nothing of its own left."""
    if cache.pool.has_room(account, new_pages):
        return False
    can_pay = account.spare_pages - path_pages >= new_pages
    return any(
        other is not account and (other.level > account.level or not can_pay)
        for other in cache.accounts.by_tenant.values()
        if other.leased_pages or other.lends_pins
    )
