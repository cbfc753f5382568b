"""What the torch sampler and the Triton sampler agree on, and the table that the kernels read."""

import struct
from enum import IntEnum, IntFlag, auto

from kvgrove.protocol import Sampling

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
LOGIT_LIMIT = 1e30  # stands for infinity, with room to subtract and scale in float32
# Too light ever to be sampled; exp() is ten times slower where it underflows.
LOWEST_EXPONENT = -80.0
GROUP_TOKENS = 256  # one race picks a group of consecutive tokens, and a second picks a member

# SplitMix64's constants. torch multiplies only signed words, which wrap to the same bits.
NOISE_STRIDE = 0x9E3779B97F4A7C15 - 2**64
NOISE_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Edit(IntFlag):
    """What changes a row's logits, from the state of its sequence."""

    BIAS = auto()
    REPETITION = auto()
    COUNTS = auto()  # the presence and frequency penalties


class Column(IntEnum):
    """The 32-bit words of a row in a step's table.

    A column that names a list holds where it starts, in words from the table's start, and the next
    column holds its length. The lists follow the table in the same buffer.
    """

    # Fixed for a sequence, and written by `pack_row`.
    SEED = 0  # two words, the low one first
    INVERSE_TEMPERATURE = 2  # float, as are the next five
    MIN_P = 3
    TOP_P = 4
    REPETITION_PENALTY = 5
    FREQUENCY_PENALTY = 6
    PRESENCE_PENALTY = 7
    TOP_K = 8
    EDITS = 9
    LOGPROBS = 10  # the chosen token's and the alternatives'
    # Set at each step.
    POSITION = 11
    RECORD = 12  # which of the step's records takes its logprobs
    SLOT = 13  # of its sequence's counts and biases
    CLEARS_SLOT = 14  # the slot has just passed to this sequence
    MASK = 15  # list of words, with one bit a token. Tokens past its end are not allowed
    DRAFT = 17  # list of tokens, which count for this row alone
    NEW_OUTPUT = 19  # list of tokens that the slot has yet to count
    PROMPT = 21  # list of tokens, when the slot is cleared
    BIASES = 23  # list of tokens and then as many floats, when the slot is cleared


ROW_WORDS = 25
_ROW = struct.Struct(f"=Q6f3i{4 * (ROW_WORDS - Column.POSITION)}x")


def edits_of(sampling: Sampling) -> int:
    edits = 0
    if sampling.logit_bias:
        edits |= Edit.BIAS.value
    if sampling.repetition_penalty != 1:
        edits |= Edit.REPETITION.value
    if sampling.presence_penalty or sampling.frequency_penalty:
        edits |= Edit.COUNTS.value
    return edits


def pack_row(sampling: Sampling, inverse_temperature: float) -> bytes:
    """A row of the table, with zeros in the columns that are set at each step."""
    return _ROW.pack(
        sampling.seed,
        inverse_temperature,
        sampling.min_p,
        sampling.top_p,
        min(max(sampling.repetition_penalty, 1e-30), 1e30),
        sampling.frequency_penalty,
        sampling.presence_penalty,
        min(max(sampling.top_k, 0), 2**31 - 1),
        edits_of(sampling),
        0 if sampling.top_logprobs is None else 1 + sampling.top_logprobs,
    )
