"""Answers the gateway's questions and orders about the cache."""

from collections import OrderedDict
from heapq import nsmallest

from kvgrove.engine.unpublishing import unpublish_all_but
from kvgrove.protocol import (
    Answer,
    AnyAnswer,
    AnyQuery,
    CacheAnswer,
    CacheQuery,
    Configure,
    Outlined,
    OutlineQuery,
    Purge,
    Purged,
    RetainWarmups,
    SessionQuery,
    Sessions,
    SessionsQuery,
    ShortenedPins,
    ShortenedPinsQuery,
    Unpin,
    WarmupsLost,
)
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.outline import outline
from kvgrove_radix.report import SessionReport, session_report
from kvgrove_radix.tree.tokens import as_tokens


def answer(cache: PrefixCache, query: AnyQuery) -> AnyAnswer:
    """One that is not about the pool is only acknowledged."""
    match query:
        case CacheQuery(query_id, namespace, prompt):
            tokens = as_tokens(prompt)
            cached_tokens = cache.lookup(namespace, tokens)
            return CacheAnswer(query_id, cached_tokens, cache.room_tokens(namespace, tokens))
        case Configure(_, rules):
            cache.configure(rules)
        case Unpin(_, tenant_id, names):
            for name in names:
                cache.leases.unpin(tenant_id, name)
        case ShortenedPinsQuery(query_id, tenant_ids):
            by_tenant = cache.leases.shortened_pins
            shortened = [(each, name) for each in tenant_ids for name in by_tenant.get(each, ())]
            return ShortenedPins(query_id, shortened)
        case RetainWarmups(query_id, published, pins):
            if pins is not None:
                _unpin_all_but(cache, pins)
            prompts = {name: as_tokens(prompt) for name, prompt in published.items()}
            return WarmupsLost(query_id, unpublish_all_but(cache, prompts))
        case Purge(query_id, tenant_id, forget):
            pages = cache.forget(tenant_id) if forget and tenant_id else cache.purge(tenant_id)
            return Purged(query_id, pages * cache.page_tokens)
        case SessionsQuery(query_id, tenant_id, after_id, limit):
            sessions = cache.leases.sessions.get(tenant_id, OrderedDict())
            ids = nsmallest(limit, (each for each in sessions if each > after_id))
            return Sessions(query_id, [session_report(cache, sessions[each]) for each in ids])
        case SessionQuery():
            return Sessions(query.query_id, _act_on_session(cache, query))
        case OutlineQuery(query_id, tenant_id, most_nodes):
            return Outlined(query_id, outline(cache, tenant_id, most_nodes))
    return Answer(query.query_id)


def _unpin_all_but(cache: PrefixCache, kept: dict[str, list[str]]) -> None:
    for tenant_id, pins in list(cache.leases.pins.items()):
        for name in pins.keys() - set(kept.get(tenant_id, ())):
            cache.leases.unpin(tenant_id, name)


def _act_on_session(cache: PrefixCache, query: SessionQuery) -> list[SessionReport]:
    if (session := cache.leases.find(query.tenant_id, query.session_id)) is None:
        return []
    if query.action == "extend":
        cache.leases.extend(session, query.seconds)
    report = session_report(cache, session)
    if query.action == "close":
        cache.leases.close(session, "purged")
    return [report]
