"""Host memory and disk behind the KV pool: saving, restoring, and following purges."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from msgspec import structs

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.tiers.disk import DiskTier
from kvgrove.engine.tiers.entries import TierEntry, published_digests
from kvgrove.engine.tiers.interface import Forecast, NoTiers
from kvgrove.engine.tiers.restoring import Restorer
from kvgrove.engine.tiers.saving import Saver
from kvgrove.engine.tiers.storage import PageStorage
from kvgrove.engine.tiers.tier import RemovalCause, Tier
from kvgrove.protocol import (
    AnyQuery,
    Configure,
    Flush,
    Purge,
    PurgeGeneration,
    RetainWarmups,
    SessionQuery,
    Stats,
    TierTerms,
)
from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.tokens import as_tokens

# How long a step that has nothing else to do waits for the disk. Commands wait meanwhile.
_IDLE_SECONDS = 0.005
_MOST_TOUCHED_BYTES = 2**29


class Tiers(NoTiers):
    def __init__(
        self,
        cache: PrefixCache,
        storage: PageStorage,
        host: Tier | None,
        disk: DiskTier | None,
        wall_offset_seconds: float,
        reader_threads: int = 1,
    ) -> None:
        """It needs a tier. The offset takes the cache's clock to one that outlasts a restart."""
        super().__init__(storage)
        self._cache = cache
        self.host, self.disk = host, disk
        self._by_name = {name: tier for name, tier in [("host", host), ("disk", disk)] if tier}
        self._tiers = list(self._by_name.values())
        self._saver = Saver(cache, storage, wall_offset_seconds)
        self.restorer = Restorer(cache, self._tiers, storage, reader_threads)
        self._has_saved = False  # in the last call of `work`
        self._is_configured = False
        cache.pool.subscribe_to_evictions(partial(self._saver.evicted, self._tiers))
        for tier in self._tiers:
            tier.subscribe_to_removals(self._left_host if tier is host else self._note_cause)

    @property
    def has_work(self) -> bool:
        return self._has_writes or self.restorer.is_busy

    @property
    def _has_writes(self) -> bool:
        return bool(self._saver.paths) or (self.disk is not None and self.disk.backlog_bytes > 0)

    def could_restore(self, sequence: Sequence) -> bool:
        return self.restorer.could_restore(sequence)

    def room_pages(self, account: PageAccount) -> int:
        return max(tier.room_pages(account.tenant_id) for tier in self._tiers)

    def protect(self, sequence: Sequence) -> None:
        self.restorer.protect(sequence, self._saver.now)

    def begin_restore(self, sequence: Sequence, compute_seconds: Forecast) -> bool:
        return self.restorer.begin(sequence, compute_seconds)

    def failed_restores(self) -> list[Sequence]:
        return self.restorer.take_failures()

    def work(self) -> None:
        self.advance()
        self._has_saved = self.disk is not None and self._saver.work(self.disk)
        self.restorer.work()

    def wait(self) -> None:
        if self._has_saved:
            return
        if self.restorer.is_busy:
            self.restorer.wait(_IDLE_SECONDS)
        elif self.disk is not None and self.disk.backlog_bytes:
            time.sleep(_IDLE_SECONDS)

    def ended(self, sequence: Sequence) -> None:
        if self.disk and sequence.stores and self.disk.persists(sequence.namespace.tenant_id):
            self._saver.write_behind(self.disk, sequence.namespace, sequence.tokens)

    def follow(self, query: AnyQuery) -> None:
        self.advance()
        match query:
            case Configure():
                self._configure(query.tiers)
                if self.disk is not None and query.replicas:
                    self.disk.erase_other_replicas(query.replicas)
            case Purge(_, tenant_id, forget):
                for tier in self._tiers:
                    tier.erase(tenant_id)
                if tenant_id is not None and forget:
                    del self.restorer.restored_pages[tenant_id]
            case SessionQuery(_, tenant_id, session_id, "close") if session_id:
                for tier in self._tiers:
                    tier.remove(tier.entries(tenant_id, session_id), "purged")
            case SessionQuery(_, tenant_id, session_id, "extend"):
                self._extend(tenant_id, session_id)
            case RetainWarmups(_, published):
                self._unpublish_all_but(published.values())
            case Flush(_, seconds) if self.disk is not None:
                self._flush(self.disk, seconds)

    def use_generations(self, generations: Mapping[str, PurgeGeneration]) -> None:
        if self.disk is not None:
            self.disk.generations = generations

    def session_ids(self, tenant_id: str) -> set[str]:
        entries = (entry for tier in self._tiers for entry in tier.entries(tenant_id))
        return {entry.retention.session_id for entry in entries} - {""}

    def added_to(self, stats: Stats) -> Stats:
        self.advance()
        size, reports = self._cache.page_tokens, {}
        for each, report in stats.tenants.items():
            reports[each] = replace(
                report,
                host_tokens=self.host.pages_of(each) * size if self.host else 0,
                disk_tokens=self.disk.pages_of(each) * size if self.disk else 0,
                restored_tokens=self.restorer.restored_pages[each] * size,
            )
        return structs.replace(
            stats,
            tenants=reports,
            tiers={name: tier.report() for name, tier in self._by_name.items()},
        )

    def report_to(self, note: Callable[[list[int], int], None]) -> None:
        for tier in self._tiers:
            tier.subscribe_to_hashes(note)

    def advance(self) -> None:
        for tier in self._tiers:
            tier.advance(self._saver.now)

    def _configure(self, terms: Mapping[str, TierTerms]) -> None:
        for tier in reversed(self._tiers):
            tier.configure(terms, self._saver.now)
        if self.disk is not None and not self._is_configured:
            self._revive(self.disk)
            self._touch_pool(self.disk)
        self._is_configured = True

    def _revive(self, disk: DiskTier) -> None:
        """Give what was found on disk its tenant's account, and a session that can be closed."""
        leases, now = self._cache.leases, self._saver.now
        for entry in sorted(disk.entries(None), key=lambda each: each.retention):
            account = self._cache.accounts[entry.tenant_id]
            if session_id := entry.retention.session_id:
                leases.revive(account, session_id, entry.retention.kept_until - now)

    def _touch_pool(self, disk: DiskTier) -> None:
        """The first write to memory can cost more than the disk, so the start pays for it."""
        assert self.storage is not None
        pages = disk.report().cached_tokens // self._cache.page_tokens
        self.storage.prepare(min(pages, _MOST_TOUCHED_BYTES // self.storage.page_bytes))

    def _unpublish_all_but(self, prompts: Iterable[list[int]]) -> None:
        """Remove the entries that continue any other published prefix. Nothing could match them."""
        kept = {b""}
        for prompt in prompts:
            kept.update(published_digests(as_tokens(prompt), self._cache.page_tokens))
        for tier in self._tiers:
            orphans = [entry for entry in tier.entries(None) if entry.published not in kept]
            tier.remove(orphans, "purged")

    def _extend(self, tenant_id: str, session_id: str) -> None:
        if (session := self._cache.leases.find(tenant_id, session_id)) is None:
            return
        seconds = self._cache.leases.expires_at(session) - self._cache.pool.clock.seconds
        for tier in self._tiers:
            for entry in tier.entries(tenant_id, session_id):
                tier.renew(entry, entry.retention._replace(kept_until=self._saver.now + seconds))

    def _flush(self, disk: DiskTier, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left_seconds := deadline - time.monotonic()) > 0:
            while self._saver.work(disk):
                pass
            disk.wait(left_seconds)
            self.advance()
            if not self._has_writes:
                break

    def _left_host(self, entry: TierEntry, cause: RemovalCause) -> None:
        self._note_cause(entry, cause)
        if cause != "evicted" or (disk := self.disk) is None:
            return
        found = {disk.find(entry.tenant_id, digest) for digest in entry.digests}
        if all(each and each.retention.joined(entry.retention) == each.retention for each in found):
            return
        disk.put(replace(entry), lambda: True)

    def _note_cause(self, entry: TierEntry, cause: RemovalCause) -> None:
        """The pool remembers these pages as evicted, which is no longer why they are missed."""
        if cause == "expired" or cause == "purged":
            self._cache.pool.removals.add(entry.hashes, cause)
