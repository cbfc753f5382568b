"""Synthetic conversations of many tenants, as token ids, for a simulated fleet."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from kvgrove_radix.rules import Share
from kvgrove_radix.tree.tokens import Tokens, as_tokens

_HOT_TOKENS = 2048
_SYSTEM_TOKENS, _ASKED_TOKENS, _OUTPUT_TOKENS = (128, 1024), (32, 256), (32, 128)
_MOST_TURNS = 3
_THINK_SECONDS = 5.0
_RESERVING_TENANTS, _RESERVED_TOKENS = 8, 2048


@dataclass(frozen=True, slots=True)
class Turn:
    asked: Tokens
    output: Tokens
    think_seconds: float  # from its end to the next turn


@dataclass(frozen=True, slots=True)
class Conversation:
    starts_at_seconds: float
    tenant_id: str
    session_id: str  # half have none
    system: Tokens
    turns: list[Turn]


def shares(tenants: int, pooled_replicas: int) -> dict[str, Share]:
    """The busiest tenants have a reserve on each replica. Weights are 1, 2 and 4."""
    return {
        str(rank): Share(
            weight=2 ** (rank % 3),
            reserved_tokens=_RESERVED_TOKENS * pooled_replicas * (rank < _RESERVING_TENANTS),
            max_sessions=Share().max_sessions * pooled_replicas,
        )
        for rank in range(tenants)
    }


def random_tokens(rng: random.Random, fewest: int, most: int) -> Tokens:
    return as_tokens(memoryview(rng.randbytes(2 * rng.randint(fewest, most))).cast("H"))


def conversations(tenants: int, requests_per_second: float, seed: int) -> Iterator[Conversation]:
    """One for each tenant, and as many again by Zipf's law. The first tenant's prefix is hot."""
    rng = random.Random(seed)
    tokens = partial(random_tokens, rng)
    systems = [tokens(*_SYSTEM_TOKENS) for _ in range(tenants)]
    systems[0] = tokens(_HOT_TOKENS, _HOT_TOKENS)
    popularity = list(accumulate(1 / (rank + 1) for rank in range(tenants)))
    ranks = [*range(tenants), *rng.choices(range(tenants), cum_weights=popularity, k=tenants)]
    rng.shuffle(ranks)
    seconds, starts_per_second = 0.0, requests_per_second / ((1 + _MOST_TURNS) / 2)
    for number, rank in enumerate(ranks):
        seconds += rng.expovariate(starts_per_second)
        turns = [
            Turn(
                tokens(*_ASKED_TOKENS), tokens(*_OUTPUT_TOKENS), rng.expovariate(1 / _THINK_SECONDS)
            )
            for _ in range(rng.randint(1, _MOST_TURNS))
        ]
        session_id = str(number) if number % 2 else ""
        yield Conversation(seconds, str(rank), session_id, systems[rank], turns)
