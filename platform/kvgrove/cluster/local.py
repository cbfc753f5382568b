"""Workers as child processes of the gateway, each at the other end of a socket pair."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Self

import psutil
from msgspec.structs import replace

from kvgrove.cluster.link import Link
from kvgrove.errors import StartError
from kvgrove.protocol import EngineSettings, MemoryFile, ModelInfo
from kvgrove.system.framing import FrameSplitter, framed
from kvgrove.system.machine import available_bytes
from kvgrove.worker.process import WorkerProcess

_READ_BYTES = 1 << 20
_GIB = 2**30


class LocalLink:
    def __init__(
        self, process: WorkerProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._splitter = FrameSplitter()

    @classmethod
    async def to(cls, process: WorkerProcess) -> Self:
        return cls(process, *await asyncio.open_connection(sock=process.socket))

    def send(self, body: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(framed(body))

    async def receive(self) -> Sequence[bytearray]:
        with suppress(ConnectionError):
            while data := await self._reader.read(_READ_BYTES):
                if bodies := self._splitter.feed(data):
                    return bodies
        self._writer.transport.abort()
        return ()

    def reaching(
        self, source: Link, files: Sequence[MemoryFile]
    ) -> AbstractAsyncContextManager[Sequence[MemoryFile]]:
        return nullcontext(files)

    def close(self) -> None:
        self.kill()

    def kill(self) -> None:
        self._process.kill(wait=False)
        self._writer.transport.abort()

    async def cause_of_death(self) -> str:
        return await asyncio.to_thread(self._process.cause_of_death)


class LocalLauncher:
    def __init__(
        self, early: Iterable[WorkerProcess] = (), dedicated_gpus: Sequence[int] = ()
    ) -> None:
        """`early` have been started ahead. `dedicated_gpus` has the first GPU of each place."""
        self._early = list(early)
        self._dedicated_gpus = dedicated_gpus
        self._shared = 0
        self._gpus: dict[str, int] = {}  # by replica
        self._processes: dict[str, WorkerProcess] = {}

    async def open(self, settings: EngineSettings, dedicated: bool) -> tuple[Link, EngineSettings]:
        if not dedicated:
            self._shared = settings.replicas
        elif self._dedicated_gpus:
            settings = replace(settings, device=f"cuda:{self._gpu_of(settings.replica)}")
        try:
            process = self._early.pop(0) if self._early else WorkerProcess()
        except OSError as error:
            raise StartError(f"Cannot start a worker process: {error.strerror}.") from None
        self._processes[settings.replica] = process
        return await LocalLink.to(process), settings

    def release(self, name: str) -> None:
        self._gpus.pop(name, None)
        self._processes.pop(name, None)

    async def unused(self, known: Collection[str]) -> list[str]:
        return []  # a worker ends with its gateway

    def obstacle(self, info: ModelInfo, dedicated: int, added: int) -> str:
        if self._dedicated_gpus:
            if dedicated + added > (places := len(self._dedicated_gpus)):
                return f"--dedicated-gpus has GPUs for {places}"
        elif info.device != "cpu" and dedicated + added > info.spare_gpu_workers:
            return (
                f"the GPU's free memory holds {info.spare_gpu_workers}. Set --dedicated-gpus, or "
                "lower --kv-cache-tokens"
            )
        # A pool takes its memory as it fills, so what the others are yet to take is not free.
        workers = max(len(self._processes), self._shared + dedicated)
        taken_bytes = sum(map(_private_bytes, self._processes.values()))
        free_bytes = available_bytes() - max(workers * info.host_bytes - taken_bytes, 0)
        if added * info.host_bytes > free_bytes:
            return (
                f"each needs {info.host_bytes / _GIB:.2f} GiB of memory, and "
                f"{max(free_bytes, 0) / _GIB:.2f} GiB are left beside the other workers. Lower "
                "--kv-cache-tokens, or add memory"
            )
        return ""

    def _gpu_of(self, name: str) -> int:
        if name not in self._gpus:
            free = [gpu for gpu in self._dedicated_gpus if gpu not in self._gpus.values()]
            if not free:
                raise StartError("Other dedicated workers have all of --dedicated-gpus.")
            self._gpus[name] = free[0]
        return self._gpus[name]


def _private_bytes(process: WorkerProcess) -> int:
    """With its ranks."""
    try:
        leader = psutil.Process(process.pid)
        sizes = [each.memory_info() for each in (leader, *leader.children())]
    except psutil.Error:
        return 0
    return sum(size.rss - getattr(size, "shared", 0) for size in sizes)
