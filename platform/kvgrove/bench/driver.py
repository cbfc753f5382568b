"""Sends the scenarios to the targets, in an order that favours none of them."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool

from kvgrove.bench.client import Reply, Target
from kvgrove.bench.workloads import Request, Scenario


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    target: str
    seconds: float
    replies: list[Reply]
    figures: Mapping[str, float] = field(default_factory=dict)  # what the replies do not tell


def alternate(repeats: Sequence[Sequence[Scenario]], targets: Sequence[Target]) -> Iterator[Run]:
    """Run each scenario on one target after another. The first to go changes with each repeat."""
    for repeat, scenarios in enumerate(repeats):
        first = repeat % len(targets)
        for scenario in scenarios:
            for target in [*targets[first:], *targets[:first]]:
                yield _run(scenario, target)


def _run(scenario: Scenario, target: Target) -> Run:
    def converse(requests: list[Request]) -> list[Reply]:
        return [target.chat(request) for request in requests]

    def stream(request: Request, decoding: threading.Event) -> Reply:
        try:
            return target.chat(request, decoding.set)
        finally:
            decoding.set()

    if scenario.primer is not None:
        target.chat(scenario.primer)
    # Unlike an executor, this pool does not wait for open streams after a failure or Ctrl-C.
    with ThreadPool(scenario.concurrency + len(scenario.streams)) as pool:
        start = time.perf_counter()
        latches = [threading.Event() for _ in scenario.streams]
        streams = pool.starmap_async(stream, zip(scenario.streams, latches, strict=True), 1)
        for decoding in latches:
            decoding.wait()
        finished = pool.imap_unordered(converse, scenario.conversations)
        replies = [reply for conversation in finished for reply in conversation]
        replies += streams.get()
        return Run(scenario, target.name, time.perf_counter() - start, replies)
