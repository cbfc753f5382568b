"""Copies pages of the pool into a tier, as they are evicted or ahead of that."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

from kvgrove.engine.tiers.budgets import BACKLOG_BYTES, entry_pages
from kvgrove.engine.tiers.disk import DiskTier
from kvgrove.engine.tiers.entries import (
    Retention,
    TierEntry,
    page_digests,
    published_digests,
    snapshot_digests,
)
from kvgrove.engine.tiers.fair_queue import FairQueue
from kvgrove.engine.tiers.storage import PageStorage
from kvgrove.engine.tiers.tier import Tier
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.node import OPERATOR, Namespace, Node, Snapshot, State, Worth
from kvgrove_radix.tree.tokens import Tokens, as_tokens

_WAITING_PATHS = 1024
_ENTRIES_A_STEP = 2


class _Run(NamedTuple):
    entry: TierEntry
    pages: list[int]


@dataclass(slots=True)
class _Path:
    """A prefix to persist. Its pages wait in the pool, so what is purged is never written."""

    namespace: Namespace
    tokens: Tokens
    done_pages: int = 0
    offered: set[bytes] = field(default_factory=set)  # the runs of snapshots, by first digest


class Saver:
    def __init__(
        self, cache: PrefixCache, storage: PageStorage, wall_offset_seconds: float
    ) -> None:
        self._cache = cache
        self._storage = storage
        self._wall_offset_seconds = wall_offset_seconds
        self._entry_pages = entry_pages(storage.page_bytes)
        # By page of the pool: its digest, and the hash that the tree had for it at the time.
        self._digests: dict[int, tuple[int, bytes]] = {}
        self.paths: dict[str, deque[_Path]] = {}  # that wait to be persisted, by tenant id
        self._path_count = 0
        self._fair_queue = FairQueue(cache.accounts)

    @property
    def now(self) -> float:
        return self._cache.pool.clock.seconds + self._wall_offset_seconds

    def evicted(self, tiers: list[Tier], leaf: Node, pages: int) -> None:
        """Save a leaf's last `pages` before they are freed, with the rest of their entry.

        A tier gets them if the one before it has refused any.
        """
        if leaf.namespace == OPERATOR or _is_optional(leaf):
            return
        first_page = sum(len(node.pages) for node in leaf.path()) - len(leaf.pages)
        start = len(leaf.pages) - pages
        start = max(start - (first_page + start) % self._entry_pages, 0)
        retention = self._retention(leaf, self._lease_end(leaf))
        for tier in tiers:
            runs = list(self._missing(tier, leaf, first_page, start, retention))
            are_kept = [self._put(tier, run) for run in runs]
            if all(are_kept):
                break

    def write_behind(self, disk: DiskTier, namespace: Namespace, tokens: Tokens) -> None:
        """Queue a path. If too many wait, the tenant with the most for its weight loses one."""
        self.paths.setdefault(namespace.tenant_id, deque()).append(_Path(namespace, tokens))
        self._path_count += 1
        if self._path_count > _WAITING_PATHS:
            share_of = self._cache.accounts.rules.share_of
            loser = max(self.paths, key=lambda each: len(self.paths[each]) / share_of(each).weight)
            dropped = self._remove_path(loser, -1)
            disk.counted_pages["dropped"] += len(dropped.tokens) // self._cache.page_tokens

    def work(self, disk: DiskTier) -> bool:
        """Export a little of what waits. Half of the writer's backlog is kept for evictions."""
        budget = _ENTRIES_A_STEP
        has_worked = False
        while budget and (
            ready := [each for each in self.paths if disk.may_queue(each, BACKLOG_BYTES // 2)]
        ):
            has_worked = True
            tenant_id = self._fair_queue.pick(ready)
            path = self.paths[tenant_id][0]
            runs = self._missing_on(disk, path) if disk.persists(tenant_id) else []
            for run in runs[:budget]:
                self._put(disk, run)
                self._fair_queue.charge(tenant_id, len(run.pages))
                path.done_pages = max(path.done_pages, run.entry.first_page + len(run.pages))
                path.offered.add(run.entry.digests[0])
            if len(runs) <= budget:
                self._remove_path(tenant_id, 0)
            budget -= min(len(runs), budget)
        return has_worked

    def _remove_path(self, tenant_id: str, index: int) -> _Path:
        paths = self.paths[tenant_id]
        path = paths[index]
        del paths[index]
        self._path_count -= 1
        if not paths:
            del self.paths[tenant_id]
        return path

    def _missing_on(self, tier: Tier, path: _Path) -> list[_Run]:
        """The runs that the tier lacks, from the start: whatever a crash leaves is of use."""
        tree, size = self._cache.tree, self._cache.page_tokens
        match = tree.match(path.namespace, path.tokens, len(path.tokens), tree.root, 0)
        stop_page = (match.end_tokens - match.node_tokens) // size + len(match.node.pages)
        snapshots = self._snapshots_on(path)
        lease_end = max(filter(None, map(self._lease_end, snapshots)), default=None)
        runs = [
            run
            for snapshot in snapshots
            for run in self._missing(
                tier, snapshot, snapshot.position // size, 0, self._retention(snapshot, lease_end)
            )
            if run.entry.digests[0] not in path.offered
        ]
        for node in match.node.path():
            if node.namespace != path.namespace or stop_page <= path.done_pages:
                break
            if (own_end := self._lease_end(node)) is not None:
                lease_end = max(lease_end or own_end, own_end)
            stop_page -= len(node.pages)
            start = max(path.done_pages - stop_page, 0)
            runs[:0] = self._missing(tier, node, stop_page, start, self._retention(node, lease_end))
        return runs

    def _snapshots_on(self, path: _Path) -> list[Snapshot]:
        """Those of its own namespace that are worth keeping, last first."""
        if not self._cache.pool.needs_snapshots:
            return []
        tree, tokens = self._cache.tree, path.tokens
        last = tree.last_snapshot((OPERATOR, path.namespace), tokens, len(tokens))
        if last is None or last.parent is None:
            return []
        edge = last.position - len(last.tokens)
        found = tree.snapshots_above(last.parent, edge, (path.namespace,), tokens, len(tokens))
        return [snapshot for snapshot in found if not _is_optional(snapshot)]

    def _missing(
        self, tier: Tier, node: Node, first_page: int, start: int, retention: Retention
    ) -> Iterator[_Run]:
        """The node's whole pages from `start` that the tier lacks, or would not keep as long.

        An entry that ends among them is renewed. One that goes on past them is not, or its other
        pages would outlast their session or their idle time.
        """
        tenant_id = node.namespace.tenant_id
        digests = self._digests_of(node, first_page, start)
        wanted: list[Retention | None] = []
        for digest in reversed(digests):
            if (entry := tier.find(tenant_id, digest)) is None:
                wanted.append(retention)
                continue
            joined = entry.retention.joined(retention)
            if joined != entry.retention and entry.digests[-1] == digest:
                tier.renew(entry, joined)
            wanted.append(None if joined == entry.retention else joined)
        wanted.reverse()

        def group_of(index: int) -> tuple[Retention | None, int]:
            return wanted[index - start], (first_page + index) // self._entry_pages

        for (each, _), group in groupby(range(start, start + len(digests)), group_of):
            if each is not None:
                indexes = list(group)
                low, high = indexes[0], indexes[-1] + 1
                own_digests, hashes = digests[low - start : high - start], node.hashes[low:high]
                entry = TierEntry(tenant_id, first_page + low, own_digests, each, hashes)
                entry.published = self._published_digest(node)
                yield _Run(entry, node.pages[low:high])

    def _put(self, tier: Tier, run: _Run) -> bool:
        tier.put(run.entry, partial(self._fill, run))
        return run.entry.is_listed

    def _fill(self, run: _Run) -> bool:
        run.entry.data = self._storage.export_pages(run.pages)
        return run.entry.data is not None

    def _digests_of(self, node: Node, first_page: int, start: int) -> list[bytes]:
        """Its pages' digests, memoised: a leaf is often trimmed a page at a time."""
        size = self._cache.page_tokens
        if isinstance(node, Snapshot):
            return snapshot_digests(
                node.namespace, self._digest_before(node), node.tokens, len(node.pages)
            )[start:]
        stop = len(node.tokens) // size
        known = [self._digests.get(page, (0, b"")) for page in node.pages[start:stop]]
        if [page_hash for page_hash, _ in known] == node.hashes[start:stop]:
            return [digest for _, digest in known]
        digests = page_digests(node.namespace, _tokens_through(node), size)[first_page:]
        self._digests.update(zip(node.pages, zip(node.hashes, digests, strict=False), strict=False))
        return digests[start:]

    def _digest_before(self, snapshot: Snapshot) -> bytes:
        """Of the last whole page before it. Empty if there is none."""
        parent, size = snapshot.parent, self._cache.page_tokens
        assert parent is not None
        if parent.pages and parent.namespace == snapshot.namespace:
            first_page = snapshot.position // size - len(parent.pages)
            return self._digests_of(parent, first_page, len(parent.pages) - 1)[0]
        return b"".join(page_digests(snapshot.namespace, _tokens_through(parent), size)[-1:])

    def _published_digest(self, node: Node) -> bytes:
        """Of the published prefix that the node continues. Empty if there is none."""
        tokens = as_tokens()
        for each in reversed(list(node.path())):
            if each.namespace == OPERATOR:
                tokens += each.tokens
        return published_digests(tokens, self._cache.page_tokens)[-1] if tokens else b""

    def _lease_end(self, node: Node) -> float | None:
        """The latest deadline of the leases that end at this node."""
        deadlines = self._cache.pool.lease_deadlines.by_item
        ends = (node.ends or {}).values()
        return max((deadlines[lease] for lease in ends if lease in deadlines), default=None)

    def _retention(self, node: Node, lease_end: float | None) -> Retention:
        session = node.session
        if lease_end is None and session is not None:
            lease_end = self._cache.leases.expires_at(session)
        is_in_use = node.state in (State.HELD, State.PINNED)
        used_at = self._cache.pool.clock.seconds if is_in_use else node.rested_at
        kept_until = max(used_at, lease_end or used_at) + self._wall_offset_seconds
        return Retention(kept_until, session.id if session else "")


def _is_optional(node: Node) -> bool:
    return isinstance(node, Snapshot) and node.worth is Worth.OPTIONAL and node.state is State.IDLE


def _tokens_through(node: Node) -> Tokens:
    tokens = as_tokens()
    for each in reversed(list(node.path())):
        tokens += each.tokens
    return tokens
