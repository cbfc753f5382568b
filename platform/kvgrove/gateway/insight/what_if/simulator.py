"""Runs what-if simulations, one at a time, each in a child process."""

import asyncio
from contextlib import suppress

import msgspec

from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.simulation.answer import CPU_SECONDS, Question, Simulation
from kvgrove.simulation.traces.files import trace_lines
from kvgrove.simulation.traces.trace import Trace
from kvgrove.system.child_process import ChildProcess
from kvgrove.system.framing import framed, read_frames

# It is named and not imported, since it imports the scheduler.
CHILD_MODULE = "kvgrove.simulation.process"


class Simulator:
    def __init__(self) -> None:
        self._is_busy = False

    async def answer(self, trace: Trace, question: Question) -> Simulation:
        """Cancelling it ends the process."""
        if self._is_busy:
            problem = "Another simulation is running. Send this one when it has ended."
            raise Refusal(Cause.CONFLICT, problem)
        child = ChildProcess(CHILD_MODULE)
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
