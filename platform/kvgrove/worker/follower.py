"""A rank other than 0: `python -m kvgrove.worker.follower FD`, with a socket to the leader."""

from typing import NoReturn

import msgspec

from kvgrove.engine.plan import Plan
from kvgrove.worker import child
from kvgrove.worker.child import ParentLink
from kvgrove.worker.leader import Assignment, Loaded


def _work(link: ParentLink) -> NoReturn:
    from kvgrove.worker.loading import load_follower

    assignment = msgspec.msgpack.decode(link.inbox.get(), type=Assignment)
    runner = load_follower(assignment.settings, assignment.rank, assignment.meeting_file)
    child.freeze_heap()
    link.send([Loaded()])
    decoder = msgspec.msgpack.Decoder(Plan)
    while True:
        runner.forward(decoder.decode(link.inbox.get()))


if __name__ == "__main__":
    child.run(_work)
