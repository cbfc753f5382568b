"""A rank other than 0: `python -m kvgrove.cluster.follower FD`, with a socket to the leader."""

from typing import NoReturn

import msgspec

from kvgrove.cluster import child
from kvgrove.cluster.child import ParentLink
from kvgrove.cluster.leader import Assignment, Loaded
from kvgrove.engine.plan import Plan


def _work(link: ParentLink) -> NoReturn:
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
