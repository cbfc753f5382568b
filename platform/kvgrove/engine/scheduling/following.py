"""Requests that begin alike compute that once: the followers wait while a leader computes it."""

from collections.abc import Iterable

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache


def leader_of(
    cache: PrefixCache, sequence: Sequence, running: Iterable[Sequence]
) -> Sequence | None:
    """A running prompt that is computing this one's next tokens, and is worth waiting for.

    Unless they are choices of one prompt, the two must share a page beyond what the leader found
    cached. Otherwise a burst of requests that merely open with the same word would be admitted one
    step after another. Under a model with state, they must share a snapshot instead.
    """
    group, tokens = sequence.cache_request.group, sequence.tokens
    leaders = [
        (leader, leader.handle)
        for leader in running
        if leader.computed_tokens < leader.prompt_tokens
        and leader.namespace == sequence.namespace
        and (leader.cache_request.stores or leader.cache_request.group is group)
        and leader.handle is not None
        and not leader.handle.node.detached
    ]
    if not leaders:
        return None
    cached_tokens = cache.reusable_tokens(sequence.cache_request, tokens)
    for leader, handle in leaders:
        if isinstance(cache, StatefulCache):
            if cache.will_snapshot(handle, leader.tokens, tokens, cached_tokens):
                return leader
            continue
        stop = cached_tokens + 1
        if leader.cache_request.group is not group:
            stop = max(stop, handle.matched_tokens + cache.page_tokens)
        if (
            leader.computed_tokens < stop <= min(leader.prompt_tokens, len(tokens) - 1)
            and leader.tokens[:stop] == tokens[:stop]
        ):
            return leader
    return None
