"""A whole model with int4 matrices, and the weights that it leaves at 8 bits."""

import json

import pytest
import torch

from kvgrove.kernels.formats import DENSE, INT4, INT8, Int4
from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.loader import load_decoder
from kvgrove.models.weights.precision import Precision
from kvgrove.protocol import EngineSettings
from kvgrove.settings import load_settings
from tests.engine.driving import Driver
from tests.models.layouts import quantize
from tests.models.running import all_logits, load, random_tokens
from tests.models.test_sharding import PROMPTS, logits_of_ranks
from tests.models.twins import make_twin, save_twin
from tests.tiny import LLAMA_3_70B, make_model


def load_as(folder, weight_format, **options):
    settings = EngineSettings(model_folder="", device="cpu", **options)
    backend, _ = select_backend(settings, "float32")
    return load_decoder(folder, read_config(folder), backend, weight_format=weight_format)


def error(logits, exact):
    """The median over the tokens, since a token whose experts change is far off."""
    logits, exact = torch.cat(logits), torch.cat(exact)
    return ((logits - exact).norm(dim=1) / exact.norm(dim=1)).median()


def formats_of(folder, config, weight_format=INT4, ranks=1):
    (folder / "config.json").write_text(json.dumps(config))
    graph = Shard(read_config(folder), 0, ranks).graph
    precision = Precision(weight_format, graph)
    return {
        matrix.parts[0].projection.name.removeprefix("model.layers."): precision.of_stack(
            matrix.parts
        )
        for matrix in graph.matrices.values()
    }


def test_keys_values_the_outer_layers_and_early_downs_stay_at_8_bits(tmp_path):
    config = LLAMA_3_70B | {"num_hidden_layers": 32}
    formats = formats_of(tmp_path, config)
    assert {name for name, each in formats.items() if each == INT8} == {
        *(f"{layer}.mlp.gate_proj" for layer in (0, 30, 31)),
        *(f"{layer}.mlp.down_proj" for layer in (0, 1, 2, 3, 30, 31)),
    }
    assert formats["5.self_attn.q_proj"] == Int4(int8_rows=2 * 1024)
    assert formats["5.self_attn.o_proj"] == formats["5.mlp.gate_proj"] == INT4
    assert formats_of(tmp_path, config, ranks=4)["5.self_attn.q_proj"] == Int4(int8_rows=2 * 256)
    for other in (DENSE, INT8):
        assert set(formats_of(tmp_path, config, other).values()) == {other}


def test_a_narrow_model_keeps_its_attention_at_8_bits(tmp_path):
    narrow = {"hidden_size": 960, "num_attention_heads": 15, "num_key_value_heads": 5}
    formats = formats_of(tmp_path, LLAMA_3_70B | narrow)
    assert formats["40.self_attn.q_proj"] == formats["40.self_attn.o_proj"] == INT8
    assert formats["40.mlp.down_proj"] == INT4


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_table_that_gives_logits_stays_at_8_bits(tmp_path, is_tied):
    folder = make_model(tmp_path, tie_word_embeddings=is_tied)
    token_ids = torch.arange(8)
    int4, int8 = (
        {
            name: table.embed(token_ids)
            for name, table in load_as(folder, each).weights.tables.items()
        }
        for each in (INT4, INT8)
    )
    assert torch.equal(int4["lm_head"], int8["lm_head"])
    assert torch.equal(int4["model.embed_tokens"], int8["model.embed_tokens"]) == is_tied


@pytest.mark.parametrize("twin", ["qwen3-moe", "gpt-oss", "qwen3-next"])
def test_experts_and_recurrent_layers_on_both_back_ends_and_on_two_ranks(tmp_path, twin):
    folder = save_twin(make_twin(twin), tmp_path)
    exact = all_logits(load(folder), PROMPTS)
    reference, native = (
        all_logits(load_as(folder, INT4, kernels=each), PROMPTS) for each in ("reference", "auto")
    )
    first, second = logits_of_ranks(folder, 2, "auto", quantization="int4")
    int8_error = error(all_logits(load_as(folder, INT8), PROMPTS), exact)
    for logits in (reference, native, first):
        assert 2 * int8_error < error(logits, exact) < 12 * int8_error
    assert error(native, reference) < int8_error
    assert torch.equal(torch.cat(first), torch.cat(second))


def test_batching_and_chunking_change_no_bit_of_the_logits(tiny_model):
    decoder = load_as(tiny_model, INT4)
    if decoder.backend.name == "reference":
        pytest.skip("torch's attention adds up in an order that depends on the batch")
    prompts = [random_tokens(tokens, seed=tokens) for tokens in (5, 31, 60)]
    alone = torch.cat([all_logits(decoder, [prompt])[0] for prompt in prompts])
    for chunk_tokens in (1, 7, None):
        assert torch.equal(torch.cat(all_logits(decoder, prompts, chunk_tokens)), alone)


@pytest.mark.parametrize("layout", ["awq", "compressed-mxfp4", "modelopt-nvfp4"])
def test_integer_products_add_little_to_the_error_of_a_4_bit_checkpoint(tmp_path, layout):
    source = make_model(tmp_path / "source", hidden_size=128, intermediate_size=192)
    packed, plain = quantize(source, tmp_path, layout)
    exact, dequantized = (all_logits(load(each), PROMPTS) for each in (source, plain))
    actual = all_logits(load_as(packed, DENSE, dtype="float16"), PROMPTS)
    assert error(actual, dequantized) < 0.1 * error(dequantized, exact)


def test_int4_has_its_own_fingerprint(tiny_model):
    settings = load_settings({"quantization": "int4"}, {}).for_engine(tiny_model)
    info = Driver(tiny_model, device="cpu", quantization=settings.quantization).engine.info
    assert info.fingerprint == f"{info.checkpoint}-int4"
