"""The processes of a tensor-parallel worker.

The worker is rank 0, the leader. It starts the other ranks, sends them each plan and watches them.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import msgspec
from msgspec import Struct

from kvgrove.engine.plan import Plan
from kvgrove.errors import RankLost
from kvgrove.protocol import EngineSettings, Failed
from kvgrove.system.child_process import ParentLink, crash
from kvgrove.system.framing import frame, read_frames
from kvgrove.worker.loading import freeze_heap, load_follower
from kvgrove.worker.process import WorkerProcess

_SURVIVOR_SECONDS = 10


class RankSettings(Struct, frozen=True):
    """A follower's first frame, which it answers with Loaded or Failed. All others are plans."""

    settings: EngineSettings
    rank: int
    meeting_file: str


class Loaded(Struct, frozen=True, tag=True):
    pass


class Followers:
    """The leader's handle on the other ranks."""

    def __init__(self, fail: Callable[[str], NoReturn]) -> None:
        """Another thread calls `fail` when a follower ends: this one may hang in a collective."""
        self._fail = fail
        self._loaded = threading.Semaphore(0)
        self._processes: list[WorkerProcess] = []

    def start(self, settings: EngineSettings) -> str:
        """Start the ranks, and return the file through which they find each other.

        Call it on the main thread: the followers end with the thread that started them.
        """
        # The file is in no folder, so no other user can open it and no crash leaves it behind.
        descriptor = os.memfd_create("kvgrove-ranks")
        meeting_file = f"/proc/self/fd/{descriptor}"
        for rank in range(1, settings.tensor_parallel_size):
            process = WorkerProcess("kvgrove.worker.follower", [descriptor])
            self._processes.append(process)
            process.write(frame(RankSettings(settings, rank, meeting_file)))
            threading.Thread(
                target=self._watch, args=(rank, process), name=f"rank-{rank}", daemon=True
            ).start()
        return meeting_file

    def wait_until_loaded(self) -> None:
        for _ in self._processes:
            self._loaded.acquire()

    def broadcast(self, plan: Plan) -> None:
        """Send the plan to each follower. It never waits for a step: their links always read."""
        data = frame(plan)
        for process in self._processes:
            process.write(data)

    def _watch(self, rank: int, process: WorkerProcess) -> NoReturn:
        try:
            self._fail(f"Tensor-parallel rank {rank} {self._wait_for_end(process)}")
        except BaseException:
            crash()

    def _wait_for_end(self, process: WorkerProcess) -> str:
        for body in read_frames(process.socket):
            match msgspec.msgpack.decode(body, type=list[Loaded | Failed]):
                case [Failed(message)]:
                    return f"could not start. {message}"
                case [Loaded()]:
                    self._loaded.release()
        return f"{process.cause_of_death()}."


@contextmanager
def outliving_a_lost_rank() -> Iterator[None]:
    """When one rank dies, the others' collectives fail.

    They stay for a while, so that the leader names the rank that died and not one of them.
    """
    try:
        yield
    except RankLost:
        time.sleep(_SURVIVOR_SECONDS)
        raise


@outliving_a_lost_rank()
def run_follower(link: ParentLink) -> NoReturn:
    """A follower's main loop: load its shard, then run each plan."""
    own = msgspec.msgpack.decode(link.inbox.get(), type=RankSettings)
    runner = load_follower(own.settings, own.rank, own.meeting_file)
    freeze_heap()
    link.send([Loaded()])
    decoder = msgspec.msgpack.Decoder(Plan)
    while True:
        runner.forward(decoder.decode(link.inbox.get()))
