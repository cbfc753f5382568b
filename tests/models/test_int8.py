"""A whole model with int8 matrices."""

import pytest
import torch

from kvgrove.kernels.formats import INT8
from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from kvgrove.server import banner
from kvgrove.settings import load_settings
from kvgrove_tenants.directory.store import FirstKeys
from tests.engine.driving import Driver
from tests.models.running import all_logits, load, random_tokens
from tests.models.test_sharding import PROMPTS, logits_of_ranks
from tests.tiny import make_model


def load_int8(folder, **options):
    settings = EngineSettings(model_folder="", device="cpu", quantization="int8", **options)
    backend, _ = select_backend(settings, "float32")
    return load_decoder(folder, read_config(folder), backend, weight_format=INT8)


def assert_near(logits, exact):
    """Off by int8's rounding: no more, and no less."""
    logits, exact = torch.cat(logits), torch.cat(exact)
    assert 0.005 < (logits - exact).norm() / exact.norm() < 0.06


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_logits_stay_near_those_of_the_checkpoint_on_one_rank_and_on_two(tmp_path, kernels):
    folder = make_model(tmp_path, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    exact = all_logits(load(folder), PROMPTS)
    assert_near(all_logits(load_int8(folder, kernels=kernels), PROMPTS), exact)
    first, second = logits_of_ranks(folder, 2, kernels, quantization="int8")
    assert_near(first, exact)
    assert torch.equal(torch.cat(first), torch.cat(second))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batching_and_chunking_change_no_bit_of_the_logits(tiny_model, dtype):
    """The contexts are too short for attention to split them, which would reorder its sums."""
    decoder = load_int8(tiny_model, dtype=dtype)
    if decoder.backend.name == "reference":
        pytest.skip("torch's attention adds up in an order that depends on the batch")
    prompts = [random_tokens(tokens, seed=tokens) for tokens in (5, 31, 60)]
    alone = torch.cat([all_logits(decoder, [prompt])[0] for prompt in prompts])
    for chunk_tokens in (1, 7, 16, None):
        assert torch.equal(torch.cat(all_logits(decoder, prompts, chunk_tokens)), alone)


def test_the_operator_and_clients_can_tell_int8_from_the_checkpoint(tiny_model):
    settings = load_settings({"quantization": "int8"}, {})
    assert settings.for_engine(tiny_model).quantization == "int8"
    plain, int8 = (
        Driver(tiny_model, device="cpu", quantization=each).engine.info for each in ("none", "int8")
    )
    assert plain.fingerprint == plain.checkpoint == int8.checkpoint
    assert int8.fingerprint == f"{plain.checkpoint}-int8"
    text = banner.loaded(settings, int8, "http://localhost", FirstKeys(None, None))
    assert "float32 with int8 matrices" in text
    assert int8.fingerprint in text
