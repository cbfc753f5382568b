"""Keeps this gateway's usage in its journal: ended requests at once, and open ones as they go."""

import asyncio
import errno
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from kvgrove_tenants.db.background import until_set
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.quotas.lease import QuotaLease
from kvgrove_tenants.usage.entry import UsageEntry
from kvgrove_tenants.usage.journal import Journal

logger = logging.getLogger(__name__)

JOURNAL_PREFIX = "usage-"
JOURNAL_SUFFIX = ".journal"
CHECKPOINT_SECONDS = 0.2
_MAINTAIN_SECONDS = 0.5
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JournalRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a request is billed if the gateway ends now. It is stored, so it only gains fields."""

    entry: UsageEntry
    levels: dict[str, QuotaLease] = {}  # by scope, so that a crash refills no per-minute limit


class Recorder:
    """The writer of this gateway's usage journal. Without a folder it keeps nothing."""

    def __init__(self, folder: Path | None, gateway_id: str) -> None:
        name = f"{JOURNAL_PREFIX}{gateway_id}{JOURNAL_SUFFIX}"
        self.path = None if folder is None else folder / name
        self._journal: Journal | None = None
        self._create_error: OSError | None = None
        self._progressed: dict[str, Callable[[], JournalRecord]] = {}  # by request id
        self._closing = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def problem(self) -> str | None:
        """Why the usage of a new request could not be kept, if it could not."""
        journal = self._journal
        if error := self._create_error if journal is None else journal.error:
            return f"its journal cannot be written ({error.strerror})"
        if journal is not None and not journal.has_room:
            return "its journal is full, and the disk has no room for more"
        return None

    async def start(self) -> None:
        """Open the journal.

        A folder that cannot be written raises `StoreError`, and a full one is a `problem`.
        """
        if self.path is None:
            return
        await self._create(self.path)
        if (error := self._create_error) is not None:
            if error.errno not in _OUT_OF_ROOM:
                raise StoreError(
                    f"Cannot write the usage journal in {self.path.parent}: {error.strerror}. "
                    "Choose another --data-dir."
                )
            logger.error("Requests are refused until %s fits: %s.", self.path, error.strerror)
        loops = (self._keep_checkpointing(), self._keep_maintaining(self.path))
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def close(self, *, delete: bool) -> None:
        self._closing.set()
        await asyncio.gather(*self._tasks)
        if self._journal is not None:
            if not delete:
                await self._journal.maintain()
            self._journal.close(delete=delete)
            self._journal = None

    def note_progress(self, request_id: str, snapshot: Callable[[], JournalRecord]) -> None:
        """Have an open request's `snapshot` written at the next checkpoint."""
        self._progressed[request_id] = snapshot

    def write(self, record: JournalRecord) -> None:
        request_id = record.entry.request_id
        self._progressed.pop(request_id, None)
        if self._journal is not None:
            self._journal.put(request_id, msgspec.json.encode(record))

    def forget(self, request_id: str) -> None:
        """Drop a record that the database has stored."""
        if self._journal is not None:
            self._journal.remove(request_id)

    def holds(self, request_id: str) -> bool:
        return self._journal is not None and self._journal.holds(request_id)

    def checkpoint(self) -> None:
        while self._progressed:
            _, snapshot = self._progressed.popitem()
            self.write(snapshot())

    async def _create(self, path: Path) -> None:
        try:
            await asyncio.to_thread(path.parent.mkdir, mode=0o700, parents=True, exist_ok=True)
            self._journal = await asyncio.to_thread(Journal.create, path)
            self._create_error = None
        except OSError as error:
            self._create_error = error

    async def _keep_checkpointing(self) -> None:
        """Write checkpoints, apart from `_keep_maintaining` so that a slow disk delays none."""
        while not self._closing.is_set():
            await until_set(self._closing, CHECKPOINT_SECONDS)
            try:
                self.checkpoint()
            except Exception:
                logger.exception("Could not record the usage of an open request.")

    async def _keep_maintaining(self, path: Path) -> None:
        while not self._closing.is_set():
            if self._journal is None:
                await self._create(path)
            else:
                await self._journal.maintain()
            await until_set(self._closing, _MAINTAIN_SECONDS)
