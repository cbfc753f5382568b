"""The adaptive policy against LRU on the Mooncake conversation trace."""

import time

import pytest

from kvgrove.simulation.replay import Traffic, replay
from kvgrove.simulation.traces.lines import numbered_lines
from kvgrove.simulation.traces.mooncake import read_mooncake
from kvgrove_radix.rules import Rules
from tests.acceptance.test_what_if import MOONCAKE

pytestmark = pytest.mark.acceptance

GAINS = {1_024_000: 1.8, 2_560_000: 1.4, 5_120_000: 1.0, 10_240_000: 1.0}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("capacity", GAINS)
def test_it_beats_lru_on_the_mooncake_trace(shared_data, capacity):
    with (shared_data / "mooncake" / "conversation_trace.jsonl").open("rb") as file:
        trace = read_mooncake(numbered_lines(file), block_tokens=512)
    before = time.process_time()
    hit_rate = replay(Traffic.of(trace), capacity, Rules("adaptive")).hit_rate
    print(f"{capacity:,}: {hit_rate:.2%} in {time.process_time() - before:.1f} CPU seconds")
    assert hit_rate >= GAINS[capacity] * MOONCAKE[capacity]["lru"]
