"""Has a question answered by a process of low priority, one at a time."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import msgspec

from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_radix.simulation import job
from kvgrove_radix.simulation.files import trace_lines
from kvgrove_radix.simulation.report import Question, Simulation
from kvgrove_radix.simulation.trace import Trace

# What Python needs to start. The rest may hold secrets.
_PASSED_ON = ("PYTHON", "LD_", "DYLD_", "HOME", "PATH")


class Simulator:
    def __init__(self) -> None:
        self._is_busy = False

    async def answer(self, trace: Trace, question: Question) -> Simulation:
        """Cancelling it ends the process."""
        if self._is_busy:
            problem = "Another simulation is running. Send this one when it has ended."
            raise Refusal(Cause.CONFLICT, problem)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", job.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={key: text for key, text in os.environ.items() if key.startswith(_PASSED_ON)},
            process_group=0,  # so that Ctrl-C never reaches it
        )
        self._is_busy = True
        try:
            return await asyncio.to_thread(_converse, child, trace, question)
        finally:
            child.kill()
            self._is_busy = False


def _converse(child: subprocess.Popen[bytes], trace: Trace, question: Question) -> Simulation:
    assert child.stdin is not None
    assert child.stdout is not None
    report = b""
    with suppress(BrokenPipeError), child:
        child.stdin.write(msgspec.json.encode(question) + b"\n")
        child.stdin.writelines(trace_lines(trace))
        child.stdin.write(job.END + b"\n")
        child.stdin.flush()
        report = child.stdout.read()
        child.wait()
    if child.returncode:
        raise Refusal(
            Cause.INTERNAL,
            f"The simulation ended without an answer (status {child.returncode}). It may use "
            f"{job.CPU_SECONDS} CPU seconds; `kvgrove simulate` on the export has no limit.",
        )
    return msgspec.json.decode(report, type=Simulation)
