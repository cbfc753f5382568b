"""The usage journal: a local file that keeps records until the database has them.

The file is filled with zeros when it is made, so a full disk does not stop it. It is a run of
segments, and records are only ever appended to a segment. A record is one line:

    CRC-32 of the rest, sequence number, key, payload

A later record replaces an earlier one with the same key. `maintain` copies the records that still
count out of the segments that hold outdated ones, and zeroes those segments for reuse.

The process that writes a journal holds a lock on it. The kernel drops that lock however the
process ends, so a journal that can be locked has no writer.
"""

import asyncio
import errno
import fcntl
import heapq
import logging
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kvgrove_tenants.db.files import sync

logger = logging.getLogger(__name__)

SEGMENT_BYTES = 64 * 1024
INITIAL_SEGMENTS = 128
_ZEROS = bytes(SEGMENT_BYTES)


@dataclass(eq=False)
class _Segment:
    index: int
    used_bytes: int = 0
    records: dict[str, bytes] = field(default_factory=dict)  # the payloads that still count
    has_outdated: bool = False


class Journal:
    """A journal that this process writes. Except for `create`, use it on the event loop."""

    def __init__(self, path: Path, descriptor: int, segments: int) -> None:
        self.path = path
        self.error: OSError | None = None  # why the last write failed, until one succeeds again
        self._descriptor = descriptor
        self._total_segments = segments
        self._growth_segments = segments
        # The last quarter of the first room is for requests that have been admitted already.
        self._reserved_segments = segments // 4
        self._free = list(range(segments))  # a heap of indexes
        self._used: list[_Segment] = []
        self._tail: _Segment | None = None
        self._segment_of: dict[str, _Segment] = {}
        self._failed: dict[str, bytes] = {}  # the records to try again
        self._sequence = 0
        self._synced_sequence = 0

    @classmethod
    def create(cls, path: Path, segments: int = INITIAL_SEGMENTS) -> Self:
        """Make, lock and fill a new file. It blocks, and raises `OSError`."""
        descriptor = _create_locked(path)
        try:
            _write_zeros(descriptor, range(segments))
            os.fsync(descriptor)
            sync(path.parent)
        except OSError:
            path.unlink(missing_ok=True)
            os.close(descriptor)
            raise
        return cls(path, descriptor, segments)

    @property
    def has_room(self) -> bool:
        """Whether there is room for new requests, beside the room that open ones will need."""
        return len(self._free) > self._reserved_segments

    def holds(self, key: str) -> bool:
        """Whether the last `put` of this key reached the file."""
        return key in self._segment_of and key not in self._failed

    def put(self, key: str, payload: bytes) -> None:
        """Append a record. Once this returns, it survives the process, unless `error` is set.

        It is one write to the page cache. `key` has no white space, and `payload` no line break.
        """
        self._sequence += 1
        body = b"%d %s %s" % (self._sequence, key.encode(), payload)
        try:
            segment = self._append(b"\n%08x %s\n" % (zlib.crc32(body), body))
        except OSError as error:
            self._fail(error)
            self._failed[key] = payload
            return
        self.remove(key)
        segment.records[key] = payload
        self._segment_of[key] = segment

    def remove(self, key: str) -> None:
        """Let the next `maintain` erase a record."""
        self._failed.pop(key, None)
        if (segment := self._segment_of.pop(key, None)) is not None:
            del segment.records[key]
            segment.has_outdated = True

    async def maintain(self) -> None:
        """Flush to the disk, erase outdated records, grow if need be, and retry failed writes.

        Run one at a time, and do not cancel it.
        """
        emptied = self._empty_outdated_segments()
        try:
            if emptied or self._sequence != self._synced_sequence:
                sequence = self._sequence
                indexes = [segment.index for segment in emptied]
                await asyncio.to_thread(_sync_and_zero, self._descriptor, indexes)
                self._synced_sequence = sequence
        except OSError as error:
            self._fail(error)
            return
        self._used = [segment for segment in self._used if segment not in emptied]
        for segment in emptied:
            heapq.heappush(self._free, segment.index)
        if len(self._free) < self._growth_segments // 2:
            await self._grow()
        if self.error is not None:
            self._retry()

    def close(self, *, delete: bool) -> None:
        """Close the file. Unless it is deleted, the next gateway that finds it recovers it."""
        if delete:
            self.path.unlink(missing_ok=True)
        os.close(self._descriptor)

    def _append(self, line: bytes) -> _Segment:
        segment = self._tail
        if segment is None or segment.used_bytes + len(line) > SEGMENT_BYTES:
            if not self._free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            segment = self._tail = _Segment(heapq.heappop(self._free))
            self._used.append(segment)
        _write(self._descriptor, line, segment.index * SEGMENT_BYTES + segment.used_bytes)
        segment.used_bytes += len(line)
        return segment

    def _empty_outdated_segments(self) -> set[_Segment]:
        outdated = [each for each in self._used if each.has_outdated or not each.records]
        if self._tail in outdated:
            self._tail = None
        for segment in outdated:
            for key, payload in list(segment.records.items()):
                self.put(key, self._failed.get(key, payload))
        return {segment for segment in outdated if not segment.records}

    async def _grow(self) -> None:
        added = range(self._total_segments, self._total_segments + self._growth_segments)
        try:
            await asyncio.to_thread(_extend, self._descriptor, added)
        except OSError:
            return  # the room that it has still serves
        self._total_segments = added.stop
        for index in added:
            heapq.heappush(self._free, index)

    def _retry(self) -> None:
        try:
            self._append(b"\n")
        except OSError:
            return
        for key, payload in list(self._failed.items()):
            self.put(key, payload)
        if not self._failed:
            self.error = None
            logger.warning("The usage journal %s can be written again.", self.path)

    def _fail(self, error: OSError) -> None:
        if self.error is None:
            logger.error("Cannot write the usage journal %s: %s.", self.path, error.strerror)
        self.error = error


class AbandonedJournal:
    """A journal whose writer has ended, locked so that no other gateway recovers it meanwhile."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor

    @classmethod
    def claim(cls, path: Path) -> Self | None:
        """Lock an abandoned journal. None if it is in use or gone. Raises `OSError`."""
        try:
            descriptor = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:
                return cls(path, descriptor)
        except BlockingIOError:
            pass
        except OSError:
            os.close(descriptor)
            raise
        os.close(descriptor)
        return None

    def read(self) -> list[bytes]:
        """The latest whole payload of each key. A torn record hides no other."""
        with open(self._descriptor, "rb", closefd=False) as file:
            lines = file.read().split(b"\n")
        records = []
        for line in lines:
            checksum, _, body = line.partition(b" ")
            if body and checksum == b"%08x" % zlib.crc32(body):
                sequence, key, payload = body.split(b" ", 2)
                records.append((int(sequence), key, payload))
        return list({key: payload for _, key, payload in sorted(records)}.values())

    def close(self) -> None:
        os.close(self._descriptor)


def _create_locked(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_nlink:
            return descriptor
        # Another gateway found the file before it was locked, and removed it as abandoned.
        os.close(descriptor)


def _write(descriptor: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data = data[written:]
        offset += written


def _write_zeros(descriptor: int, indexes: Iterable[int]) -> None:
    for index in indexes:
        _write(descriptor, _ZEROS, index * SEGMENT_BYTES)


def _sync_and_zero(descriptor: int, indexes: Iterable[int]) -> None:
    """Erase outdated records, once their new copies are on the disk."""
    os.fsync(descriptor)
    _write_zeros(descriptor, indexes)


def _extend(descriptor: int, indexes: range) -> None:
    try:
        _write_zeros(descriptor, indexes)
    except OSError:
        os.ftruncate(descriptor, indexes.start * SEGMENT_BYTES)
        raise
