"""The step-time model on a simulated machine, where reading all the experts takes 0.8 s."""

import pytest

from kvgrove.engine.plan import Chunk, page_table
from kvgrove.engine.scheduling.pacing import Pacer

EXPERT_SHARE = 1 / 16


def true_seconds(tokens):
    return 0.02 + 0.002 * tokens + 0.8 * (1 - (1 - EXPERT_SHARE) ** tokens)


def trained(expert_share):
    pacer, now = Pacer(0.25, 512, expert_share), 0.0
    for decodes, prompt_tokens in [(1, 0), (4, 0), (2, 500), (8, 0), (0, 90), (1, 0), (3, 20)] * 6:
        lengths = [1] * decodes + [prompt_tokens] * (prompt_tokens > 0)
        pacer.began([Chunk(0, 0, [0] * each, page_table([0]), True) for each in lengths], now)
        now += true_seconds(sum(lengths))
        pacer.ended(now)
    return pacer


def test_it_learns_that_the_first_tokens_cost_most():
    pacer = trained(EXPERT_SHARE)
    for rows in (1, 6, 32, 200):
        assert pacer.decode_seconds(rows, 0) == pytest.approx(true_seconds(rows), rel=0.1)
    assert pacer.draft_seconds(1, 0) == pytest.approx(true_seconds(2) - true_seconds(1), rel=0.1)
    assert pacer.draft_seconds(200, 0) == pytest.approx(0.002, rel=0.15)


def test_a_model_without_the_term_could_not():
    assert trained(0.0).decode_seconds(32, 0) < 0.6 * true_seconds(32)
