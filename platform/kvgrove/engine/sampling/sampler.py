"""Picks each sequence's next token from its row of logits, with torch.

The order is bias, penalties, the grammar's mask, temperature, min_p, top_k, top_p. Tokens that tie
with the last one kept are kept too. Logprobs are those of the model's own distribution, before all
of that. This file defines the results, and `triton_sampler.py` gives the same ones.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.engine.sampling.inputs import (
    Edits,
    Masks,
    RandomRows,
    Repetitions,
    Sampled,
    SamplingRow,
    SamplingTable,
)
from kvgrove.engine.sampling.noise import exponential_noise
from kvgrove.engine.sampling.penalties import Offsets
from kvgrove.kernels.sampling import GROUP_TOKENS, LOGIT_LIMIT, LOWEST_EXPONENT, LOWEST_LOGPROB
from kvgrove.kernels.transfers import Download, upload
from kvgrove.protocol import Sampling


class Samples:
    """A token for each row, and the logprobs that rows asked for, on their way to the host."""

    def __init__(
        self,
        token_ids: Tensor,
        top_logprobs: dict[int, int] | None = None,
        records: Tensor | None = None,
    ) -> None:
        """`records` has a row for each entry of `top_logprobs`, which `wanted_logprobs` gives.

        A record is the token's logprob, the likeliest tokens, and their logprobs. It is in float64,
        which holds a token id exactly.
        """
        self.token_ids = token_ids  # int64, on the device
        self._top_logprobs = top_logprobs or {}
        self._records = None if records is None else Download(records)
        self._tokens = Download(token_ids)

    def result(self) -> list[Sampled]:
        """Waits for the device."""
        results = list(map(Sampled, self._tokens.result().tolist()))
        if self._records is None:
            return results
        records = self._records.result()
        token_ids, logprobs = np.split(records[:, 1:], 2, axis=1)
        for (row, count), own, best_ids, best in zip(
            self._top_logprobs.items(),
            records[:, 0].tolist(),
            token_ids.astype(np.int64).tolist(),
            logprobs.tolist(),
            strict=True,
        ):
            top = list(zip(best_ids[:count], best, strict=False))
            results[row] = Sampled(results[row].token_id, own, top)
        return results


# Takes float32 logits [rows, vocab], which it leaves unchanged. It only launches the work.
Sampler = Callable[[Tensor, Sequence[SamplingRow]], Samples]


def sample_with_torch(logits: Tensor, requests: Sequence[SamplingRow]) -> Samples:
    """A `Sampler` for any device."""
    table = SamplingTable(requests, logits.shape[-1])
    token_ids = _choose(logits, table)
    if not table.top_logprobs:
        return Samples(token_ids)
    return Samples(token_ids, table.top_logprobs, _logprobs(logits, table.top_logprobs, token_ids))


def _choose(logits: Tensor, table: SamplingTable) -> Tensor:
    if not table.rows:
        return logits.new_empty(0, dtype=torch.int64)
    scores = logits if table.edits is None else _biased_and_penalised(logits, table.edits)
    if table.masks is not None:
        scores = _masked(scores, table.masks)
    if (random := table.random) is None:
        return _argmax(scores)
    if len(random.rows) == table.rows:
        return _sample_tokens(scores, random)
    rows = upload(random.rows, scores.device)
    return _argmax(scores).index_copy_(
        0, rows, _sample_tokens(scores.index_select(0, rows), random)
    )


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # numpy's is vectorised, torch's is not
        return torch.from_numpy(scores.numpy().argmax(axis=1))
    return scores.argmax(dim=1)


def _finite(scores: Tensor) -> Tensor:
    return scores.nan_to_num(nan=-LOGIT_LIMIT, neginf=-LOGIT_LIMIT, posinf=LOGIT_LIMIT)


def _biased_and_penalised(logits: Tensor, edits: Edits) -> Tensor:
    scores = logits.clone(memory_format=torch.contiguous_format)
    if edits.biases is not None:
        _add(scores, edits.biases)
    if edits.repetitions is not None:
        penalise = penalise_row_by_row if scores.is_cpu else penalise_all_rows
        penalise(scores, edits.repetitions)
    if edits.count_penalties is not None:
        _add(scores, edits.count_penalties)
    return scores


def _add(scores: Tensor, offsets: Offsets) -> None:
    indices, values = upload(offsets.indices, scores.device), upload(offsets.values, scores.device)
    scores.view(-1).index_add_(0, indices, values)


def penalise_row_by_row(scores: Tensor, repetitions: Repetitions) -> None:
    """Apply the repetition penalty in place, on a CPU.

    No operation branches on a score or a bit, so a row costs the same however much it has seen.
    """
    all_scores = scores.numpy()
    bits_of_byte = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
    with np.errstate(over="ignore", invalid="ignore"):
        for row, bits, penalty in zip(*repetitions, strict=True):
            row_scores = all_scores[row]
            factors_of_byte = np.where(bits_of_byte, penalty, np.float32(1))
            factors = factors_of_byte.take(bits, axis=0).ravel()[: len(row_scores)]
            # A positive score is divided and a negative one multiplied: above 1, the lower result.
            choose = np.minimum if penalty > 1 else np.maximum
            choose(row_scores / factors, row_scores * factors, out=row_scores)


def penalise_all_rows(scores: Tensor, repetitions: Repetitions) -> None:
    """The same for all rows at once, without a wait for the device."""
    rows = upload(repetitions.rows, scores.device)
    is_seen = unpack_bits(upload(repetitions.seen_bits, scores.device))[:, : scores.shape[1]] == 1
    penalties = torch.where(is_seen, upload(repetitions.penalties, scores.device)[:, None], 1.0)
    some = scores.index_select(0, rows)
    scores.index_copy_(0, rows, torch.where(some > 0, some / penalties, some * penalties))


def _masked(scores: Tensor, masks: Masks) -> Tensor:
    rows, bits = upload(masks.rows, scores.device), upload(masks.bits, scores.device)
    if scores.is_cpu:  # numpy's is ten times quicker
        allowed = torch.from_numpy(np.unpackbits(masks.bits, axis=1, bitorder="little"))
    else:
        allowed = unpack_bits(bits)
    # An allowed token must outrank the others even if its own score is NaN or infinitely low.
    kept = _finite(scores.index_select(0, rows)).clamp_(min=-LOGIT_LIMIT / 2)
    kept.masked_fill_(allowed[:, : scores.shape[1]] == 0, -LOGIT_LIMIT)
    return scores.index_copy(0, rows, kept)


def unpack_bits(bits: Tensor) -> Tensor:
    """[rows, n] bytes -> [rows, 8 n] zeros and ones, lowest bit first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits[:, :, None] >> shifts).bitwise_and_(1).flatten(1)


def _sample_tokens(scores: Tensor, random: RandomRows) -> Tensor:
    rows, vocab = scores.shape
    groups = -(-vocab // GROUP_TOKENS)
    padded = scores.new_empty(rows, groups * GROUP_TOKENS)
    padded[:, vocab:].zero_()
    weights = padded[:, :vocab]  # probabilities, scaled so that a row's largest is 1
    torch.nan_to_num(scores, -LOGIT_LIMIT, LOGIT_LIMIT, -LOGIT_LIMIT, out=weights)
    inverse_temperatures = upload(random.inverse_temperatures, scores.device)[:, None]
    weights.sub_(weights.amax(dim=1, keepdim=True)).mul_(inverse_temperatures)
    weights.clamp_(min=LOWEST_EXPONENT).exp_()

    if weights.is_cpu:
        for row, sampling in random.truncated.items():
            values = weights[row].numpy()
            values *= values >= cutoff_by_selection(values, sampling)
    elif random.truncated:
        truncated = upload(np.fromiter(random.truncated, np.int64), scores.device)
        some = weights.index_select(0, truncated)
        cutoffs = cutoffs_by_sorting(some, list(random.truncated.values()))
        weights.index_copy_(0, truncated, some.mul_(some >= cutoffs))
    return _race(padded.view(rows, groups, GROUP_TOKENS), upload(random.keys, scores.device))


def cutoff_by_selection(weights: NDArray[np.float32], sampling: Sampling) -> float:
    """The least weight that a row keeps. Only tokens that could be in the nucleus are sorted."""
    floor = sampling.min_p
    if 0 < sampling.top_k < len(weights):
        floor = max(floor, float(np.partition(weights, -sampling.top_k)[-sampling.top_k]))
    if sampling.top_p >= 1:
        return floor
    if floor > 0:
        weights = weights[weights >= floor]
    total = float(weights.sum())
    # All the tokens below this bound together weigh less than what top_p leaves out.
    bound = min(1.0, (1 - sampling.top_p) * total / len(weights))
    ranked = np.sort(weights[weights >= bound])[::-1]
    last = np.searchsorted(ranked.cumsum(dtype=np.float64), sampling.top_p * total)
    return float(ranked[min(int(last), len(ranked) - 1)])


def cutoffs_by_sorting(weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The same for all rows at once [rows, 1], without a wait for the device."""
    vocab = weights.shape[1]
    last_ranks = np.array([min(s.top_k or vocab, vocab) - 1 for s in samplings], np.int64)
    shares = np.array([[s.min_p for s in samplings], [s.top_p for s in samplings]], np.float32)
    min_p, top_p = upload(shares, weights.device)[:, :, None]
    ranked = weights.sort(dim=1, descending=True).values
    floor = torch.maximum(min_p, ranked.gather(1, upload(last_ranks, weights.device)[:, None]))
    mass = (ranked * (ranked >= floor)).cumsum(dim=1)
    last = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True).clamp_(max=vocab - 1)
    return torch.where(top_p < 1, torch.maximum(floor, ranked.gather(1, last)), floor)


def _race(weights: Tensor, keys: Tensor) -> Tensor:
    """Sample a group of `weights` [rows, groups, tokens], then a token in it.

    Each is a race: the greatest weight / exponential noise wins. Rounding in the logits
    changes a race only at a near tie, whereas it shifts every boundary of a cumulative sum. Two
    small races need a few hundred random numbers instead of one for each token.
    """
    rows, groups, group_tokens = weights.shape
    times = exponential_noise(keys, groups + group_tokens)
    group = (weights.sum(dim=2) / times[:, :groups]).argmax(dim=1)
    members = weights[torch.arange(rows, device=weights.device), group]
    return group * group_tokens + (members / times[:, groups:]).argmax(dim=1)


def _logprobs(logits: Tensor, wanted: dict[int, int], chosen: Tensor) -> Tensor:
    """The records that `Samples` takes."""
    rows = upload(np.fromiter(wanted, np.int64), logits.device)
    logprobs = _finite(logits.index_select(0, rows)).log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
    own = logprobs.gather(1, chosen.index_select(0, rows)[:, None])
    best = logprobs.topk(min(max(wanted.values()), logits.shape[1]), dim=1)
    return torch.cat([own.double(), best.indices.double(), best.values.double()], dim=1)
