"""The child process that answers one what-if, at low priority.

It gets the question, each line of the trace, and then an empty frame.
"""

import os
import resource
import time
from typing import NoReturn

import msgspec

from kvgrove.simulation.answer import CPU_SECONDS, Question
from kvgrove.simulation.report import simulate
from kvgrove.simulation.traces.files import read_trace
from kvgrove.system.child_process import ParentLink, run_child

_NICENESS = 10
# The rest is for the replay that is running then.
_SEARCH_SECONDS = CPU_SECONDS * 2 / 3


def _simulate(link: ParentLink) -> NoReturn:
    os.nice(_NICENESS)
    if resource.getrlimit(resource.RLIMIT_CPU)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    question = msgspec.json.decode(link.inbox.get(), type=Question)
    lines = map(bytes, iter(link.inbox.get, b""))
    trace = read_trace(enumerate(lines, 1))
    link.send([simulate(trace, question, lambda: time.process_time() < _SEARCH_SECONDS)])
    os._exit(0)


if __name__ == "__main__":
    run_child(_simulate)
