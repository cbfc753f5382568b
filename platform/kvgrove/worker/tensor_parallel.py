"""The processes of a tensor-parallel worker.

The worker is rank 0, the leader. It starts the other ranks, sends them each plan and each
transfer of pages, and watches them.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import NoReturn

import msgspec
from msgspec import Struct

from kvgrove.engine.plan import Plan
from kvgrove.engine.tiers.pool_storage import PageTransfer, Ranks
from kvgrove.engine.tiers.startup import open_follower_storage
from kvgrove.errors import RankLost
from kvgrove.protocol import EngineSettings, Failed
from kvgrove.system.child_process import ParentLink, crash
from kvgrove.system.framing import frame, read_frames
from kvgrove.worker.loading import freeze_heap, load_follower
from kvgrove.worker.plan_link import PlanLink, ShortPlan
from kvgrove.worker.process import WorkerProcess

_SURVIVOR_SECONDS = 10


class RankSettings(Struct, frozen=True):
    """A follower's first frame, which it answers with Loaded or Failed.

    Each of the others is a ShortPlan, or a PageTransfer, which it answers with Transferred.
    """

    settings: EngineSettings
    rank: int
    meeting_file: str
    host_file: int


class Loaded(Struct, frozen=True, tag=True):
    pass


class Transferred(Struct, frozen=True, tag=True):
    index: int  # among the transfers that the follower has been sent
    seconds: float


class Followers:
    """The leader's handle on the other ranks."""

    def __init__(self, fail: Callable[[str], NoReturn]) -> None:
        """Another thread calls `fail` when a follower ends: this one may hang in a collective."""
        self._fail = fail
        self._loaded = threading.Semaphore(0)
        self._processes: list[WorkerProcess] = []
        self._plans = PlanLink()
        self._host_file = os.memfd_create("kvgrove-host-pages")
        self._transfer_indexes = count()
        self._transfers: dict[tuple[int, int], Future[float]] = {}  # in flight, by rank and index

    @property
    def ranks(self) -> Ranks:
        """Once they have been started."""
        return Ranks(len(self._processes) + 1, self._host_file, self._transfer)

    def start(self, settings: EngineSettings) -> str:
        """Start the ranks, and return the file through which they find each other.

        Call it on the main thread: the followers end with the thread that started them.
        """
        # The file is in no folder, so no other user can open it and no crash leaves it behind.
        descriptor = os.memfd_create("kvgrove-ranks")
        meeting_file = f"/proc/self/fd/{descriptor}"
        for rank in range(1, settings.tensor_parallel_size):
            process = WorkerProcess("kvgrove.worker.follower", [descriptor, self._host_file])
            self._processes.append(process)
            process.write(frame(RankSettings(settings, rank, meeting_file, self._host_file)))
            threading.Thread(
                target=self._watch, args=(rank, process), name=f"rank-{rank}", daemon=True
            ).start()
        return meeting_file

    def wait_until_loaded(self) -> None:
        for _ in self._processes:
            self._loaded.acquire()

    def broadcast(self, plan: Plan) -> None:
        """Send the plan to each follower. It never waits for a step: their links always read."""
        data = frame(self._plans.shorten(plan))
        for process in self._processes:
            process.write(data)

    def _transfer(self, transfer: PageTransfer) -> list[Future[float]]:
        data, index, futures = frame(transfer), next(self._transfer_indexes), []
        for rank, process in enumerate(self._processes, 1):
            futures.append(self._transfers.setdefault((rank, index), Future()))
            process.write(data)
        return futures

    def _watch(self, rank: int, process: WorkerProcess) -> NoReturn:
        try:
            self._fail(f"Tensor-parallel rank {rank} {self._wait_for_end(rank, process)}")
        except BaseException:
            crash()

    def _wait_for_end(self, rank: int, process: WorkerProcess) -> str:
        for body in read_frames(process.socket):
            match msgspec.msgpack.decode(body, type=list[Loaded | Transferred | Failed]):
                case [Failed(message)]:
                    return f"could not start. {message}"
                case [Loaded()]:
                    self._loaded.release()
                case [Transferred(index, seconds)]:
                    self._transfers.pop((rank, index)).set_result(seconds)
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
    """A follower's main loop: load its shard, then run each plan and each transfer."""
    own = msgspec.msgpack.decode(link.inbox.get(), type=RankSettings)
    runner = load_follower(own.settings, own.rank, own.meeting_file)
    ranks = Ranks(own.settings.tensor_parallel_size, own.host_file)
    storage = open_follower_storage(own.settings, runner.pool, ranks, own.rank)
    freeze_heap()
    link.send([Loaded()])
    decoder = msgspec.msgpack.Decoder(ShortPlan | PageTransfer)
    plans = PlanLink()
    indexes = count()
    while True:
        work = decoder.decode(link.inbox.get())
        if isinstance(work, ShortPlan):
            runner.forward(plans.complete(work))
        else:
            assert storage is not None
            storage.copy(work).add_done_callback(partial(_report, link, next(indexes)))


def _report(link: ParentLink, index: int, seconds: Future[float]) -> None:
    link.send([Transferred(index, seconds.result())])
