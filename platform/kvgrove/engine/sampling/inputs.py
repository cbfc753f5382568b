"""The host's side of sampling: what each row asks for, and the same as arrays."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvgrove.engine.sampling.noise import stream_keys
from kvgrove.engine.sampling.penalties import Offsets, Penalties
from kvgrove.kernels.sampling import edits_of, pack_row
from kvgrove.protocol import Sampling

GREEDY_TEMPERATURE = 1e-5  # anything colder is greedy

Rows = NDArray[np.int64]


class SamplingRow(Struct):
    """What one row of logits asks of the sampler. A sequence reuses one as `tokens` grows."""

    sampling: Sampling
    tokens: array[int]  # prompt and output so far. Tokens are only ever appended
    prompt_tokens: int
    allowed: bytes = b""  # one bit for each token that a grammar allows
    draft: tuple[int, ...] = ()  # between `tokens` and the new token
    # The rest is derived from `sampling`.
    penalties: Penalties | None = None  # if it has a penalty or a bias
    inverse_temperature: float = 0.0  # 0 if it is greedy
    truncates: bool = False  # by top_k, top_p or min_p
    is_plain: bool = True  # it asks for nothing but a temperature
    packed: bytes = b""  # its row in the Triton sampler's table

    def __post_init__(self) -> None:
        sampling = self.sampling
        is_greedy = (
            sampling.temperature < GREEDY_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0
        )
        self.inverse_temperature = 0.0 if is_greedy else max(1 / sampling.temperature, 1e-20)
        self.truncates = not is_greedy and (
            sampling.min_p > 0 or sampling.top_p < 1 or sampling.top_k > 0
        )
        if edits_of(sampling):
            self.penalties = Penalties(sampling, self.tokens, self.prompt_tokens)
        changes_scores = self.truncates or self.penalties or self.allowed
        self.is_plain = not changes_scores and sampling.top_logprobs is None
        self.packed = pack_row(sampling, self.inverse_temperature)

    def following(self, draft: tuple[int, ...], allowed: bytes) -> SamplingRow:
        """The row for the token behind `draft`, under a mask. It shares this row's `penalties`."""
        row = copy(self)
        row.draft = draft
        row.allowed = allowed
        row.is_plain = self.is_plain and not allowed
        return row


class Sampled(Struct, gc=False):
    token_id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


# For a row whose token nobody takes.
IGNORED = SamplingRow(Sampling(max_tokens=1, temperature=0), array("I"), 0)


class Repetitions(NamedTuple):
    """The rows that have a repetition penalty."""

    rows: Rows
    seen_bits: NDArray[np.uint8]  # [rows, vocab / 8], lowest bit first
    penalties: NDArray[np.float32]


class Edits(NamedTuple):
    """Changes to the logits, in their order. An offset's index is `row * vocab + token`."""

    biases: Offsets | None
    repetitions: Repetitions | None
    count_penalties: Offsets | None  # presence and frequency


class Masks(NamedTuple):
    rows: Rows
    bits: NDArray[np.uint8]  # [rows, vocab / 8], lowest bit first


class RandomRows(NamedTuple):
    """The rows that are not greedy."""

    rows: Rows
    inverse_temperatures: NDArray[np.float32]
    keys: NDArray[np.int64]  # of their noise
    truncated: dict[int, Sampling]  # those with top_k, top_p or min_p, by their place in `rows`


class SamplingTable:
    """A step's rows, as arrays. It keeps nothing that changes when a sequence grows."""

    def __init__(self, requests: Sequence[SamplingRow], vocab: int) -> None:
        self.rows = len(requests)
        others = {row: request for row, request in enumerate(requests) if not request.is_plain}
        self.edits = _edits(others, vocab)
        self.masks = _masks(
            {row: each.allowed for row, each in others.items() if each.allowed}, vocab
        )
        self.random = _random_rows(requests)
        self.top_logprobs = wanted_logprobs(others)


def wanted_logprobs(requests: dict[int, SamplingRow]) -> dict[int, int]:
    """How many alternatives each row asks for, of the rows that want logprobs."""
    return {
        row: count
        for row, request in requests.items()
        if (count := request.sampling.top_logprobs) is not None
    }


def _random_rows(requests: Sequence[SamplingRow]) -> RandomRows | None:
    inverse_temperatures = np.array(
        [request.inverse_temperature for request in requests], np.float32
    )
    if not len(rows := inverse_temperatures.nonzero()[0]):
        return None
    requests = [request for request in requests if request.inverse_temperature]
    positions = [len(each.tokens) + len(each.draft) for each in requests]
    keys = stream_keys([each.sampling.seed for each in requests], positions)
    truncated = {
        place: request.sampling for place, request in enumerate(requests) if request.truncates
    }
    return RandomRows(rows, inverse_temperatures[rows], keys, truncated)


def _masks(allowed: dict[int, bytes], vocab: int) -> Masks | None:
    if not allowed:
        return None
    width = -(-vocab // 8)
    bits = bytearray().join(each[:width].ljust(width, b"\0") for each in allowed.values())
    return Masks(np.fromiter(allowed, np.int64), np.frombuffer(bits, np.uint8).reshape(-1, width))


def _edits(requests: dict[int, SamplingRow], vocab: int) -> Edits | None:
    biases: dict[int, Offsets] = {}
    seen_bits: dict[int, bytearray] = {}
    count_penalties: dict[int, Offsets] = {}
    for row, request in requests.items():
        if (penalties := request.penalties) is None:
            continue
        sampling = request.sampling
        if sampling.logit_bias:
            biases[row] = penalties.biases
        if sampling.repetition_penalty != 1:
            seen_bits[row] = penalties.seen_bits(request.draft, vocab)
        if sampling.presence_penalty or sampling.frequency_penalty:
            count_penalties[row] = penalties.count_penalties(request.draft)
    if not (biases or seen_bits or count_penalties):
        return None
    repetitions = _repetitions(seen_bits, requests)
    return Edits(_joined(biases, vocab), repetitions, _joined(count_penalties, vocab))


def _repetitions(
    seen_bits: dict[int, bytearray], requests: dict[int, SamplingRow]
) -> Repetitions | None:
    if not seen_bits:
        return None
    bits = np.frombuffer(bytearray().join(seen_bits.values()), np.uint8)
    penalties = np.array([requests[row].sampling.repetition_penalty for row in seen_bits])
    return Repetitions(
        np.fromiter(seen_bits, np.int64),
        bits.reshape(len(seen_bits), -1),
        penalties.clip(1e-30, 1e30).astype(np.float32),
    )


def _joined(by_row: dict[int, Offsets], vocab: int) -> Offsets | None:
    if not by_row:
        return None
    indices = np.concatenate([each.indices + row * vocab for row, each in by_row.items()])
    return Offsets(indices, np.concatenate([each.values for each in by_row.values()]))
