"""Requests for a bare cache."""

from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens

A, B, C = Namespace("a"), Namespace("b"), Namespace("c")
END = 999_999  # a last token that matches nothing, so that all the ones before it can


def new_cache(pages=64, page_tokens=4, kind=PrefixCache, policy="lru", **shares):
    return kind(pages, page_tokens, Rules(policy, shares=shares))


def acquire(cache, namespace, token_ids, **options):
    return cache.acquire(cache.open(namespace), as_tokens(token_ids), **options)


def insert(cache, token_ids, namespace=A, *, session="", lease_seconds=None, pin=None):
    """One whole request. Returns the pages that it used."""
    tokens = as_tokens(token_ids)
    claim = cache.open(namespace, session_id=session)
    handle = cache.acquire(claim, tokens)
    cache.publish(handle, tokens, len(tokens))
    cache.leases.add_branch(handle, tokens, len(tokens), len(tokens))
    if lease_seconds is not None:
        cache.leases.protect(handle, tokens, len(tokens), lease_seconds)
    refusal = pin and cache.leases.pin(handle, tokens, len(tokens), pin)
    pages = list(handle.pages)
    cache.release(handle)
    cache.close(claim)
    return refusal or pages


def cached(cache, token_ids, namespace=A):
    return cache.lookup(namespace, as_tokens([*token_ids, END]))


def cached_pages(cache):
    return sum(account.cached_pages for account in cache.accounts.by_tenant.values())


def held_pages(cache):
    allocator = cache.pool.allocator
    return allocator.capacity_pages - allocator.free_pages - cached_pages(cache)
