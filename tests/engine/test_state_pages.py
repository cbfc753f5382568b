"""The runner keeps a model's state in the pages that a plan names."""

from functools import cache

import pytest
import torch

from kvgrove.engine import cuda_graphs as graphs
from kvgrove.engine.plan import Plan
from kvgrove.engine.runner import Runner
from kvgrove.errors import StartError
from kvgrove.kernels.page_tables import TableStore
from kvgrove.protocol import EngineSettings
from kvgrove.worker import sizing
from kvgrove.worker.kv_scales import find_formats
from kvgrove_radix.accounting.requests import StateCopy
from tests.models.running import PAGE_TOKENS, Pages, all_logits, load_on, new_pool, random_tokens
from tests.models.twins import FULL, SLIDING, make_twin, save_twin, twin_logits

TOKENS = random_tokens(53)
POOL_PAGES = 200
CHANGES = {
    # Its window layers take three pages for each page of its full attention.
    "gemma3": {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL, SLIDING, SLIDING]},
    "gemma4-small": {},
    "qwen3.5": {},
    "lfm3": {},  # both a window and a recurrent state
}
every_model = pytest.mark.parametrize("name", CHANGES)
both_kernels = pytest.mark.parametrize("kernels", ["reference", "auto"])


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Gives a twin's folder, and transformers' logits for TOKENS."""

    @cache
    def twin(name):
        model = make_twin(name, **CHANGES[name])
        return save_twin(model, tmp_path_factory.mktemp(name)), twin_logits(model, TOKENS)

    return twin


class Stepper:
    def __init__(self, decoder, has_graphs=False):
        self.pool = new_pool(decoder, POOL_PAGES + 1, frees_windows=True)
        self.layout, self.free = self.pool.layout, list(range(POOL_PAGES))
        tables, recorded = TableStore(5, 4, decoder.backend.device), None
        if has_graphs:
            buckets = [graphs.Bucket(4, 4, only_decodes=True), graphs.Bucket(48, 8)]
            parts = decoder, self.pool, tables, lambda work: work, buckets
            recorded = graphs.StepGraphs(*parts, scratch_page=POOL_PAGES)
        self.runner = Runner(decoder, self.pool, PAGE_TOKENS, recorded, tables)

    def pages(self):
        return Pages(self.layout, len(TOKENS), self.free)

    def last_logits(self, *chunks, **copies):
        self.runner.forward(Plan([], list(chunks), **copies))
        return torch.stack([self.runner.copy_logits(row) for row in range(len(chunks))])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@both_kernels
@every_model
def test_chunks_read_only_their_windows_and_their_state(twins, name, kernels):
    folder, expected = twins(name)
    decoder = load_on(folder, kernels)
    assert new_pool(decoder, 1, frees_windows=True).layout.has_state
    long, short = all_logits(decoder, [TOKENS, TOKENS[:20]], 7, frees_windows=True)
    assert_close((long, short), (expected, expected[:20]))


@both_kernels
@every_model
def test_a_snapshot_from_mid_chunk_resumes_in_another_pool(twins, name, kernels):
    folder, expected = twins(name)
    decoder, position = load_on(folder, kernels), 37
    maker, resumer = Stepper(decoder), Stepper(decoder)
    own, snapshot = maker.pages(), maker.pages()
    # Only the blocks 1 and 2 are in the window. They hold later tokens too.
    blocks = slice(maker.layout.block_pages, 3 * maker.layout.block_pages)

    def kv(pages):
        return pages.kv[:3] + pages.windows[blocks]

    chunk = own.chunk(0, TOKENS[:position] + [5] * 9, saves=[(position, snapshot.recurrent)])
    maker.last_logits(chunk, saves=[StateCopy(kv(own), kv(snapshot))])
    exported = maker.pool.memory.gather(kv(snapshot) + snapshot.recurrent)

    restored, resumed = resumer.pages(), resumer.pages()
    load = StateCopy(kv(restored) + restored.recurrent, kv(resumed) + resumed.recurrent)
    resumer.pool.memory.scatter(load.sources, exported)
    drafting = resumed.chunk(position, TOKENS[position:40], draft=[1, 2, 3])
    assert_close(resumer.last_logits(drafting, loads=[load])[0], expected[39])
    assert_close(resumer.last_logits(resumed.chunk(40, TOKENS[40:]))[0], expected[-1])


@both_kernels
@every_model
def test_a_snapshot_has_no_byte_of_its_pages_earlier_owner(twins, name, kernels):
    decoder, exports = load_on(twins(name)[0], kernels), []
    for leftover in (0xFF, 0x11):
        stepper = Stepper(decoder)
        stepper.pool.memory.pages.fill_(leftover)
        own, saved = stepper.pages(), stepper.pages().recurrent
        stepper.last_logits(own.chunk(0, TOKENS[:5], saves=[(2, saved)]))
        used = own.kv[:1] + own.windows[: stepper.layout.block_pages] + own.recurrent + saved
        exports.append(stepper.pool.memory.gather(used).cpu().numpy().tobytes())
    assert exports[0] == exports[1]


@both_kernels
@pytest.mark.parametrize("kv_type", ["fp8", "int8"])
@pytest.mark.parametrize("name", ["gemma3", "lfm3"])
def test_freeing_windows_changes_nothing_in_8_bit_kv(twins, name, kv_type, kernels):
    folder, expected = twins(name)
    decoder = load_on(folder, kernels)
    formats = find_formats(kv_type, folder, decoder)
    [kept], [freed] = (all_logits(decoder, [TOKENS], 30, frees, formats) for frees in (False, True))
    rounding = (kept - expected).norm()
    assert 0 < rounding < expected.norm() * (0.3 if kv_type == "fp8" else 0.05)
    assert (freed - kept).norm() < rounding / 10


@every_model
def test_padded_graphs_decode_from_fixed_buffers(twins, name):
    folder, expected = twins(name)
    stepper = Stepper(load_on(folder, "reference"), has_graphs=True)
    first, second = stepper.pages(), stepper.pages()
    stepper.last_logits(first.chunk(0, TOKENS[:30]))
    for step in range(4):
        positions = 30 + step, step
        chunks = [
            pages.chunk(position, TOKENS[position : position + 1])
            for pages, position in zip((first, second), positions, strict=True)
        ]
        assert_close(stepper.last_logits(*chunks), expected[list(positions)])
    assert stepper.runner.graphs.replays == 5


@every_model
def test_a_graph_runs_a_draft_and_a_save_and_writes_no_other_page(twins, name):
    folder, expected = twins(name)
    decoder, memories = load_on(folder, "reference"), []
    for has_graphs in (False, True):
        stepper = Stepper(decoder, has_graphs)
        first, second, snapshot = stepper.pages(), stepper.pages(), stepper.pages()
        stepper.last_logits(first.chunk(0, TOKENS[:30]))
        drafting = first.chunk(30, TOKENS[30:31], draft=TOKENS[31:32])
        saving = second.chunk(0, TOKENS[:20], saves=[(9, snapshot.recurrent)])
        saving.samples = False
        assert_close(stepper.last_logits(drafting, saving), expected[30:32])
        memories.append(stepper.pool.memory.pages[:POOL_PAGES].view(torch.float32))
    assert stepper.runner.graphs.replays == 2
    torch.testing.assert_close(*memories, atol=1e-4, rtol=0, equal_nan=True)


def test_a_pool_must_hold_one_state_and_limits_the_default_sequences(twins):
    decoder = load_on(twins("qwen3.5")[0], "reference")
    shapes = decoder.kv_shapes(PAGE_TOKENS)
    layout = decoder.page_layout(shapes)
    least_tokens = (layout.recurrent_pages + 1) * PAGE_TOKENS

    def pages_and_sequences(**given):
        settings = EngineSettings(model_folder="", **given)
        pages = sizing.pool_pages(settings, decoder, shapes)
        limits = sizing.limits_in_pool(settings, decoder.backend.device, layout, pages)
        return pages * PAGE_TOKENS, limits.running_sequences

    with pytest.raises(StartError, match=f"needs at least {least_tokens:,}"):
        pages_and_sequences(kv_cache_tokens=least_tokens - 1)
    assert pages_and_sequences(kv_cache_tokens=least_tokens) == (least_tokens, 1)
    assert pages_and_sequences(kv_cache_tokens=20 * least_tokens)[1] <= 10
    assert pages_and_sequences(kv_cache_tokens=least_tokens, max_num_seqs=7)[1] == 7
    assert pages_and_sequences()[1] == 64
