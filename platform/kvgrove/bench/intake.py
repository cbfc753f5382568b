"""What many tenants add to a minimal request: a crowded kvgrove against one with a lone tenant."""

import random
import secrets
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool

from kvgrove.bench.client import Reply, Target
from kvgrove.bench.driver import Run
from kvgrove.bench.workloads import Request, Scenario

# Every limit is checked, and none is reached.
_QUOTAS = {
    "requests_per_minute": 10**7,
    "tokens_per_minute": 10**9,
    "max_concurrent_requests": 1000,
    "monthly_token_budget": 10**12,
}
_POPULATING_THREADS = 16


def populate(targets: Sequence[Target], admin_key: str, model: str | None, tenants: int) -> None:
    """Put every key in use. Both targets serve as many requests, so their caches fill alike."""
    for target, count in zip(targets, (tenants, 1), strict=True):
        target.prepare(target.create_tenants(admin_key, count, _QUOTAS), None, model)
        with ThreadPool(_POPULATING_THREADS) as pool:
            list(pool.imap_unordered(target.chat, map(_minimal, range(tenants))))


def measure(
    targets: Sequence[Target], tenants: int, requests: int, repeats: int, seed: int
) -> Iterator[Run]:
    """The targets take turns at every request, so that the machine's drift slows both alike."""
    rng = random.Random(seed)
    for _ in range(repeats):
        sent = [_minimal(rng.randrange(tenants)) for _ in range(requests)]
        replies: dict[str, list[Reply]] = {target.name: [] for target in targets}
        for index, request in enumerate(sent):
            for target in reversed(targets) if index % 2 else targets:
                replies[target.name].append(target.chat(request))
        scenario = Scenario("intake", ("median_request_ms",), [sent])
        for name, own in replies.items():
            yield Run(scenario, name, sum(reply.finish_seconds for reply in own), own)


def _minimal(tenant: int) -> Request:
    # Without a salt, the lone tenant would always hit its cache and the others seldom.
    return Request([{"role": "user", "content": "Hello"}], 1, tenant, secrets.token_hex(8))
