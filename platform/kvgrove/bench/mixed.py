"""Short and long requests that arrive at random, near the first target's capacity.

The arrival rate and the latency goals follow from what that target is measured to do, by rules
that are the same on every machine.
"""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool

from kvgrove.bench.client import Reply, Target
from kvgrove.bench.driver import Run
from kvgrove.bench.workloads import Request, Scenario, Script, question

LOAD = 0.9  # the arrival rate, as a share of the capacity
PATIENCE = 5  # a first token may take this many times as long as on an idle server
BATCH_REQUESTS = 8
IN_BATCHES = "fixed batches"

_LONG_SHARE = 0.2
_IDLE_TRIALS = {"short": 5, "long": 1}
_CAPACITY = Scenario("mixed-capacity", ("turns_per_second",), [], compares=False)
_ALL = Scenario("mixed", ("turns_per_second",), [], compares=False)


@dataclass(frozen=True)
class Arrival:
    kind: str  # short or long
    request: Request
    moment: float  # from 0 to 1


@dataclass(frozen=True)
class Goal:
    first_token_seconds: float
    itl_seconds: float

    def is_met(self, reply: Reply) -> bool:
        last_seconds = self.first_token_seconds + self.itl_seconds * (reply.output_tokens - 1)
        return (
            reply.token_seconds[0] <= self.first_token_seconds
            and reply.finish_seconds <= last_seconds
        )


def traffic(script: Script) -> list[Arrival]:
    """Poisson arrivals.

    Given their number, a Poisson process's arrivals are uniform. So the rate is exact.
    """
    count, long = (15, (500, 40)) if script.quick else (40, (2000, 300))
    sizes = {"short": (100, 5), "long": long}
    rng = random.Random(f"{script.seed} {script.repeat} mixed")
    kinds = ["long" if index < count * _LONG_SHARE else "short" for index in range(count)]
    asked = question("bookings")
    arrivals = []
    for index, kind in enumerate(kinds):
        prompt_tokens, output_tokens = sizes[kind]
        system_tokens = prompt_tokens - script.ruler.count(asked["content"])
        request = Request([script.system(f"mixed {index}", system_tokens), asked], output_tokens)
        arrivals.append(Arrival(kind, request, rng.random()))
    return sorted(arrivals, key=lambda arrival: arrival.moment)


def measure(
    targets: Sequence[Target], scripts: Sequence[Script], itl_seconds: float
) -> Iterator[Run]:
    """Every target takes the requests as they come. The first also takes them in fixed batches."""
    first = targets[0]
    for script in scripts:
        arrivals = traffic(script)
        goals = {
            kind: Goal(PATIENCE * _idle_first_token_seconds(first, arrivals, kind), itl_seconds)
            for kind in _IDLE_TRIALS
        }
        seconds, replies = send(first, arrivals, "capacity", span_seconds=0)
        yield Run(_CAPACITY, first.name, seconds, replies)

        span_seconds = seconds / LOAD
        contestants = [(each.name, each, 0) for each in targets]
        contestants.append((IN_BATCHES, first, BATCH_REQUESTS))
        turn = script.repeat % len(contestants)
        for name, target, batch in contestants[turn:] + contestants[:turn]:
            seconds, replies = send(target, arrivals, f"batch {batch}", span_seconds, batch)
            judged = [
                (arrival.kind, reply, goals[arrival.kind].is_met(reply))
                for arrival, reply in zip(arrivals, replies, strict=True)
            ]
            figures = {
                "arrivals_a_second": len(arrivals) / span_seconds,
                "requests_inside_goal": sum(met for _, _, met in judged),
            }
            yield Run(_ALL, name, seconds, replies, figures)
            for kind, goal in goals.items():
                own = [(reply, met) for each, reply, met in judged if each == kind]
                figures = {
                    "ttft_goal_ms": 1000 * goal.first_token_seconds,
                    "requests_inside_goal": sum(met for _, met in own),
                }
                scenario = Scenario(f"mixed-{kind}", (), [], compares=False)
                yield Run(scenario, name, seconds, [reply for reply, _ in own], figures)


def send(
    target: Target, arrivals: Sequence[Arrival], salt: str, span_seconds: float, batch: int = 0
) -> tuple[float, list[Reply]]:
    """The run's seconds, and the replies with their times counted from arrival.

    A batch goes once all its requests have arrived and the batch before is answered. The salt
    keeps a server from finding the prompts of its earlier runs.
    """

    def chat(arrival: Arrival) -> Reply:
        late = time.perf_counter() - start - arrival.moment * span_seconds
        reply = target.chat(replace(arrival.request, cache_salt=salt))
        token_seconds = [late + seconds for seconds in reply.token_seconds]
        finish_seconds = late + reply.finish_seconds
        return replace(reply, token_seconds=token_seconds, finish_seconds=finish_seconds)

    with ThreadPool(len(arrivals)) as pool:
        start = time.perf_counter()
        sent = []
        for index in range(0, len(arrivals), batch or 1):
            group = arrivals[index : index + (batch or 1)]
            time.sleep(max(start + group[-1].moment * span_seconds - time.perf_counter(), 0))
            sent.append(pool.map_async(chat, group, 1))
            if batch:
                sent[-1].get()
        replies = [reply for each in sent for reply in each.get()]
        return time.perf_counter() - start, replies


def _idle_first_token_seconds(target: Target, arrivals: Sequence[Arrival], kind: str) -> float:
    own = [arrival.request for arrival in arrivals if arrival.kind == kind][: _IDLE_TRIALS[kind]]
    replies = [target.chat(replace(each, output_tokens=1, cache_salt="idle")) for each in own]
    return statistics.median(reply.token_seconds[0] for reply in replies)
