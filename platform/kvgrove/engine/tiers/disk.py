"""The tier on disk. One thread does all the writing, in order, and no step waits for it."""

import logging
import os
import shutil
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from kvgrove.engine.tiers import files
from kvgrove.engine.tiers.budgets import BACKLOG_BYTES
from kvgrove.engine.tiers.entries import Retention, TierEntry
from kvgrove.engine.tiers.files import TenantFolder
from kvgrove.engine.tiers.storage import HostPages
from kvgrove.engine.tiers.tier import Tier
from kvgrove.protocol import NEVER_PURGED, PurgeGeneration, TierTerms
from kvgrove.system.cache_folders import NAME_PATTERN, erase_all_but
from kvgrove_radix.accounting.accounts import Accounts

_NO_TERMS = TierTerms()


class DiskTier(Tier):
    def __init__(
        self, path: Path, origin: str, capacity_bytes: int, page_bytes: int, accounts: Accounts
    ) -> None:
        """Lock the folder first. What is in the folder is unknown until the first `configure`."""
        stored_bytes = page_bytes + files.PAGE_HEADER_BYTES
        super().__init__(capacity_bytes, stored_bytes, accounts, files.FRAME_BYTES)
        self._path, self._origin, self._kv_bytes = path, origin, page_bytes
        self.generations: Mapping[str, PurgeGeneration] = {}  # by tenant id
        self._folders: dict[str, TenantFolder] = {}
        self._is_open = False
        self._writer = ThreadPoolExecutor(1, "disk-writer")
        self._writes: deque[tuple[TierEntry, Future[str]]] = deque()
        self._stale: set[TierEntry] = set()  # their retention waits to be written
        self._is_failing = False
        self.backlog_bytes = 0
        self._backlog_by_tenant: Counter[str] = Counter()

    def persists(self, tenant_id: str) -> bool:
        return bool(self._terms_of(tenant_id).key)

    def may_queue(self, tenant_id: str, limit_bytes: int) -> bool:
        """Whether a tenant may add to the writer's backlog.

        Up to the limit any may. Up to twice that, those under their weighted share of it may.
        """
        if self.backlog_bytes < limit_bytes:
            return True
        if self.backlog_bytes >= 2 * limit_bytes:
            return False
        total_weight = sum(map(self._weight, {*self._backlog_by_tenant, tenant_id}))
        share_bytes = limit_bytes * self._weight(tenant_id) / total_weight
        return self._backlog_by_tenant[tenant_id] < share_bytes

    def put(self, entry: TierEntry, export: Callable[[], bool]) -> None:
        if self.may_queue(entry.tenant_id, BACKLOG_BYTES):
            super().put(entry, export)
        else:
            self.counted_pages["dropped"] += len(entry.digests)

    def renew(self, entry: TierEntry, retention: Retention) -> None:
        super().renew(entry, retention)
        entry.closes = self._generation_of(entry.tenant_id).closes
        if self.persists(entry.tenant_id) and entry not in self._stale:
            self._stale.add(entry)
            self._writer.submit(self._write_retention, self._folders[entry.tenant_id], entry)

    def reader(self, entry: TierEntry) -> Callable[[HostPages], bool]:
        folder = self._folders[entry.tenant_id]
        return lambda target: folder.read_data(entry, target.buffers())

    def configure(self, terms: Mapping[str, TierTerms], now: float) -> None:
        before, self.terms = self.terms, terms
        for tenant_id in list(self._folders):
            if before.get(tenant_id, _NO_TERMS).key != self._terms_of(tenant_id).key:
                self.erase(tenant_id)
        if not self._is_open:
            self._is_open = True
            self._open()
        super().configure(terms, now)

    def erase(self, tenant_id: str | None) -> None:
        """Remove a tenant's folder, or all. A key that was made up here is gone at once."""
        super().erase(tenant_id)
        for each in list(self._folders) if tenant_id is None else [tenant_id]:
            if folder := self._folders.pop(each, None):
                self._writer.submit(shutil.rmtree, folder.path, ignore_errors=True)

    def erase_other_replicas(self, names: Collection[str]) -> None:
        """Remove the folders beside this one of the replicas that are no longer among `names`."""
        self._writer.submit(erase_all_but, self._path.parent, {*names, self._path.name})

    def advance(self, now: float) -> None:
        super().advance(now)
        while self._writes and self._writes[0][1].done():
            entry, write = self._writes.popleft()
            self._add_to_backlog(entry.tenant_id, -self._bytes_of(entry))
            entry.data = None
            if error := write.result():
                self.remove([entry], "dropped")
                if not self._is_failing:
                    problem = "Cannot write to the disk cache in %s: %s. Entries are dropped."
                    logging.getLogger(__name__).warning(problem, self._path, error)
                self._is_failing = True
            else:
                self._is_failing = False
                self.counted_pages["written"] += len(entry.digests)

    def wait(self, seconds: float) -> None:
        """Until all that has been asked of the writer is done, or for this long."""
        wait([self._writer.submit(lambda: None)], seconds)

    def _keep(self, entry: TierEntry) -> None:
        folder, data = self._folder_of(entry.tenant_id), entry.data
        assert data is not None
        entry.name, entry.closes = files.new_name(), self._generation_of(entry.tenant_id).closes
        self._add_to_backlog(entry.tenant_id, self._bytes_of(entry))
        self._writes.append((entry, self._writer.submit(_write, folder, entry, data)))

    def _add_to_backlog(self, tenant_id: str, size_bytes: int) -> None:
        self.backlog_bytes += size_bytes
        self._backlog_by_tenant[tenant_id] += size_bytes
        if not self._backlog_by_tenant[tenant_id]:
            del self._backlog_by_tenant[tenant_id]

    def _discard(self, entry: TierEntry) -> None:
        super()._discard(entry)
        self._writer.submit(os.unlink, self._folders[entry.tenant_id].path / entry.name)

    def _write_retention(self, folder: TenantFolder, entry: TierEntry) -> None:
        self._stale.discard(entry)
        with suppress(OSError):  # it then keeps its older retention, or is found missing later
            folder.write_retention(entry)

    def _terms_of(self, tenant_id: str) -> TierTerms:
        return self.terms.get(tenant_id, _NO_TERMS)

    def _generation_of(self, tenant_id: str) -> PurgeGeneration:
        return self.generations.get(tenant_id, NEVER_PURGED)

    def _folder_of(self, tenant_id: str) -> TenantFolder:
        if tenant_id not in self._folders:
            key = self._terms_of(tenant_id).key or os.urandom(32)
            origin = f"{self._generation_of(tenant_id).id} {self._origin}"
            self._folders[tenant_id] = TenantFolder(self._path, tenant_id, key, origin)
        return self._folders[tenant_id]

    def _open(self) -> None:
        """List what the keys open, and erase all else."""
        unknown = set(self._path.glob(NAME_PATTERN))
        for tenant_id in filter(self.persists, self.terms):
            if (folder := self._folder_of(tenant_id)).path in unknown:
                unknown.remove(folder.path)
                self._open_folder(folder, self._generation_of(tenant_id))
        for path in unknown:
            self._writer.submit(shutil.rmtree, path, ignore_errors=True)

    def _open_folder(self, folder: TenantFolder, generation: PurgeGeneration) -> None:
        entries = []
        for path in folder.path.glob(NAME_PATTERN):
            if entry := folder.read_entry(path.name, self._kv_bytes):
                entries.append(entry)
                continue
            with suppress(OSError):
                self.counted_pages["damaged"] += max(path.stat().st_size // self.page_bytes, 1)
            self._writer.submit(os.unlink, path)
        # Of two that hold a page, the shorter was written for the prefix that others share.
        for entry in sorted(entries, key=lambda each: -len(each.digests)):
            self._list(entry)
        closed = [e for e in entries if generation.closed_since(e.closes, e.retention.session_id)]
        self.remove(closed, "purged")


def _write(folder: TenantFolder, entry: TierEntry, data: Future[HostPages]) -> str:
    """Returns the error, if any. An exception would hold the slots through its traceback."""
    try:
        if entry.is_listed:
            folder.write(entry, data.result().buffers())
    except OSError as error:
        return error.strerror or repr(error)
    return ""
