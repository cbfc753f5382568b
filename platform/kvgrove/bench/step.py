"""The host's time for a step, as the number of sequences grows. No server runs."""

import subprocess
import sys
import time
from collections.abc import Iterator

from kvgrove.bench.driver import Run
from kvgrove.bench.errors import BenchError
from kvgrove.bench.workloads import Scenario

_SEQUENCES = (32, 64, 128, 256, 512, 1024)
_QUICK_SEQUENCES = (32, 256)


def measure(quick: bool, repeats: int, seed: int) -> Iterator[Run]:
    """In a process of its own, as an engine has: this one must not import torch."""
    sizes, steps = (_QUICK_SEQUENCES, 32) if quick else (_SEQUENCES, 160)
    arguments = map(str, [seed, steps, *sizes * repeats])
    command = [sys.executable, "-P", "-m", "kvgrove.bench.free_model", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        started = time.perf_counter()
        for size, line in zip(sizes * repeats, child.stdout or (), strict=False):
            figures = {"step_ms": float(line) * 1e3, "sequence_us": float(line) * 1e6 / size}
            seconds, started = time.perf_counter() - started, time.perf_counter()
            scenario = Scenario("step", (), [], compares=False)
            yield Run(scenario, f"{size:,} sequences", seconds, [], figures)
    if child.returncode:
        raise BenchError(f"The engine's process ended with status {child.returncode}.")
