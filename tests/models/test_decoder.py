import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kvgrove.kernels.interface import Batch
from kvgrove.models.config import read_config
from kvgrove.models.rotary import RotaryEmbedding
from tests.kernels.backends import needs_triton
from tests.models.running import PAGE_TOKENS, all_logits, load, load_on, new_pool, random_tokens
from tests.tiny import FAMILIES, VOCAB_SIZE, make_model

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "llama3-rope": ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "rope-parameters": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    ),
    "linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "attention-bias": ("llama", {"attention_bias": True}),
    "mlp-bias": ("llama", {"mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "head-dim": ("llama", {"head_dim": 24}),
    "ungrouped": ("llama", {"num_key_value_heads": 4}),
    "one-layer": ("llama", {"num_hidden_layers": 1, "num_key_value_heads": 1}),
    "mistral-window": ("mistral", {"sliding_window": 9, "head_dim": 8}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True, "rope_theta": 1e6}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "smollm3-listed": ("smollm3", {"no_rope_layers": [0, 1], "tie_word_embeddings": True}),
    "qwen3-bias": ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.01}),
}
PROMPTS = [random_tokens(count, seed=count) for count in (70, 1, 16, 33)]


def oracle(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def oracle_logits(model, prompt):
    return model(torch.tensor([prompt])).logits[0].float()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_whole_chunked_and_batched(tmp_path, variant, kernels):
    family, overrides = VARIANTS[variant]
    folder = make_model(tmp_path, family, **overrides)
    model, decoder = oracle(folder), load_on(folder, kernels)
    expected = [oracle_logits(model, prompt) for prompt in PROMPTS]
    assert_close(all_logits(decoder, PROMPTS[:1]), expected[:1])
    for chunk_tokens in (None, 1, 7, 16):
        assert_close(all_logits(decoder, PROMPTS, chunk_tokens), expected)


@needs_triton
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_on_the_triton_kernels(tmp_path, family):
    folder, prompts = make_model(tmp_path, family), [random_tokens(18), random_tokens(3, seed=1)]
    expected = [oracle_logits(oracle(folder), prompt) for prompt in prompts]
    assert_close(all_logits(load_on(folder, "triton"), prompts, chunk_tokens=17), expected)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("family", FAMILIES)
def test_moved_kv_is_that_of_the_same_tokens_at_their_new_positions(tmp_path, family, kernels):
    """Attention depends only on distances, so a whole context may move, with its next token."""
    decoder, prompt = load_on(make_model(tmp_path, family), kernels), random_tokens(11)
    [expected] = all_logits(decoder, [prompt])
    pool, no_rows = new_pool(decoder, 2), torch.tensor([], dtype=torch.int64)
    attention = pool.attention(Batch.pack([(0, 10, [0])], PAGE_TOKENS))
    decoder.run(torch.tensor(prompt[:10]), torch.arange(100, 110), attention, no_rows)
    pool.move(np.arange(10), np.arange(16, 26), decoder.key_rotations(-100))
    last = Batch.pack([(10, 1, [1])], PAGE_TOKENS)
    logits = decoder.forward(torch.tensor(prompt[10:]), last, pool, torch.tensor([0]))
    assert_close(logits, expected[10:])


def test_a_long_prompt_matches_transformers(tiny_model):
    prompt = random_tokens(1300)
    expected = [oracle_logits(oracle(tiny_model), prompt)]
    for chunk_tokens in (None, 300):
        assert_close(all_logits(load(tiny_model), [prompt], chunk_tokens), expected)


@pytest.mark.parametrize("variant", [*FAMILIES, "llama3-rope", "tied"])
def test_shards_that_transformers_saved_give_its_logits(tmp_path, variant):
    family, overrides = VARIANTS[variant]
    model = oracle(make_model(tmp_path / "source", family, **overrides))
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    logits = all_logits(load(tmp_path / "saved"), PROMPTS[:1])
    assert_close(logits, [oracle_logits(model, PROMPTS[0])])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_16_bit_logits_stay_near_float32(tmp_path, family, dtype, tolerance):
    folder = make_model(tmp_path, family, dtype=dtype)
    expected = oracle_logits(oracle(folder), PROMPTS[0])
    [logits] = all_logits(load(folder, dtype), PROMPTS[:1], chunk_tokens=16)
    assert logits.dtype == torch.float32
    assert (logits - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 1e6},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"truncate": False, "mscale": 0.5, "mscale_all_dim": 2.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        {
            "rope_theta": 500000.0,
            "rope_scaling": LLAMA3
            | {"rope_type": "llama3", "original_max_position_embeddings": 8192},
        },
    ],
)
def test_rotary_angles_match_transformers_far_into_the_context(tmp_path, rope):
    folder = make_model(tmp_path, head_dim=128, max_position_embeddings=131072, **rope)
    positions = torch.tensor([0, 1, 8191, 100_000, 131_071])
    cos, sin = oracle(folder).model.rotary_emb(torch.zeros(1), positions[None])
    rotary = RotaryEmbedding(read_config(folder).model.blocks[0].layer.rope, "cpu").at(positions)
    torch.testing.assert_close(rotary.cos, cos[0, :, :64], atol=1e-6, rtol=0)
    torch.testing.assert_close(rotary.sin, sin[0, :, :64], atol=1e-6, rtol=0)


def test_only_the_sampled_rows_get_logits_and_every_row_gets_kv(tiny_model):
    decoder, prompt = load(tiny_model), random_tokens(30)
    [expected] = all_logits(decoder, [prompt])
    pool = new_pool(decoder, 2)

    def forward(start, count, rows):
        batch = Batch.pack([(start, count, [1, 0])], PAGE_TOKENS)
        tokens = torch.tensor(prompt[start : start + count])
        return decoder.forward(tokens, batch, pool, torch.tensor(rows, dtype=torch.int64))

    assert forward(0, 20, []).shape == (0, VOCAB_SIZE)
    assert_close(forward(20, 10, [9, 2]), expected[[29, 22]])


def test_a_tiny_models_output_depends_on_the_start_of_its_context(tiny_model):
    prompt = random_tokens(200)
    first, second = all_logits(load(tiny_model), [prompt, random_tokens(16, seed=1) + prompt[16:]])
    assert (first[-40:].argmax(1) != second[-40:].argmax(1)).sum() >= 5


@pytest.mark.acceptance
def test_the_real_models_logits_match_transformers(real_model):
    prompt = random_tokens(100)
    [logits] = all_logits(load(real_model), [prompt], chunk_tokens=48)
    torch.testing.assert_close(logits, oracle_logits(oracle(real_model), prompt), atol=1e-3, rtol=0)
