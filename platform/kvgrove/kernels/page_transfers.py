"""Copies of whole pages between the pool and slots in host memory."""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.kernels.page_memory import PageMemory
from kvgrove.system.machine import available_bytes

# Beside a GPU's pool, this fraction of its size may hold pages on their way to the host.
STAGING_SHARE = 1 / 64
# A smaller page crosses the bus in less time than its launch takes, so such pages go together.
LEAST_DIRECT_BYTES = 2**20


class PageTransfers:
    """For a pool in host memory, where a copy is done when its call returns.

    A copy sees all work that was launched before it, and none that is launched later. Its future
    gives the seconds that it took. Until then, nothing else may use its slots.
    """

    def __init__(self, memory: PageMemory, host: Tensor) -> None:
        """`host` is uint8 [slots, page_bytes]."""
        self._memory = memory
        self._host = host

    @property
    def is_busy(self) -> bool:
        """Whether any copy is in flight."""
        return False

    def download(self, pages: Sequence[int], slots: Sequence[int]) -> Future[float]:
        return _copy_rows(self._host, slots, self._memory.pages, pages)

    def upload(self, pages: Sequence[int], slots: Sequence[int]) -> Future[float]:
        """No step may read the pages before the future is done."""
        return _copy_rows(self._memory.pages, pages, self._host, slots)

    def before_writing(self, pages: Sequence[int]) -> None:
        """Call it before launching any other work that writes to these pages."""


@dataclass(slots=True, eq=False)
class _Copy:
    slots: dict[int, int]  # by page. A page leaves once it is safe to write to
    began: torch.cuda.Event
    left_pool: torch.cuda.Event  # from then on it neither reads nor writes the pool
    ended: torch.cuda.Event
    staged: list[Tensor] = field(default_factory=list)  # what it has yet to send


class _Lane:
    """One direction of the bus: its stream, and a thread that waits for its copies in order."""

    def __init__(self, device: torch.device, name: str) -> None:
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.copies: dict[_Copy, None] = {}  # in flight, oldest first
        self.waiter = ThreadPoolExecutor(1, name, torch.cuda.set_device, (self.stream.device,))

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        event.record(self.stream)
        return event

    def touching(self, pages: set[int]) -> list[_Copy]:
        return [copy for copy in self.copies if not pages.isdisjoint(copy.slots)]


class StreamedTransfers(PageTransfers):
    """For a pool on a GPU: DMA to and from pinned memory, on a side stream for each direction.

    Pages are evicted because a step is about to write to them, and that step does not wait for
    their download. It first copies them aside on the device. The download may then read torn pages,
    but it is followed by one of the copies into the same slots.

    A step waits only if there is no room for those copies, or for the upload into a page whose
    sequence has been cancelled.
    """

    def __init__(self, memory: PageMemory, host: Tensor) -> None:
        """Pins `host`. Raises StartError."""
        super().__init__(memory, host)
        self._device = memory.pages.device
        _pin(host, self._device)
        weakref.finalize(self, _unpin, host).atexit = False
        self._is_direct = host.shape[1] >= LEAST_DIRECT_BYTES
        self._staging_pages = int(len(memory.pages) * STAGING_SHARE)
        self._down = _Lane(self._device, "page-downloads")
        self._up = _Lane(self._device, "page-uploads")
        self._lock = threading.Lock()  # for the lanes' copies

    @property
    def is_busy(self) -> bool:
        return bool(self._down.copies or self._up.copies)

    @torch.inference_mode()
    def download(self, pages: Sequence[int], slots: Sequence[int]) -> Future[float]:
        lane = self._down
        lane.stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._lock:
            for copy in self._up.touching(set(pages)):
                lane.stream.wait_event(copy.left_pool)
        began = lane.mark()
        with torch.cuda.stream(lane.stream):
            if self._is_direct:
                _launch_rows(self._host, slots, self._memory.pages, pages)
            else:
                _launch_rows(self._host, slots, self._memory.gather(pages), range(len(pages)))
        return self._follow(lane, pages, slots, began)

    @torch.inference_mode()
    def upload(self, pages: Sequence[int], slots: Sequence[int]) -> Future[float]:
        lane = self._up
        lane.stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._lock:
            for copy in self._down.touching(set(pages)):
                lane.stream.wait_event(copy.left_pool)
                for page in pages:
                    copy.slots.pop(page, None)
        began = lane.mark()
        with torch.cuda.stream(lane.stream):
            if self._is_direct:
                _launch_rows(self._memory.pages, pages, self._host, slots)
            else:
                staged = self._memory.pages.new_empty(len(pages), self._host.shape[1])
                _launch_rows(staged, range(len(pages)), self._host, slots)
                self._memory.scatter(pages, staged)
        return self._follow(lane, pages, slots, began)

    @torch.inference_mode()
    def before_writing(self, pages: Sequence[int]) -> None:
        if not self.is_busy:
            return
        written, compute = set(pages), torch.cuda.current_stream(self._device)
        with self._lock:
            waited_for = self._up.touching(written)
            room_pages = self._staging_pages - self._staged_pages()
            overtaken: dict[_Copy, set[int]] = {}
            for copy in reversed(self._down.touching(written)):  # the longest waits first
                shared = written.intersection(copy.slots)
                has_left = copy.left_pool.query()  # type: ignore[no-untyped-call]
                if has_left or len(shared) > room_pages:
                    waited_for.append(copy)
                else:
                    overtaken[copy] = shared
                    room_pages -= len(shared)
            for copy in waited_for:
                compute.wait_event(copy.left_pool)
                copy.slots.clear()
            if overtaken:
                self._download_again(overtaken)

    def _staged_pages(self) -> int:
        return sum(map(len, {staged for copy in self._down.copies for staged in copy.staged}))

    def _download_again(self, overtaken: dict[_Copy, set[int]]) -> None:
        """Copy these pages aside, and extend their downloads by one from there."""
        pairs = [(copy.slots.pop(page), page) for copy, own in overtaken.items() for page in own]
        slots, pages = zip(*sorted(pairs), strict=True)
        staged = self._memory.gather(pages)
        lane = self._down
        lane.stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(lane.stream):
            _launch_rows(self._host, slots, staged, range(len(pages)))
        ended = lane.mark()
        for copy in overtaken:
            copy.ended = ended
            copy.staged.append(staged)

    def _follow(
        self, lane: _Lane, pages: Sequence[int], slots: Sequence[int], began: torch.cuda.Event
    ) -> Future[float]:
        ended = lane.mark()
        copy = _Copy(dict(zip(pages, slots, strict=True)), began, ended, ended)
        with self._lock:
            lane.copies[copy] = None
        return lane.waiter.submit(self._wait, lane, copy)

    def _wait(self, lane: _Lane, copy: _Copy) -> float:
        while True:
            ended = copy.ended
            ended.synchronize()
            with self._lock:
                if copy.ended is ended:
                    del lane.copies[copy]
                    break
        seconds: float = copy.began.elapsed_time(copy.left_pool) / 1000
        return seconds


def _copy_rows(
    target: Tensor, target_rows: Sequence[int], source: Tensor, source_rows: Sequence[int]
) -> Future[float]:
    started_at = time.perf_counter()
    targets, sources = target.numpy(), source.numpy()  # numpy copies on one thread
    for to, start, rows in _runs(target_rows, source_rows):
        targets[to : to + rows] = sources[start : start + rows]
    done: Future[float] = Future()
    done.set_result(time.perf_counter() - started_at)
    return done


def _launch_rows(
    target: Tensor, target_rows: Sequence[int], source: Tensor, source_rows: Sequence[int]
) -> None:
    for to, start, rows in _runs(target_rows, source_rows):
        target[to : to + rows].copy_(source[start : start + rows], non_blocking=True)


def _runs(targets: Sequence[int], sources: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The first target, the first source and the length of each run that is consecutive in both."""
    pairs = sorted(zip(targets, sources, strict=True))
    first = 0
    for stop, (target, source) in enumerate(pairs, 1):
        if stop == len(pairs) or pairs[stop] != (target + 1, source + 1):
            yield *pairs[first], stop - first
            first = stop


def _pin(host: Tensor, device: torch.device) -> None:
    """In place: torch's own pinned memory comes in powers of two, and ranks cannot share it."""
    need = f"The tiers need {host.nbytes / 2**30:.2f} GiB of pinned host memory for {device}"
    if host.nbytes > (free_bytes := available_bytes()):
        raise StartError(f"{need}, but {free_bytes / 2**30:.2f} are free. Lower --host-cache-gb.")
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    try:
        with torch.cuda.device(device):
            status = runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)
        torch.cuda.check_error(status)
    except torch.cuda.CudaError as error:
        raise StartError(f"{need}, but CUDA says: {error}. Lower --host-cache-gb.") from None


def _unpin(host: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())  # type: ignore[no-untyped-call]
