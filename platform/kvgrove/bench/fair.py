"""What two backlogged tenants and a light one get, while a fourth floods the server."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from kvgrove.bench.admin import AdminClient
from kvgrove.bench.client import Reply, Target
from kvgrove.bench.driver import Run
from kvgrove.bench.summary import percentile
from kvgrove.bench.workloads import Request, Scenario, Script, warm_up


@dataclass(frozen=True)
class _Tenant:
    name: str
    weight: int
    open_requests: int
    prefix_tokens: int  # the same in all its requests
    fresh_tokens: int
    output_tokens: int


# The sizes differ, so that sharing by requests or by prompt tokens would not give 1:3. The flood
# alone could take all of a CPU server's sequence slots.
_LIGHT = _Tenant("light", 1, 1, 16, 84, 1)
_BUSY = (
    _Tenant("flood", 1, 80, 16, 100, 8),
    _Tenant("weight 1", 1, 8, 16, 400, 8),
    _Tenant("weight 3", 3, 24, 500, 200, 8),
)
# In multiples of its time alone. The light tenant so asks for less than its share, a sixth.
_PAUSES = (5, 15)

_SHARES = Scenario("fair-shares", ("total_tokens_per_second",), [], compares=False)
_LATENCY = Scenario("fair-light", (), [], compares=False)


def measure(
    target: Target, admin: AdminClient, model: str | None, scripts: Sequence[Script]
) -> Iterator[Run]:
    """A run's `target` names a tenant, or says whether the light one was alone."""
    itl_seconds = admin.target_itl_seconds()
    for script in scripts:
        with admin.tenants([{"weight": each.weight} for each in (_LIGHT, *_BUSY)], model):
            target.chat(warm_up(script))
            runs = list(_contest(target, script, itl_seconds))
        yield from runs


def _contest(target: Target, script: Script, itl_seconds: float) -> Iterator[Run]:
    count = 8 if script.quick else 60
    rng = random.Random(f"{script.seed} {script.repeat} fair")
    light, *busy = [_requests(script, *each, rng) for each in enumerate((_LIGHT, *_BUSY))]

    start = time.perf_counter()
    alone = [target.chat(light()) for _ in range(count // 2)]
    alone_seconds = percentile([reply.token_seconds[0] for reply in alone], 95)
    bound = {"ttft_bound_ms": 1000 * (alone_seconds + 2 * itl_seconds)}
    yield Run(_LATENCY, "alone", time.perf_counter() - start, alone, bound)

    done = threading.Event()
    answered: list[list[Reply]] = [[] for _ in _BUSY]

    def keep_one_open(index: int) -> None:
        try:
            while not done.is_set():
                answered[index].append(target.chat(busy[index]()))
        finally:
            done.set()

    def wait_for_more(counts: list[int]) -> list[int]:
        """Until every busy tenant has more replies than this. Returns how many they have."""
        while not done.wait(0.01):
            if all(len(own) > least for own, least in zip(answered, counts, strict=True)):
                break
        return [len(own) for own in answered]

    clients = [index for index, each in enumerate(_BUSY) for _ in range(each.open_requests)]
    with ThreadPool(len(clients)) as pool:
        sending = pool.map_async(keep_one_open, clients, 1)
        try:
            # Only the stretch in which all are backlogged counts: neither the ramp nor the drain.
            before = wait_for_more([0] * len(_BUSY))
            start = time.perf_counter()
            flooded = []
            for _ in range(count):
                done.wait(alone_seconds * rng.uniform(*_PAUSES))
                flooded.append(target.chat(light()))
            after = wait_for_more(before)
            seconds = time.perf_counter() - start
        finally:
            done.set()
        sending.get()
    yield Run(_LATENCY, "flooded", seconds, flooded, bound)
    for tenant, replies, first, stop in zip(_BUSY, answered, before, after, strict=True):
        yield Run(_SHARES, tenant.name, seconds, replies[first:stop])


def _requests(
    script: Script, index: int, tenant: _Tenant, rng: random.Random
) -> Callable[[], Request]:
    """Nothing is tokenised for a request, since the client shares the server's cores."""
    system = script.system(f"fair {tenant.name}", tenant.prefix_tokens)
    text = script.system("fair", tenant.fresh_tokens)["content"].partition(" ")[2]

    def fresh() -> Request:
        asked = {"role": "user", "content": f"{rng.randrange(10**11, 10**12)} {text}"}
        return Request([system, asked], tenant.output_tokens, index)

    return fresh
