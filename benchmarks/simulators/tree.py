"""What the cache's bookkeeping costs in a large full pool, against a small one. No server runs."""

import gc
import random
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import median

from kvgrove.bench.driver import Run
from kvgrove.bench.workloads import Scenario
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import Tokens, as_tokens

_PAGE_TOKENS = 16
_SYSTEM_PAGES, _LEAF_PAGES = 8, 4
_ROUNDS = 20
_ROUND_REQUESTS = 200


@dataclass(frozen=True)
class Costs:
    """Median microseconds for a request."""

    match: float  # the look-up of a stored prompt
    evict: float  # holding the system prompt and taking pages, all of which must be evicted
    insert: float  # publishing them and letting go


class _FullPool:
    """Each tenant has a system prompt with leaves below it, a weight of its own, and a reserve."""

    def __init__(self, policy: str, leaves: int, tenants: int, seed: int) -> None:
        self._rng = rng = random.Random(seed)
        pages = tenants * _SYSTEM_PAGES + leaves * _LEAF_PAGES
        reserved_tokens = pages * _PAGE_TOKENS // (2 * tenants)
        shares = {
            str(tenant): Share(rng.uniform(1, 4), reserved_tokens * (tenant % 2))
            for tenant in range(tenants)
        }
        self._cache = PrefixCache(pages, _PAGE_TOKENS, Rules(policy, shares=shares))
        self._systems = [(Namespace(name), self._tokens(_SYSTEM_PAGES)) for name in shares]
        self._recent: list[tuple[Namespace, Tokens]] = []
        self.seconds: list[tuple[float, float, float]] = []
        for _ in range(leaves + leaves // 10):
            self.request()
        self.seconds.clear()
        del self._recent[: -leaves // 4]

    def request(self) -> None:
        cache, (namespace, system) = self._cache, self._rng.choice(self._systems)
        tokens = system + self._tokens(_LEAF_PAGES)
        self._recent.append((namespace, tokens))
        stored = self._recent[-1 - self._rng.randrange(min(len(self._recent), self._stored()))]
        started = time.perf_counter()
        cache.lookup(*stored)
        matched = time.perf_counter()
        cache_request = cache.open(namespace)
        handle = cache.acquire(cache_request, tokens)
        evicted = time.perf_counter()
        assert isinstance(handle, Handle)
        cache.publish(handle, tokens, len(tokens))
        cache.release(handle)
        cache.close(cache_request)
        self.seconds.append((matched - started, evicted - matched, time.perf_counter() - evicted))

    def costs(self) -> Costs:
        return Costs(*(median(each) * 1e6 for each in zip(*self.seconds, strict=True)))

    def _stored(self) -> int:
        """So many of the latest prompts are still cached, whatever their tenant's share."""
        return self._cache.accounts.capacity_pages // (5 * _LEAF_PAGES)

    def _tokens(self, pages: int) -> Tokens:
        return as_tokens(memoryview(self._rng.randbytes(2 * pages * _PAGE_TOKENS)).cast("H"))


def measure(quick: bool, repeats: int, seed: int) -> Iterator[Run]:
    leaves, tenants = (10_000, 100) if quick else (100_000, 1000)
    for policy in [*POLICIES] * repeats:
        started = time.perf_counter()
        small, large = _costs(policy, leaves, tenants, seed)
        seconds = time.perf_counter() - started
        for size, costs in ((leaves, large), (leaves // 100, small)):
            figures = {f"{step}_us": cost for step, cost in asdict(costs).items()}
            yield Run(Scenario(f"tree-{policy}", (), []), f"{size:,} leaves", seconds, [], figures)


def _costs(policy: str, leaves: int, tenants: int, seed: int) -> tuple[Costs, Costs]:
    """With a hundredth of the leaves and tenants, and with all. The two pools take turns."""
    pools = [_FullPool(policy, leaves // scale, tenants // scale, seed) for scale in (100, 1)]
    gc.collect()
    for _ in range(_ROUNDS):
        for pool in pools:
            for _ in range(_ROUND_REQUESTS):
                pool.request()
    return pools[0].costs(), pools[1].costs()
