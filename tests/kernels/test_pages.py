"""The layout of the pool's pages, and what is done to whole pages."""

import random

import pytest
import torch

from kvgrove.kernels.cpu.memory import HUGE_PAGE_BYTES, MappedPages
from kvgrove.kernels.ops import StateUnits
from kvgrove.kernels.page_layout import GroupSize, lay_out
from kvgrove.kernels.page_memory import PageMemory

# A page of 16 tokens in one layer, at 16 bits.
GEMMA_4_31B = [GroupSize(50, 2 * 16 * 256 * 32, 1024), GroupSize(10, 2 * 4 * 512 * 32, None)]


def test_gemma_4_holds_eight_times_the_long_conversations():
    kept, freed = (lay_out(16, GEMMA_4_31B, (), context) for context in (0, 2**18))
    assert (kept.state_size(), freed.block_pages) == (None, 10)
    pages = 32768 // 16
    freed_bytes = (pages + freed.state_size().snapshot_pages(32768)) * freed.page_bytes
    assert pages * kept.page_bytes // freed_bytes == 8


@pytest.mark.parametrize(
    ("groups", "context", "window"),
    [(GEMMA_4_31B, 4096, 1024), (GEMMA_4_31B, 4095, 0), (GEMMA_4_31B[:1], 2**18, 0)],
)
def test_only_short_windows_beside_full_attention_are_freed(groups, context, window):
    assert lay_out(16, groups, (), context).window_tokens == window


def test_a_state_of_qwen3_5_27b_wastes_less_than_a_page():
    states = [StateUnits(160, 3 * 64), StateUnits(48, 128 * 128)] * 48
    layout = lay_out(16, [GroupSize(16, 2 * 4 * 256 * 32, None)], states)
    state_bytes = sum(4 * units * floats for units, floats in states)
    assert layout.recurrent_pages == -(-state_bytes // layout.page_bytes) == 150


@pytest.mark.parametrize("seed", range(20))
def test_every_layer_and_unit_has_bytes_of_its_own(seed):
    rng = random.Random(seed)
    windows = [None, *rng.choices([None, 8, 20, 900], k=3)]
    groups = [GroupSize(rng.randint(1, 9), 4 * rng.randint(1, 60), each) for each in windows]
    states = [StateUnits(rng.randint(1, 9), rng.randint(1, 200)) for _ in range(5)]
    layout = lay_out(16, groups, states, 1000)

    uses = torch.zeros(1 + layout.block_pages, layout.page_bytes)
    for index, (layers, layer_bytes, window) in enumerate(groups):
        for layer in range(layers):
            pool, nth = layout.pool_of(index, layer)
            place = layout.pools[pool]
            assert (place.column is None) == (window in (None, 900))
            start = place.start_byte + nth * layer_bytes
            assert start + layer_bytes <= place.stop_byte <= layout.page_bytes
            uses[-1 if place.column is None else place.column, start : start + layer_bytes] += 1
    assert uses.max() == 1

    uses = torch.zeros(layout.recurrent_pages, layout.page_bytes // 4)
    for (units, floats), place in zip(states, layout.states, strict=True):
        for unit in range(units):
            column, nth = divmod(place.first_unit + unit, place.units_per_page)
            uses[column].narrow(0, nth * floats, floats).add_(1)
    for (start, stop), columns in layout.state_gaps().items():
        uses[columns, start:stop] += 1
    assert uses.eq(1).all()


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("targets", [[3, 4], [1, 0], [1, 2]], ids=["apart", "swap", "chain"])
def test_pages_are_copied_all_at_once(is_mapped, targets):
    size = 5, 2**17
    memory = MappedPages(*size) if is_mapped else PageMemory(torch.empty(size, dtype=torch.uint8))
    memory.pages.copy_(torch.arange(1, 6)[:, None])
    expected = memory.pages.clone()
    expected[targets] = expected[[0, 1]]
    expected[4, 8:20] = 0
    memory.copy([0, 1], targets)
    memory.clear([4], 2, 5)
    assert torch.equal(memory.gather(range(5)), expected)


def test_preparing_takes_bounded_steps_stops_at_the_end_and_changes_no_byte():
    memory = MappedPages(5, HUGE_PAGE_BYTES // 2 - 4)
    memory.pages.fill_(7)

    def steps_to(pages):
        return sum(1 for _ in iter(lambda: memory.prepare(pages), False))

    assert [steps_to(pages) for pages in (0, 3, 1, 2**40)] == [0, 2, 0, 1]
    assert memory.pages.eq(7).all()
