"""A replica's real cache and tiers, over pages that hold nothing."""

from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers.disk import DiskTier
from kvgrove.engine.tiers.entries import TierEntry
from kvgrove.engine.tiers.interface import Forecast, NoTiers
from kvgrove.engine.tiers.storage import HostPages
from kvgrove.engine.tiers.tier import Tier
from kvgrove.engine.tiers.tiers import Tiers
from kvgrove.protocol import Configure, TierTerms
from kvgrove.simulation.traces.server import Server
from kvgrove.simulation.traces.trace import Trace
from kvgrove_radix.accounting.allocator import PageAllocator
from kvgrove_radix.accounting.pool import PagePool
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.rules import NO_PIN_LIMIT, Rules, Share
from kvgrove_radix.stateful import StatefulCache
from kvgrove_radix.tree.state import StateSize


def make_cache(
    trace: Trace,
    state: StateSize | None,
    capacity_tokens: int,
    rules: Rules,
    policy: type[EvictionPolicy] | None,
) -> PrefixCache:
    """It counts in the trace's symbols. `policy` stands in for the one that the rules name."""
    cache: PrefixCache
    if state is not None:
        cache = StatefulCache(0, state, Rules("lru"))
    elif trace.symbol_tokens == 1:
        cache = PrefixCache(0, trace.page_tokens, Rules("lru"))
    else:
        cache = _BlockCache(0, 1, Rules("lru"))
    cache.accounts.capacity_pages = capacity_tokens // trace.page_tokens
    cache.pool.allocator = _GrowingAllocator(cache.pool)
    cache.configure(_in_symbols(rules, trace.symbol_tokens), policy)
    return cache


def make_tiers(trace: Trace, server: Server, cache: PrefixCache) -> NoTiers:
    host_pages = server.host_cache_tokens // trace.page_tokens
    disk_pages = server.disk_cache_tokens // trace.page_tokens
    if not (cache.accounts.capacity_pages and (host_pages or disk_pages)):
        return NoTiers()
    page_bytes, host, disk = server.page_bytes, None, None
    if host_pages:
        host = Tier(host_pages * page_bytes, page_bytes, cache.accounts)
    if disk_pages:
        disk = _DiskWithoutFiles(Path(), "", disk_pages * page_bytes, page_bytes, cache.accounts)
    tiers = _InstantTiers(cache, _EmptyPages(page_bytes), host, disk, 0.0)
    terms = {
        tenant: TierTerms(max_tokens=tokens // trace.symbol_tokens)
        for tenant, tokens in server.cache_max_tier_tokens.items()
    }
    tiers.follow(Configure(0, cache.accounts.rules, terms))
    return tiers


class _GrowingAllocator(PageAllocator):
    """It numbers a page at its first use, so a pool costs only as much as the trace fills."""

    def __init__(self, pool: PagePool) -> None:
        self.capacity_pages = pool.accounts.capacity_pages
        self._pool = pool
        self._free = []
        self._numbered_pages = 0

    @property
    def free_pages(self) -> int:
        return self.capacity_pages - self._numbered_pages + len(self._free)

    def allocate(self, count: int) -> list[int]:
        if count > self.free_pages:
            raise ValueError(f"{count} pages wanted, {self.free_pages} free")
        kept = max(len(self._free) - count, 0)
        pages = self._free[kept:]
        del self._free[kept:]
        if new_pages := count - len(pages):
            pages += range(self._numbered_pages, self._numbered_pages + new_pages)
            self._numbered_pages += new_pages
            self._pool.page_hashes.extend([0] * new_pages)
        return pages

    def free(self, pages: list[int]) -> None:
        self._free += pages


class _BlockCache(PrefixCache):
    """Where a symbol is a whole block, the one token that is always computed does not show."""

    recomputed_tokens = 0


class _EmptyPages:
    """A `PageStorage` whose pages have a size and no content. Each copy is done at once."""

    page_format = ""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._exported: Future[HostPages] = Future()
        self._exported.set_result(self.allocate(0))
        self._imported: Future[float] = Future()
        self._imported.set_result(0.0)

    def allocate(self, pages: int) -> HostPages:
        return HostPages([], lambda slots: [], lambda slots: None)

    def export_pages(self, pages: list[int]) -> Future[HostPages]:
        return self._exported

    def import_pages(self, pages: list[int], source: HostPages, first: int) -> Future[float]:
        return self._imported

    def prepare(self, pages: int) -> None:
        pass


class _DiskWithoutFiles(DiskTier):
    """It is written at once. No tenant has a key, so it has no folders and persists nothing."""

    def _keep(self, entry: TierEntry) -> None:
        Tier._keep(self, entry)

    def _discard(self, entry: TierEntry) -> None:
        Tier._discard(self, entry)

    def _open(self) -> None:
        pass


class _InstantTiers(Tiers):
    """A restore takes no time, so it is never weighed against computing."""

    def begin_restore(self, sequence: Sequence, compute_seconds: Forecast) -> bool:
        return super().begin_restore(sequence, lambda start, tokens: 0.0)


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
