"""Runs what-if simulations, one at a time, in a child process of low priority.

The child runs this module. It gets the question, each line of the trace, and then an empty frame.
"""

import asyncio
import os
import resource
from contextlib import suppress
from typing import NoReturn

import msgspec

from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.system.child_process import ChildProcess, ParentLink, run_child
from kvgrove.system.framing import framed, read_frames
from kvgrove_radix.simulation.files import read_trace, trace_lines
from kvgrove_radix.simulation.report import Question, Simulation, simulate
from kvgrove_radix.simulation.trace import Trace

CPU_SECONDS = 600
_NICENESS = 10


class Simulator:
    def __init__(self) -> None:
        self._is_busy = False

    async def answer(self, trace: Trace, question: Question) -> Simulation:
        """Cancelling it ends the process."""
        if self._is_busy:
            problem = "Another simulation is running. Send this one when it has ended."
            raise Refusal(Cause.CONFLICT, problem)
        child = ChildProcess(__name__)
        self._is_busy = True
        try:
            return await asyncio.to_thread(_ask, child, trace, question)
        finally:
            child.kill(wait=False)
            self._is_busy = False


def _ask(child: ChildProcess, trace: Trace, question: Question) -> Simulation:
    with child, child.socket:
        with suppress(ConnectionError), child.socket.makefile("wb") as file:
            file.write(framed(msgspec.json.encode(question)))
            file.writelines(map(framed, trace_lines(trace)))
            file.write(framed(b""))
        for body in read_frames(child.socket):
            return msgspec.msgpack.decode(body, type=list[Simulation])[0]
    raise Refusal(
        Cause.INTERNAL,
        f"The simulation ended without an answer (status {child.returncode}). It may use "
        f"{CPU_SECONDS} CPU seconds; `kvgrove simulate` on the export has no limit.",
    )


def _simulate_in_child(link: ParentLink) -> NoReturn:
    os.nice(_NICENESS)
    if resource.getrlimit(resource.RLIMIT_CPU)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    question = msgspec.json.decode(link.inbox.get(), type=Question)
    lines = map(bytes, iter(link.inbox.get, b""))
    link.send([simulate(read_trace(enumerate(lines, 1)), question)])
    os._exit(0)


if __name__ == "__main__":
    run_child(_simulate_in_child)
