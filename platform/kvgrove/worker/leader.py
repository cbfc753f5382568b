"""Under tensor parallelism the worker is rank 0. It starts, feeds and watches the other ranks."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import NoReturn

import msgspec
from msgspec import Struct

from kvgrove.engine.plan import Plan
from kvgrove.protocol import EngineSettings, Failed
from kvgrove.system.framing import FrameSplitter, frame
from kvgrove.worker.child import crash
from kvgrove.worker.process import WorkerProcess

_READ_BYTES = 1 << 16


class Assignment(Struct, frozen=True):
    """A follower's first frame. It answers with Loaded or Failed, and all others are plans."""

    settings: EngineSettings
    rank: int
    meeting_file: str


class Loaded(Struct, frozen=True, tag=True):
    pass


class Followers:
    """Make it on the main thread: the followers end with the thread that started them."""

    def __init__(self, settings: EngineSettings, fail: Callable[[str], NoReturn]) -> None:
        """Another thread calls `fail` when a follower ends: this one may hang in a collective."""
        self._fail = fail
        self._loaded = threading.Semaphore(0)
        self._processes: list[WorkerProcess] = []
        # The file is in no folder, so no other user can open it and no crash leaves it behind.
        descriptor = os.memfd_create("kvgrove-ranks")
        self.meeting_file = f"/proc/self/fd/{descriptor}"
        for rank in range(1, settings.tensor_parallel_size):
            process = WorkerProcess("kvgrove.worker.follower", [descriptor])
            self._processes.append(process)
            _send(process, frame(Assignment(settings, rank, self.meeting_file)))
            threading.Thread(
                target=self._watch, args=(rank, process), name=f"rank-{rank}", daemon=True
            ).start()

    def wait_until_loaded(self) -> None:
        for _ in self._processes:
            self._loaded.acquire()

    def announce(self, plan: Plan) -> None:
        """Waits for no step and no device: each follower has a thread that only reads."""
        data = frame(plan)
        for process in self._processes:
            _send(process, data)

    def _watch(self, rank: int, process: WorkerProcess) -> NoReturn:
        try:
            self._fail(f"Tensor-parallel rank {rank} {self._wait_for_end(process)}")
        except BaseException:
            crash()

    def _wait_for_end(self, process: WorkerProcess) -> str:
        splitter, decoder = FrameSplitter(), msgspec.msgpack.Decoder(list[Loaded | Failed])
        with contextlib.suppress(ConnectionError):
            while data := process.socket.recv(_READ_BYTES):
                for body in splitter.feed(data):
                    match decoder.decode(body):
                        case [Failed(message)]:
                            return f"could not start. {message}"
                        case [Loaded()]:
                            self._loaded.release()
        return f"{process.cause_of_death()}."


def _send(process: WorkerProcess, data: bytes) -> None:
    with contextlib.suppress(ConnectionError):  # its watcher reports it
        process.socket.sendall(data)
