"""One tier's accounting: what each tenant has, what goes when it is full, and what expires."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Literal

from kvgrove.engine.tiers.entries import Retention, TierEntry
from kvgrove.engine.tiers.storage import HostPages
from kvgrove.protocol import TierReport, TierTerms
from kvgrove_radix.accounting.accounts import Accounts
from kvgrove_radix.accounting.clock import Deadlines

RemovalCause = Literal["evicted", "expired", "purged", "damaged", "dropped"]
Count = Literal["written", "restored"] | RemovalCause


@dataclass(slots=True)
class _TenantEntries:
    """One tenant's entries. Two may hold the same page, and then the later one is found."""

    entries: dict[TierEntry, None] = field(default_factory=dict)
    by_digest: dict[bytes, TierEntry] = field(default_factory=dict)
    pages: int = 0
    snapshots: Counter[int] = field(default_factory=Counter)  # by the whole pages before each
    # Oldest first, and among equals the furthest into its prefix. Some have been overtaken.
    heap: list[tuple[float, int, int, TierEntry]] = field(default_factory=list)

    def oldest(self) -> TierEntry:
        while True:
            kept_until, _, _, entry = self.heap[0]
            if entry.is_listed and entry.retention.kept_until == kept_until:
                return entry
            heappop(self.heap)


class Tier:
    """The host-memory tier, where an entry's `data` is all there is. DiskTier extends it."""

    def __init__(
        self, capacity_bytes: int, page_bytes: int, accounts: Accounts, entry_bytes: int = 0
    ) -> None:
        """`entry_bytes` is what an entry takes beside its pages."""
        self.page_bytes = page_bytes
        self.by_tenant: dict[str, _TenantEntries] = {}
        self.terms: Mapping[str, TierTerms] = {}
        self.counted_pages: Counter[Count] = Counter()
        self._removal_subscribers: list[Callable[[TierEntry, RemovalCause], None]] = []
        self._hash_subscribers: list[Callable[[list[int], int], None]] = []
        self._capacity_bytes = capacity_bytes
        self._entry_bytes = entry_bytes
        self._used_bytes = 0
        self._accounts = accounts
        self._deadlines = Deadlines[TierEntry]()
        self._idle_seconds: dict[str, float | None] = defaultdict(lambda: None)
        self._order = count()

    def subscribe_to_removals(self, subscriber: Callable[[TierEntry, RemovalCause], None]) -> None:
        self._removal_subscribers.append(subscriber)

    def subscribe_to_hashes(self, subscriber: Callable[[list[int], int], None]) -> None:
        """It gets each entry's hashes: with 1 now or as the entry comes, and -1 as it goes."""
        self._hash_subscribers.append(subscriber)
        for entry in self.entries(None):
            subscriber(entry.hashes, 1)

    def find(self, tenant_id: str, digest: bytes) -> TierEntry | None:
        owned = self.by_tenant.get(tenant_id)
        return owned.by_digest.get(digest) if owned else None

    def pages_with_snapshots(self, tenant_id: str) -> Iterable[int]:
        """The page numbers at which the tenant has a snapshot, of any prefix."""
        owned = self.by_tenant.get(tenant_id)
        return owned.snapshots.keys() if owned else ()

    def entries(self, tenant_id: str | None, session_id: str = "") -> list[TierEntry]:
        """The entries of all tenants, of one, or of one of its sessions."""
        ids = list(self.by_tenant) if tenant_id is None else [tenant_id]
        found = (
            entry for each in ids for entry in self.by_tenant.get(each, _TenantEntries()).entries
        )
        return [entry for entry in found if session_id in ("", entry.retention.session_id)]

    def pages_of(self, tenant_id: str) -> int:
        return self.by_tenant[tenant_id].pages if tenant_id in self.by_tenant else 0

    def room_pages(self, tenant_id: str) -> int:
        """What a tenant could keep: all that the others leave, and at least its weighted share."""
        capacity_pages = self._capacity_bytes // self.page_bytes
        others = [each for each in self.by_tenant if each != tenant_id]
        weight = self._weight(tenant_id)
        share_pages = int(capacity_pages * weight / (weight + sum(map(self._weight, others))))
        pages = max(capacity_pages - sum(map(self.pages_of, others)), share_pages)
        terms = self.terms.get(tenant_id)
        if terms is None or terms.max_tokens is None:
            return pages
        return min(pages, terms.max_tokens // self._accounts.page_tokens)

    def put(self, entry: TierEntry, export: Callable[[], bool]) -> None:
        """Keep it, unless it would be the first to go.

        Only then is `export` called. It sets the entry's `data`, or returns false if it cannot.
        """
        self._list(entry)
        self._trim([entry.tenant_id], entry)
        if not entry.is_listed:
            return
        if export():
            self._keep(entry)
        else:
            self._unlist(entry)
            self.counted_pages["dropped"] += len(entry.digests)

    def renew(self, entry: TierEntry, retention: Retention) -> None:
        entry.retention = retention
        self._rank(entry)

    def remove(self, entries: Iterable[TierEntry], cause: RemovalCause) -> None:
        for entry in entries:
            if entry.is_listed:
                self._unlist(entry)
                self.counted_pages[cause] += len(entry.digests)
                for subscriber in self._removal_subscribers:
                    subscriber(entry, cause)
                self._discard(entry)

    def erase(self, tenant_id: str | None) -> None:
        """Purge one tenant's entries, or all."""
        self.remove(self.entries(tenant_id), "purged")

    def reader(self, entry: TierEntry) -> Callable[[HostPages], bool]:
        """For an entry without `data`: a function for any thread, which fills pages with its KV.

        That returns false if the entry is damaged.
        """
        raise ValueError("every entry of the host tier has its data")

    def configure(self, terms: Mapping[str, TierTerms], now: float) -> None:
        """Apply tenants' settings. Call it after any change to the pool's rules too."""
        self.terms = terms
        for tenant_id, owned in self.by_tenant.items():
            if self._idle_seconds[tenant_id] != self._max_idle_seconds(tenant_id):
                for entry in owned.entries:
                    self._set_deadline(entry)
        self.advance(now)
        self._trim(list(self.by_tenant))

    def advance(self, now: float) -> None:
        if self._deadlines.earliest <= now:
            self.remove(list(self._deadlines.due(now)), "expired")

    def report(self) -> TierReport:
        size = self._accounts.page_tokens
        return TierReport(
            capacity_bytes=self._capacity_bytes,
            used_bytes=self._used_bytes,
            cached_tokens=sum(owned.pages for owned in self.by_tenant.values()) * size,
            **{f"{name}_tokens": pages * size for name, pages in self.counted_pages.items()},
        )

    def _keep(self, entry: TierEntry) -> None:
        self.counted_pages["written"] += len(entry.digests)

    def _discard(self, entry: TierEntry) -> None:
        entry.data = None

    def _trim(self, tenant_ids: list[str], newcomer: TierEntry | None = None) -> None:
        def evict(entry: TierEntry) -> None:
            if entry is newcomer:
                self._unlist(entry)
            else:
                self.remove([entry], "evicted")

        for tenant_id in tenant_ids:
            terms = self.terms.get(tenant_id)
            if terms is not None and terms.max_tokens is not None:
                while self.pages_of(tenant_id) * self._accounts.page_tokens > terms.max_tokens:
                    evict(self.by_tenant[tenant_id].oldest())
        while self._used_bytes > self._capacity_bytes:
            evict(self.by_tenant[max(self.by_tenant, key=self._borrowed_pages_per_weight)].oldest())

    def _borrowed_pages_per_weight(self, tenant_id: str) -> float:
        """What a tenant has above its reserve, which is the same fraction as it is of the pool.

        The tenant with the most is above its weighted share of a full tier. Leases do not count
        here: they only decide which of that tenant's entries goes.
        """
        accounts = self._accounts
        floor_pages = self._capacity_bytes // self.page_bytes * accounts.floor_pages(tenant_id)
        borrowed_pages = self.pages_of(tenant_id) - floor_pages // accounts.capacity_pages
        return borrowed_pages / self._weight(tenant_id)

    def _weight(self, tenant_id: str) -> float:
        return self._accounts.rules.share_of(tenant_id).weight

    def _list(self, entry: TierEntry) -> None:
        owned = self.by_tenant.setdefault(entry.tenant_id, _TenantEntries())
        entry.is_listed = True
        for subscriber in self._hash_subscribers:
            subscriber(entry.hashes, 1)
        owned.entries[entry] = None
        owned.by_digest.update(dict.fromkeys(entry.digests, entry))
        owned.pages += len(entry.digests)
        if entry.begins_snapshot:
            owned.snapshots[entry.first_page] += 1
        self._used_bytes += self._bytes_of(entry)
        self._rank(entry)

    def _unlist(self, entry: TierEntry) -> None:
        owned = self.by_tenant[entry.tenant_id]
        entry.is_listed = False
        for subscriber in self._hash_subscribers:
            subscriber(entry.hashes, -1)
        del owned.entries[entry]
        for digest in entry.digests:
            if owned.by_digest.get(digest) is entry:
                del owned.by_digest[digest]
        owned.pages -= len(entry.digests)
        if entry.begins_snapshot:
            owned.snapshots[entry.first_page] -= 1
            if not owned.snapshots[entry.first_page]:
                del owned.snapshots[entry.first_page]
        self._used_bytes -= self._bytes_of(entry)
        self._deadlines.cancel(entry)
        if not owned.entries:
            del self.by_tenant[entry.tenant_id]
            self._idle_seconds.pop(entry.tenant_id, None)

    def _rank(self, entry: TierEntry) -> None:
        def rank_of(each: TierEntry) -> tuple[float, int, int, TierEntry]:
            return each.retention.kept_until, -each.first_page, next(self._order), each

        owned = self.by_tenant[entry.tenant_id]
        heappush(owned.heap, rank_of(entry))
        if len(owned.heap) > 2 * len(owned.entries) + 64:
            owned.heap = [rank_of(each) for each in owned.entries]
            heapify(owned.heap)
        self._set_deadline(entry)

    def _set_deadline(self, entry: TierEntry) -> None:
        """What only a session has used ends with its lease, and the rest after its idle time."""
        seconds = self._idle_seconds[entry.tenant_id] = self._max_idle_seconds(entry.tenant_id)
        if entry.retention.session_id:
            seconds = 0.0
        if seconds is None:
            self._deadlines.cancel(entry)
        else:
            self._deadlines.set(entry, entry.retention.kept_until + seconds)

    def _max_idle_seconds(self, tenant_id: str) -> float | None:
        return self._accounts.rules.share_of(tenant_id).max_idle_seconds

    def _bytes_of(self, entry: TierEntry) -> int:
        return len(entry.digests) * self.page_bytes + self._entry_bytes
