"""Each family's twin against transformers, in float32."""

from functools import cache

import numpy as np
import pytest
import torch

from kvgrove.kernels.interface import Batch
from tests.models.running import PAGE_TOKENS, all_logits, load_on, new_pool, random_tokens
from tests.models.test_sharding import PROMPTS as RANKS_PROMPTS
from tests.models.test_sharding import logits_of_ranks
from tests.models.twins import HYBRIDS, TWINS, WINDOW, cases, make_twin, save_twin, twin_logits

PROMPTS = [random_tokens(count, seed=count) for count in (6 * WINDOW, 1, 16, 33)]
NAMES = [*TWINS, *cases(HYBRIDS, "qwen3.5", "qwen3-next", "nemotron-h-latent", "granite4", "lfm2")]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Gives a twin's transformers model and its folder."""

    @cache
    def twin(name):
        model = make_twin(name)
        return model, save_twin(model, tmp_path_factory.mktemp(name))

    return twin


def assert_logits(actual, model, prompts):
    expected = [twin_logits(model, prompt) for prompt in prompts]
    assert expected[0].std() > 0.1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", NAMES)
def test_whole_chunked_and_batched_past_several_windows(twins, name, kernels):
    model, folder = twins(name)
    decoder = load_on(folder, kernels)
    for chunk_tokens in (None, 1, 7):
        assert_logits(all_logits(decoder, PROMPTS, chunk_tokens), model, PROMPTS)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", NAMES)
def test_on_two_ranks(twins, name, kernels):
    model, folder = twins(name)
    for logits in logits_of_ranks(folder, 2, kernels):
        assert_logits(logits, model, RANKS_PROMPTS)


@pytest.mark.parametrize("name", NAMES)
def test_saved_as_transformers_holds_it_in_memory(twins, name, tmp_path):
    model, _ = twins(name)
    decoder = load_on(save_twin(model, tmp_path, fused_experts=True), "auto")
    assert_logits(all_logits(decoder, PROMPTS[2:]), model, PROMPTS[2:])


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-small", "laguna"])
def test_a_step_of_many_blocks_with_a_window_of_many_pages(name, kernels, tmp_path):
    model, prompts = make_twin(name, sliding_window=300), [random_tokens(1100)]
    decoder = load_on(save_twin(model, tmp_path), kernels)
    assert_logits(all_logits(decoder, prompts, chunk_tokens=1000), model, prompts)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", ["gemma4-small", "laguna", "minimax-m2"])
def test_moved_kv_is_that_of_the_same_tokens_at_their_new_positions(twins, name, kernels):
    model, folder = twins(name)
    decoder, prompt = load_on(folder, kernels), random_tokens(15)
    pool, no_rows = new_pool(decoder, 2), torch.tensor([], dtype=torch.int64)
    attention = pool.attention(Batch.pack([(0, 14, [0])], PAGE_TOKENS))
    decoder.run(torch.tensor(prompt[:14]), torch.arange(100, 114), attention, no_rows)
    pool.move(np.arange(14), np.arange(16, 30), decoder.key_rotations(-100))
    last = Batch.pack([(14, 1, [1])], PAGE_TOKENS)
    logits = decoder.forward(torch.tensor(prompt[14:]), last, pool, torch.tensor([0]))
    torch.testing.assert_close(logits, twin_logits(model, prompt)[14:], atol=1e-4, rtol=0)
