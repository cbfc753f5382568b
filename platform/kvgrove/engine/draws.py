"""The host's side of sampling: what each row asks for, as arrays, and what it gets."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvgrove.engine.noise import stream_keys
from kvgrove.protocol import Sampling

GREEDY_TEMPERATURE = 1e-5  # anything colder is greedy

Rows = NDArray[np.int64]


class Draw(NamedTuple):
    sampling: Sampling
    tokens: array[int]  # prompt and output so far, so its length is the new token's position
    prompt_tokens: int
    allowed: bytes = b""  # one bit for each token that a grammar allows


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
    sharpness: NDArray[np.float32]  # 1 / temperature
    keys: NDArray[np.int64]  # of their noise
    cuts: dict[int, Sampling]  # those with top_k, top_p or min_p, by their place in `rows`


class DrawTable:
    """A step's draws. It keeps nothing that changes when a sequence grows."""

    def __init__(self, draws: Sequence[Draw], vocab: int) -> None:
        self.rows = len(draws)
        self.edits = _edits(draws)
        self.masks = _masks(draws, vocab)
        self.chance = _chance(draws, vocab)
        self.top_logprobs = {
            row: count
            for row, draw in enumerate(draws)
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


def _chance(draws: Sequence[Draw], vocab: int) -> Chance | None:
    rows = [
        row
        for row, draw in enumerate(draws)
        if (s := draw.sampling).temperature >= GREEDY_TEMPERATURE and s.top_k != 1 and s.top_p != 0
    ]
    if not rows:
        return None
    samplings = [draws[row].sampling for row in rows]
    temperatures = np.array([s.temperature for s in samplings], np.float64)
    return Chance(
        np.array(rows, np.int64),
        np.maximum(1 / temperatures, 1e-20).astype(np.float32),
        stream_keys([s.seed for s in samplings], [len(draws[row].tokens) for row in rows]),
        {
            place: s
            for place, s in enumerate(samplings)
            if s.min_p > 0 or s.top_p < 1 or 0 < s.top_k < vocab
        },
    )


def _masks(draws: Sequence[Draw], vocab: int) -> Masks | None:
    if not (rows := [row for row, draw in enumerate(draws) if draw.allowed]):
        return None
    width = -(-vocab // 8)
    bits = bytearray().join(draws[row].allowed[:width].ljust(width, b"\0") for row in rows)
    return Masks(np.array(rows, np.int64), np.frombuffer(bits, np.uint8).reshape(-1, width))


def _edits(draws: Sequence[Draw]) -> Edits | None:
    edits = [
        (row, *_edit(draw))
        for row, draw in enumerate(draws)
        if (s := draw.sampling).logit_bias
        or s.presence_penalty
        or s.frequency_penalty
        or s.repetition_penalty != 1
    ]
    if not edits:
        return None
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
