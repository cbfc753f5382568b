"""A rank other than 0: `python -m kvgrove.cluster.follower FD`, with a socket to the leader."""

import ctypes
import signal
from typing import NoReturn

import msgspec

from kvgrove.cluster import child
from kvgrove.cluster.child import ParentLink
from kvgrove.cluster.leader import Assignment, Loaded
from kvgrove.engine.plan import Plan

_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def _work(link: ParentLink) -> NoReturn:
    # The link's thread needs the interpreter's lock, which a call into a stuck GPU may be holding.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    from kvgrove.engine.loading import load_follower

    assignment = msgspec.msgpack.decode(link.inbox.get(), type=Assignment)
    runner = load_follower(assignment.settings, assignment.rank, assignment.meeting_file)
    child.freeze_heap()
    link.send([Loaded()])
    decoder = msgspec.msgpack.Decoder(Plan)
    while True:
        runner.forward(decoder.decode(link.inbox.get()))


if __name__ == "__main__":
    child.run(_work)
