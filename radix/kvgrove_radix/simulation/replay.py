"""Runs a trace through the real cache, with the calls that the scheduler makes."""

from collections import defaultdict
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from kvgrove_radix.accounting.allocator import PageAllocator
from kvgrove_radix.accounting.requests import CacheRequest, Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.rules import NO_PIN_LIMIT, Rules, Share
from kvgrove_radix.simulation.trace import Extend, Purge, Request, Trace, Unpin
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import Tokens


@dataclass(slots=True)
class HitCounts:
    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    refused_requests: int = 0  # too long for the pool or their tenant's limit; they hit nothing

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


@dataclass(frozen=True, slots=True)
class Outcome:
    tenants: dict[str, HitCounts]

    @property
    def total(self) -> HitCounts:
        counts = self.tenants.values()
        return HitCounts(
            sum(each.requests for each in counts),
            sum(each.prompt_tokens for each in counts),
            sum(each.hit_tokens for each in counts),
            sum(each.refused_requests for each in counts),
        )

    @property
    def hit_rate(self) -> float:
        return self.total.hit_rate


def replay(
    trace: Trace, capacity_tokens: int, rules: Rules, policy: type[EvictionPolicy] | None = None
) -> Outcome:
    """From an empty cache. `policy` stands in for the one that the rules name."""
    return Replay(trace, capacity_tokens, rules, policy).run()


class _CountingAllocator(PageAllocator):
    """Pages that hold no KV need no numbers, so a pool of any size costs nothing."""

    def __init__(self, capacity_pages: int) -> None:
        self.capacity_pages = self._free_pages = capacity_pages

    @property
    def free_pages(self) -> int:
        return self._free_pages

    def allocate(self, count: int) -> list[int]:
        if count > self._free_pages:
            raise ValueError(f"{count} pages wanted, {self._free_pages} free")
        self._free_pages -= count
        return [0] * count

    def free(self, pages: list[int]) -> None:
        self._free_pages += len(pages)


class _BlockCache(PrefixCache):
    """Where a symbol is a whole block, the one token that is always computed does not show."""

    recomputed_tokens = 0


class _Running(NamedTuple):
    ends_at_seconds: float
    number: int
    request: Request
    symbols: Tokens
    handle: Handle


class Replay:
    """A request holds its pages for as long as it really ran, unless another needs them."""

    def __init__(
        self,
        trace: Trace,
        capacity_tokens: int,
        rules: Rules,
        policy: type[EvictionPolicy] | None = None,
    ) -> None:
        self._trace = trace
        kind = PrefixCache if trace.symbol_tokens == 1 else _BlockCache
        # Every page is page 0, so what is kept by page number needs room for only one.
        self.cache = cache = kind(1, trace.page_symbols, Rules("lru"))
        cache.accounts.capacity_pages = capacity_tokens // trace.page_tokens
        cache.pool.allocator = _CountingAllocator(cache.accounts.capacity_pages)
        cache.configure(_in_symbols(rules, trace.symbol_tokens), policy)
        self._running: list[_Running] = []  # a heap
        self._counts: dict[str, HitCounts] = defaultdict(HitCounts)

    def run(self) -> Outcome:
        cache, leases = self.cache, self.cache.leases
        for number, event in enumerate(self._trace.events):
            # The order of the trace holds even where its times go back.
            self._finish_until(max(event.at_seconds, cache.pool.clock.seconds))
            self._advance(event.at_seconds)
            if isinstance(event, Request):
                self._start(number, event)
            elif isinstance(event, Unpin):
                leases.unpin(event.tenant, event.pin)
            elif isinstance(event, Purge) and not event.session:
                cache.purge(event.tenant)
            elif session := leases.find(event.tenant or "", event.session):
                if isinstance(event, Extend):
                    leases.extend(session, event.seconds)
                else:
                    leases.close(session, "purged")
        self._finish_until(inf)
        return Outcome(dict(self._counts))

    def _advance(self, seconds: float) -> None:
        self.cache.advance(max(seconds, self.cache.pool.clock.seconds))

    def _finish_until(self, seconds: float) -> None:
        while self._running and self._running[0].ends_at_seconds <= seconds:
            self._advance(self._running[0].ends_at_seconds)
            self._finish(heappop(self._running))

    def _start(self, number: int, request: Request) -> None:
        cache, trace, symbols = self.cache, self._trace, request.symbols()
        prompt = symbols[: trace.prompt_symbols(request, symbols)]
        counts = self._counts[request.tenant] if request.counted else HitCounts()
        counts.requests += 1
        counts.prompt_tokens += request.prompt_tokens
        if not prompt:
            return
        namespace = Namespace(request.tenant, request.salt)
        cache_request = cache.open(
            namespace, 0, request.session, stores=request.store, group_id=request.group
        )
        if (handle := self._acquire(number, cache_request, prompt)) is None:
            counts.refused_requests += 1
            cache.close(cache_request)
            return
        counts.hit_tokens += min(handle.matched_tokens * trace.symbol_tokens, request.prompt_tokens)
        # At once, as a request with the same prefix would wait for it.
        cache.publish(handle, symbols, len(prompt) - trace.symbols_for(request.uncomputed_tokens))
        ends_at_seconds = request.at_seconds + request.running_seconds
        heappush(self._running, _Running(ends_at_seconds, number, request, symbols, handle))

    def _acquire(self, number: int, cache_request: CacheRequest, prompt: Tokens) -> Handle | None:
        """`number` is the request's place in the trace."""
        cache = self.cache
        while not isinstance(got := cache.acquire(cache_request, prompt, leaves_room=True), Handle):
            room_tokens = cache.room_tokens(cache_request.namespace, prompt)
            if not self._running or room_tokens < len(prompt):
                return None
            self._finish(heappop(self._running))
        return got

    def _finish(self, running: _Running) -> None:
        cache, leases, trace = self.cache, self.cache.leases, self._trace
        _, _, request, symbols, handle = running
        prompt_symbols = handle.asked_tokens
        stop = len(symbols) - trace.symbols_for(request.uncomputed_tokens)
        if cache.grow(handle, stop, overrides_shares=True):
            # The server cuts an output short where the room ends.
            for length in range(len(handle.pages) * cache.page_tokens + 1, stop, cache.page_tokens):
                if cache.grow(handle, length, overrides_shares=True):
                    break
            stop = min(stop, len(handle.pages) * cache.page_tokens)
        cache.publish(handle, symbols, stop)
        leases.add_branch(handle, symbols, stop, prompt_symbols)
        for tokens, seconds in request.leases:
            leases.protect(handle, symbols, min(trace.symbols_for(tokens), stop), seconds)
        if request.pin and handle.request.stores and stop >= prompt_symbols:
            leases.pin(handle, symbols, prompt_symbols, request.pin)
        cache.release(handle)
        cache.close(handle.request)


def _in_symbols(rules: Rules, symbol_tokens: int) -> Rules:
    def scaled(share: Share) -> Share:
        cap, pin_cap = share.max_tokens, share.max_pinned_tokens
        if pin_cap is not None and pin_cap != NO_PIN_LIMIT:
            pin_cap //= symbol_tokens
        return replace(
            share,
            reserved_tokens=share.reserved_tokens // symbol_tokens,
            max_tokens=cap and cap // symbol_tokens,
            max_pinned_tokens=pin_cap,
        )

    shares = {tenant: scaled(share) for tenant, share in rules.shares.items()}
    return replace(rules, default=scaled(rules.default), shares=shares)
