"""Picks each sequence's next token from its row of logits.

The order is bias, penalties, the grammar's mask, temperature, min_p, top_k, top_p. Tokens that tie
with the last one kept are kept too. Logprobs are those of the model's own distribution, before all
of that.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.protocol import Sampling

GREEDY_TEMPERATURE = 1e-5  # anything colder is greedy
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_LOGIT_LIMIT = 1e30  # stands for infinity, with room to subtract and scale in float32
_LOWEST_EXPONENT = (
    -80.0
)  # too light ever to be drawn; exp() is ten times slower where it underflows
_GROUP_TOKENS = 256


class Draw(NamedTuple):
    sampling: Sampling
    tokens: array[int]  # prompt and output so far, so its length is the new token's position
    prompt_tokens: int
    # One bit for each allowed token. Called after the forward pass, during which it is computed.
    allowed: Callable[[], bytes] | None = None


class Sampled(NamedTuple):
    token_id: int
    logprob: float | None
    top: list[tuple[int, float]]


# For a row whose sequence has ended meanwhile.
IGNORED = Draw(Sampling(max_tokens=1, temperature=0), array("I"), 0)


class Samples:
    """One step's draws, which the device may still be making."""

    def __init__(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        self._sampled = sample(logits, draws)
        token_ids = [each.token_id for each in self._sampled]
        self.token_ids = torch.tensor(token_ids, dtype=torch.int64, device=logits.device)

    def result(self) -> list[Sampled]:
        """Waits for the device."""
        return self._sampled


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Sampled]:
    """One token for each row of float32 `logits` [rows, vocab], which are left unchanged."""
    if not draws:
        return []
    scores = _masked(_biased_and_penalised(logits, draws), draws)
    random_rows = [row for row, draw in enumerate(draws) if not _is_greedy(draw.sampling)]
    if len(random_rows) == len(draws):
        chosen = _draw_tokens(scores, draws)
    else:
        chosen = _argmax(scores)
        if random_rows:
            chosen[random_rows] = _draw_tokens(scores[random_rows], [draws[r] for r in random_rows])
    return _with_logprobs(logits, draws, chosen)


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # numpy's is vectorised, torch's is not
        return torch.from_numpy(scores.numpy().argmax(axis=1))
    return scores.argmax(dim=1)


def _finite(scores: Tensor) -> Tensor:
    return scores.nan_to_num(nan=-_LOGIT_LIMIT, neginf=-_LOGIT_LIMIT, posinf=_LOGIT_LIMIT)


def _biased_and_penalised(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    edits = [(row, edit) for row, draw in enumerate(draws) if (edit := _edit(draw)) is not None]
    if not edits:
        return logits
    places = np.concatenate([[np.full_like(ids, row), ids] for row, (ids, _) in edits], axis=1)
    terms = np.concatenate([row_terms for _, (_, row_terms) in edits], axis=1)
    rows, token_ids = torch.from_numpy(places).to(logits.device)
    bias, repetition, cost = torch.from_numpy(terms).to(logits.device)
    values = logits[rows, token_ids].double() + bias
    values = torch.where(values > 0, values / repetition, values * repetition) - cost
    return logits.index_put((rows, token_ids), values.clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT).float())


def _masked(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    masks = {row: bits for row, d in enumerate(draws) if d.allowed and (bits := d.allowed())}
    if not masks:
        return scores
    packed = np.stack([np.frombuffer(bits, np.uint8) for bits in masks.values()])
    allowed = np.unpackbits(packed, axis=1, count=scores.shape[1], bitorder="little").view(bool)
    rows = torch.tensor(list(masks), device=scores.device)
    # An allowed token must outrank the others even if its own score is NaN or infinitely low.
    kept = _finite(scores[rows]).clamp_(min=-_LOGIT_LIMIT / 2)
    kept.masked_fill_(torch.from_numpy(~allowed).to(scores.device), -_LOGIT_LIMIT)
    return scores.index_copy(0, rows, kept)


def _edit(draw: Draw) -> tuple[NDArray[np.int64], NDArray[np.float64]] | None:
    """The tokens whose logits change [n], and their bias, repetition penalty and cost [3, n]."""
    sampling = draw.sampling
    counts_output = sampling.presence_penalty or sampling.frequency_penalty
    repeats = sampling.repetition_penalty != 1
    if not (sampling.logit_bias or counts_output or repeats):
        return None
    biased = np.fromiter(sampling.logit_bias, np.int64)
    seen = np.array(draw.tokens if repeats else (), np.int64)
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


def _draw_tokens(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    samplings = [draw.sampling for draw in draws]
    rows, vocab = scores.shape
    groups = -(-vocab // _GROUP_TOKENS)
    padded = scores.new_empty(rows, groups * _GROUP_TOKENS)
    padded[:, vocab:] = 0
    weights = padded[:, :vocab]  # probabilities, scaled so that a row's largest is 1
    torch.nan_to_num(scores, -_LOGIT_LIMIT, _LOGIT_LIMIT, -_LOGIT_LIMIT, out=weights)
    sharpness = scores.new_tensor([[max(1 / s.temperature, 1e-20)] for s in samplings])
    weights.sub_(weights.amax(dim=1, keepdim=True)).mul_(sharpness)
    weights.clamp_(min=_LOWEST_EXPONENT).exp_()

    cut = [r for r, s in enumerate(samplings) if s.min_p > 0 or s.top_p < 1 or 0 < s.top_k < vocab]
    if weights.is_cpu:
        for row in cut:
            values = weights[row].numpy()
            values *= values >= cutoff_by_selection(values, samplings[row])
    elif cut:
        some = weights[cut]
        weights[cut] = some * (some >= cutoffs_by_sorting(some, [samplings[row] for row in cut]))
    return _race(padded.view(rows, groups, _GROUP_TOKENS), draws)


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
    last_ranks = [[min(s.top_k or vocab, vocab) - 1] for s in samplings]
    min_p, top_p = weights.new_tensor([[[s.min_p], [s.top_p]] for s in samplings]).unbind(dim=1)
    ranked = weights.sort(dim=1, descending=True).values
    floor = torch.maximum(min_p, ranked.gather(1, torch.tensor(last_ranks, device=weights.device)))
    mass = (ranked * (ranked >= floor)).cumsum(dim=1)
    last = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True).clamp_(max=vocab - 1)
    return torch.where(top_p < 1, torch.maximum(floor, ranked.gather(1, last)), floor)


def _race(weights: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Draw a group of `weights` [rows, groups, tokens], then a token in it.

    Each draw is a race: the greatest weight / exponential noise wins. Rounding in the logits
    changes a race only at a near tie, whereas it shifts every boundary of a cumulative sum. Two
    small races need a few hundred random numbers instead of one for each token.
    """
    rows, groups, group_tokens = weights.shape
    noise = np.empty((rows, groups + group_tokens), np.float32)
    for row, draw in enumerate(draws):
        bits = np.random.Philox(key=draw.sampling.seed | len(draw.tokens) << 64)
        # Drawn in float32, one value in 2^23 would be zero and win with any weight.
        noise[row] = np.random.Generator(bits).standard_exponential(noise.shape[1])
    times = torch.from_numpy(noise).to(weights.device).clamp_(min=1e-20)
    group = (weights.sum(dim=2) / times[:, :groups]).argmax(dim=1)
    members = weights[torch.arange(rows, device=weights.device), group]
    return group * group_tokens + (members / times[:, groups:]).argmax(dim=1)


def _with_logprobs(logits: Tensor, draws: Sequence[Draw], chosen: Tensor) -> list[Sampled]:
    results = [Sampled(token_id, None, []) for token_id in chosen.tolist()]
    wanted = {r: n for r, draw in enumerate(draws) if (n := draw.sampling.top_logprobs) is not None}
    if not wanted:
        return results
    rows = list(wanted)
    logprobs = _finite(logits[rows]).log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
    own = logprobs.gather(1, chosen[rows, None])[:, 0].tolist()
    best = logprobs.topk(min(max(wanted.values()), logits.shape[1]), dim=1)
    for row, logprob, token_ids, values in zip(
        rows, own, best.indices.tolist(), best.values.tolist(), strict=True
    ):
        top = list(zip(token_ids, values, strict=True))[: wanted[row]]
        results[row] = Sampled(results[row].token_id, logprob, top)
    return results
