"""The host's side of sampling: what each row asks for, as arrays, and what it gets."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvgrove.engine.noise import stream_keys
from kvgrove.protocol import Sampling

GREEDY_TEMPERATURE = 1e-5  # anything colder is greedy

Rows = NDArray[np.int64]


@dataclass(slots=True)
class Draw:
    """It serves for all of a sequence's steps, so what it derives is derived once."""

    sampling: Sampling
    tokens: array[int]  # prompt and output so far, so its length is the new token's position
    prompt_tokens: int
    allowed: bytes = b""  # one bit for each token that a grammar allows
    sharpness: float = field(init=False)  # 1 / temperature, or 0 if it is greedy
    cuts: bool = field(init=False)
    edits: bool = field(init=False)
    is_plain: bool = field(init=False)  # it asks for nothing but a temperature

    def __post_init__(self) -> None:
        s = self.sampling
        is_greedy = s.temperature < GREEDY_TEMPERATURE or s.top_k == 1 or s.top_p == 0
        self.sharpness = 0.0 if is_greedy else max(1 / s.temperature, 1e-20)
        self.cuts = not is_greedy and (s.min_p > 0 or s.top_p < 1 or s.top_k > 0)
        counts_output = s.presence_penalty or s.frequency_penalty
        self.edits = bool(s.logit_bias or counts_output or s.repetition_penalty != 1)
        self.is_plain = not (self.cuts or self.edits or self.allowed) and s.top_logprobs is None


class Sampled(Struct, gc=False):
    token_id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


# For a row whose token nobody takes.
IGNORED = Draw(Sampling(max_tokens=1, temperature=0), array("I"), 0)


class Edits(NamedTuple):
    places: NDArray[np.int64]  # [2, n]: the row and the token of each logit that changes
    terms: NDArray[np.float64]  # [3, n]: its bias, repetition penalty and cost


class Masks(NamedTuple):
    rows: Rows
    bits: NDArray[np.uint8]  # [rows, vocab / 8], lowest bit first


class Chance(NamedTuple):
    """The rows that are not greedy."""

    rows: Rows
    sharpness: NDArray[np.float32]
    keys: NDArray[np.int64]  # of their noise
    cuts: dict[int, Sampling]  # those with top_k, top_p or min_p, by their place in `rows`


class DrawTable:
    """A step's draws. It keeps nothing that changes when a sequence grows."""

    def __init__(self, draws: Sequence[Draw], vocab: int) -> None:
        self.rows = len(draws)
        others = {row: draw for row, draw in enumerate(draws) if not draw.is_plain}
        self.edits = _edits({row: draw for row, draw in others.items() if draw.edits})
        self.masks = _masks({row: d.allowed for row, d in others.items() if d.allowed}, vocab)
        self.chance = _chance(draws)
        self.top_logprobs = {
            row: count
            for row, draw in others.items()
            if (count := draw.sampling.top_logprobs) is not None
        }

    def read(self, values: NDArray[Any]) -> list[Sampled]:
        """`values` holds a token for each row, then a record for each row with logprobs.

        A record is the token's logprob, the likeliest tokens, and their logprobs.
        """
        results = list(map(Sampled, values[: self.rows].astype(np.int64).tolist()))
        if self.top_logprobs:
            records = values[self.rows :].reshape(len(self.top_logprobs), -1)
            token_ids, logprobs = np.split(records[:, 1:], 2, axis=1)
            for (row, count), own, best_ids, best in zip(
                self.top_logprobs.items(),
                records[:, 0].tolist(),
                token_ids.astype(np.int64).tolist(),
                logprobs.tolist(),
                strict=True,
            ):
                top = list(zip(best_ids[:count], best, strict=False))
                results[row] = Sampled(results[row].token_id, own, top)
        return results


def _chance(draws: Sequence[Draw]) -> Chance | None:
    sharpness = np.array([draw.sharpness for draw in draws], np.float32)
    if not len(rows := sharpness.nonzero()[0]):
        return None
    draws = [draw for draw in draws if draw.sharpness]
    keys = stream_keys([d.sampling.seed for d in draws], [len(d.tokens) for d in draws])
    cuts = {place: draw.sampling for place, draw in enumerate(draws) if draw.cuts}
    return Chance(rows, sharpness[rows], keys, cuts)


def _masks(allowed: dict[int, bytes], vocab: int) -> Masks | None:
    if not allowed:
        return None
    width = -(-vocab // 8)
    bits = bytearray().join(each[:width].ljust(width, b"\0") for each in allowed.values())
    return Masks(np.fromiter(allowed, np.int64), np.frombuffer(bits, np.uint8).reshape(-1, width))


def _edits(draws: dict[int, Draw]) -> Edits | None:
    if not draws:
        return None
    edits = [(row, *_edit(draw)) for row, draw in draws.items()]
    places = np.concatenate([[np.full_like(ids, row), ids] for row, ids, _ in edits], axis=1)
    return Edits(places, np.concatenate([terms for _, _, terms in edits], axis=1))


def _edit(draw: Draw) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The tokens whose logits change [n], and their terms [3, n]."""
    sampling = draw.sampling
    counts_output = sampling.presence_penalty or sampling.frequency_penalty
    biased = np.fromiter(sampling.logit_bias, np.int64)
    seen = np.array(draw.tokens if sampling.repetition_penalty != 1 else (), np.int64)
    output = np.array(draw.tokens[draw.prompt_tokens :] if counts_output else (), np.int64)
    token_ids, slots = np.unique(np.concatenate([biased, seen, output]), return_inverse=True)
    biased_slots, seen_slots, output_slots = np.split(slots, [len(biased), len(biased) + len(seen)])
    counts = np.bincount(output_slots, minlength=len(token_ids))
    terms = np.zeros((3, len(token_ids)))
    terms[0, biased_slots] = list(sampling.logit_bias.values())
    terms[1] = 1
    terms[1, seen_slots] = sampling.repetition_penalty
    terms[2] = counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    return token_ids, terms
