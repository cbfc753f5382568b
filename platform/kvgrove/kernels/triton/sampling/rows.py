"""What the sampler's kernels share: a row's entry in the step's table, its scores and its weights.

A *score* is a logit after the bias, the penalties and the mask. A *weight* is a probability,
scaled so that the row's largest is 1. A *group* is 256 consecutive tokens, and a *block* is the
groups that one program reads when a row is spread over the device.
"""

import triton
import triton.language as tl

from kvgrove.kernels import sampling
from kvgrove.kernels.sampling import Column, Edit

SEED = tl.constexpr(Column.SEED.value)
INVERSE_TEMPERATURE = tl.constexpr(Column.INVERSE_TEMPERATURE.value)
MIN_P = tl.constexpr(Column.MIN_P.value)
TOP_P = tl.constexpr(Column.TOP_P.value)
REPETITION_PENALTY = tl.constexpr(Column.REPETITION_PENALTY.value)
FREQUENCY_PENALTY = tl.constexpr(Column.FREQUENCY_PENALTY.value)
PRESENCE_PENALTY = tl.constexpr(Column.PRESENCE_PENALTY.value)
TOP_K = tl.constexpr(Column.TOP_K.value)
EDITS = tl.constexpr(Column.EDITS.value)
LOGPROBS = tl.constexpr(Column.LOGPROBS.value)
POSITION = tl.constexpr(Column.POSITION.value)
RECORD = tl.constexpr(Column.RECORD.value)
SLOT = tl.constexpr(Column.SLOT.value)
CLEARS_SLOT = tl.constexpr(Column.CLEARS_SLOT.value)
MASK = tl.constexpr(Column.MASK.value)
DRAFT = tl.constexpr(Column.DRAFT.value)
NEW_OUTPUT = tl.constexpr(Column.NEW_OUTPUT.value)
PROMPT = tl.constexpr(Column.PROMPT.value)
BIASES = tl.constexpr(Column.BIASES.value)
ROW_WORDS = tl.constexpr(sampling.ROW_WORDS)

HAS_BIAS = tl.constexpr(Edit.BIAS.value)
HAS_REPETITION = tl.constexpr(Edit.REPETITION.value)
HAS_COUNTS = tl.constexpr(Edit.COUNTS.value)

LOGIT_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
LOWEST_EXPONENT = tl.constexpr(sampling.LOWEST_EXPONENT)
INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)  # float32's

GROUP_TOKENS = tl.constexpr(sampling.GROUP_TOKENS)
BLOCK_GROUPS = tl.constexpr(16)
BLOCK_TOKENS = tl.constexpr(BLOCK_GROUPS.value * GROUP_TOKENS.value)

# A row's summaries are four arrays with an entry for each group: the highest score and the sum of
# the weights relative to it, then the same for the model's own logits at a temperature of 1.
SUMMARIES = tl.constexpr(4)


@triton.jit  # type: ignore[untyped-decorator]
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit  # type: ignore[untyped-decorator]
def scores_of(
    logits: tl.tensor, edited: tl.tensor, request: tl.tensor, row: tl.tensor, vocab: tl.tensor
) -> tl.tensor:
    """Where a row's scores are, before `ordered`. Only an edited row has a copy of its own."""
    if (tl.load(request + EDITS) | tl.load(request + MASK + 1)) != 0:
        first = edited + row * vocab
    else:
        first = logits + row * vocab
    return first


@triton.jit  # type: ignore[untyped-decorator]
def ordered(scores: tl.tensor, is_greedy: tl.tensor) -> tl.tensor:
    """The scores without NaN, and with no infinity that would be subtracted.

    For a greedy row, NaN ranks above infinity, as it does in torch's argmax.
    """
    limit = tl.where(is_greedy, LARGEST, LOGIT_LIMIT)
    finite = tl.where(tl.abs(scores) == INFINITY, tl.where(scores > 0, limit, -limit), scores)
    return tl.where(scores != scores, tl.where(is_greedy, INFINITY, -LOGIT_LIMIT), finite)


@triton.jit  # type: ignore[untyped-decorator]
def weigh(
    scores: tl.tensor, is_real: tl.tensor, best: tl.tensor, inverse_temperature: tl.tensor
) -> tl.tensor:
    """The weights of `ordered` scores relative to the best. Padding gets the lowest weight."""
    gaps = tl.where(is_real, scores - best, -LOGIT_LIMIT)
    return tl.exp(tl.maximum(gaps * inverse_temperature, LOWEST_EXPONENT))
