"""One sequence's logit bias, and the token counts that its penalties need.

Each token is counted once, at the first step that sees it. So a step's work and a sequence's memory
are bounded by the vocabulary, however long the prompt or the output is.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrove.protocol import Sampling


class Offsets(NamedTuple):
    """Values to add to some logits. No index is repeated."""

    indices: NDArray[np.int64]
    values: NDArray[np.float32]


class Penalties:
    """Follows `tokens`, the sequence's own array. It allocates nothing before the first step.

    A draft may be rejected, so the methods count it for its row alone.
    """

    def __init__(self, sampling: Sampling, tokens: array[int], prompt_tokens: int) -> None:
        self.sampling = sampling
        self.tokens = tokens
        self.prompt_tokens = prompt_tokens
        # The Triton sampler counts on the device, in this slot.
        self.slot: int | None = None
        self._seen_bits = bytearray()
        self._seen_tokens = 0  # how many of `tokens` are in the bits
        self._counted_tokens = prompt_tokens  # where the counts below end
        self._output_ids = array("q")  # each distinct token of the output
        self._output_counts = array("f")
        self._places: dict[int, int] = {}  # a token's place in those two

    @cached_property
    def biases(self) -> Offsets:
        bias = self.sampling.logit_bias
        return Offsets(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32))

    def seen_bits(self, draft: tuple[int, ...], vocab: int) -> bytearray:
        """One bit for each token of the prompt or the output, lowest bit first. Do not keep it."""
        if not self._seen_bits:
            is_seen = np.zeros(vocab, bool)
            is_seen[np.array(self.tokens)] = True
            self._seen_bits = bytearray(np.packbits(is_seen, bitorder="little").tobytes())
        else:
            _set_bits(self._seen_bits, self.tokens[self._seen_tokens :])
        self._seen_tokens = len(self.tokens)
        if not draft:
            return self._seen_bits
        bits = self._seen_bits.copy()
        _set_bits(bits, draft)
        return bits

    def count_penalties(self, draft: tuple[int, ...]) -> Offsets:
        """The presence and frequency penalties of the tokens in the output."""
        self._count_new_output()
        token_ids, counts = self._output_ids[:], self._output_counts[:]
        for token_id, times in Counter(draft).items():
            if token_id in self._places:
                counts[self._places[token_id]] += times
            else:
                token_ids.append(token_id)
                counts.append(times)
        frequency, presence = self.sampling.frequency_penalty, self.sampling.presence_penalty
        values = np.asarray(counts, np.float32) * np.float32(-frequency) - np.float32(presence)
        return Offsets(np.asarray(token_ids, np.int64), values)

    def _count_new_output(self) -> None:
        for token_id in self.tokens[self._counted_tokens :]:
            if token_id not in self._places:
                self._places[token_id] = len(self._output_ids)
                self._output_ids.append(token_id)
                self._output_counts.append(0)
            self._output_counts[self._places[token_id]] += 1
        self._counted_tokens = len(self.tokens)


def _set_bits(bits: bytearray, token_ids: Iterable[int]) -> None:
    for token_id in token_ids:
        bits[token_id >> 3] |= 1 << (token_id & 7)
