"""The shares' random traffic is too short to win trust for the learnt order, so it is forced."""

import random
from collections import Counter

import pytest

from kvgrove_radix.policies import POLICIES
from kvgrove_radix.policies.adaptive.contest import Verdict
from kvgrove_radix.policies.adaptive.ranking import Ranking
from tests.engine import test_shares


@pytest.mark.parametrize("page_tokens", [1, 4])
def test_reserves_caps_and_pins_hold_under_the_learnt_order(page_tokens, monkeypatch):
    seen, rng, least = Counter(), random.Random(0), Ranking.least

    def mostly_trust(verdict, extra_hits):
        verdict.trusts_learning = rng.random() < 0.9

    def counted(ranking):
        chosen = least(ranking)
        seen[type(chosen).__name__] += 1
        return chosen

    monkeypatch.setattr(Verdict, "count", mostly_trust)
    monkeypatch.setattr(Ranking, "least", counted)
    monkeypatch.setattr(test_shares, "POLICIES", ["adaptive"] * 15 + list(POLICIES))
    for seed in range(10):
        test_shares.Traffic(seed, page_tokens, seen).run()
    assert seen["Node"] > 50, "the learnt order chose too few of the real victims"
