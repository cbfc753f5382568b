"""What a busy tenant does to a quiet one's prefix, under each eviction policy."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from kvgrove.bench.admin import AdminClient
from kvgrove.bench.client import Target
from kvgrove.bench.driver import Run
from kvgrove.bench.errors import BenchError
from kvgrove.bench.workloads import Request, Scenario, Script, question

DEFAULT_WEIGHTS = (2.0, 3.0, 4.0, 8.0)

_QUIET, _BUSY = 0, 1
_BUSY_PROMPT_TOKENS = 500
# Small prompts let the pool change hands gradually, as real traffic does.
_FEWEST_BUSY_PROMPTS = 4
_FEWEST_BUSY_TOKENS = 32
# Beyond the quiet tenant's prompt: its output, and rounding down to whole pages.
_SPARE_RESERVED_TOKENS = 64

_SHARED = Scenario("neighbour", ("hit_rate",), [], compares=False)
_ALONE = Scenario("neighbour-absent", (), [], compares=False)


def measure(
    target: Target,
    admin: AdminClient,
    model: str | None,
    scripts: Sequence[Script],
    weights: Sequence[float],
    say: Callable[[str], object],
) -> Iterator[Run]:
    """A run's `target` names the setting."""
    settings = {
        "lru": ("lru", 1.0),
        **{f"weighted_lru {weight:g}": ("weighted_lru", weight) for weight in sorted(weights)},
        **{policy: (policy, 1.0) for policy in ("hard_partition", "adaptive", "elastic")},
    }
    with admin.tenants([{}, {}], model) as (quiet, busy), admin.keeping_policy() as pool:
        pool_tokens = pool.capacity_tokens
        say(f"{len(settings)} settings, with {2 * pool_tokens:,} fresh tokens under each.")
        for script in scripts:
            system = script.system("quiet", 500 if script.quick else 2000)
            request = Request([system, question("bookings")], 1, _QUIET)
            reserved_tokens = target.chat(request).prompt_tokens + _SPARE_RESERVED_TOKENS
            fresh = _fresh_prompts(script, pool_tokens, reserved_tokens)
            for label, (policy, weight) in settings.items():
                # The quiet tenant's prefix stays: its last request left it whole and just used.
                admin.purge(busy)
                config = {"weight": weight, "cache_reserved_tokens": reserved_tokens}
                admin.configure(policy, {quiet: config})
                target.chat(request)
                _flood(target, fresh, 2 * pool_tokens)
                reply = target.chat(request)
                yield Run(_SHARED, label, reply.finish_seconds, [reply])

            # The reserve stands, and the busy tenant already has all the rest.
            admin.purge(quiet)
            seconds = _flood(target, fresh, reserved_tokens + _BUSY_PROMPT_TOKENS)
            held_tokens = admin.pool().tenants[busy].cached_tokens
            occupancy = {
                "busy_share_of_pool": held_tokens / pool_tokens,
                "busy_tokens": held_tokens,
                "pool_tokens": pool_tokens,
                "quiet_reserved_tokens": reserved_tokens,
            }
            yield Run(_ALONE, "elastic", seconds, [], occupancy)


def _fresh_prompts(script: Script, pool_tokens: int, reserved_tokens: int) -> Iterator[Request]:
    tokens = min((pool_tokens - reserved_tokens) // _FEWEST_BUSY_PROMPTS, _BUSY_PROMPT_TOKENS)
    if tokens < _FEWEST_BUSY_TOKENS:
        raise BenchError(
            f"The quiet tenant needs {reserved_tokens} of the pool's {pool_tokens} tokens, which "
            f"leaves too few. Start the server with --kv-cache-tokens {2 * reserved_tokens}."
        )
    systems = (script.system(f"busy {count}", tokens) for count in itertools.count())
    return (Request([system, question("fees")], 1, _BUSY) for system in systems)


def _flood(target: Target, fresh: Iterator[Request], tokens: int) -> float:
    """Returns the seconds that it took."""
    seconds = 0.0
    while tokens > 0:
        reply = target.chat(next(fresh))
        tokens -= reply.prompt_tokens
        seconds += reply.finish_seconds
    return seconds
