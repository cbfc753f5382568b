"""What is particular to the families with recurrent layers: their checkpoints and configs."""

import json

import pytest
import torch
from transformers import AutoConfig

from kvgrove.errors import StartError
from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from tests.models.layouts import quantize
from tests.models.running import all_logits, load, load_on, random_tokens
from tests.models.test_checkpoint import change_weights, weights_of
from tests.models.test_quantized import assert_equals_copy, renamed
from tests.models.test_sharding import PROMPTS, logits_of_ranks
from tests.models.test_twins import assert_logits
from tests.models.twins import make_twin, save_twin, twin_logits

LONG = pytest.mark.acceptance
# Each matrix's inputs, and each rank's half of them, are whole groups of a quantised layout.
SIZES = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 4, "intermediate_size": 64}
QWEN = SIZES | {
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
NEMOTRON = SIZES | {
    "mamba_head_dim": 8,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 32,
}
GRANITE = SIZES | {"head_dim": 16, "mamba_n_heads": 8, "shared_intermediate_size": 64}
LFM2 = SIZES | {"moe_intermediate_size": 32}
# As in the published checkpoints, convolutions, routers and in_proj_a and in_proj_b stay dense.
LINEARS = r"(?!.*visual).*\.layers\..*(_proj(_qkvz?|_z)?|_linear|\.w[123])(\.weight)?"


@pytest.mark.parametrize(
    ("twin", "sizes", "layout"),
    [
        ("qwen3.5-moe", QWEN, "modelopt-nvfp4"),
        ("nemotron-h-latent", NEMOTRON, "modelopt-fp8"),
        pytest.param("qwen3.5", QWEN, "modelopt-fp8", marks=LONG),
        pytest.param("qwen3.5", QWEN, "awq", marks=LONG),
        pytest.param("qwen3.8", QWEN, "fp8-block", marks=LONG),
        pytest.param("qwen3-next", QWEN, "fp8-block", marks=LONG),
        pytest.param("qwen3-next", QWEN, "gptq-int4-zeros-ordered", marks=LONG),
        pytest.param("nemotron-h", NEMOTRON, "modelopt-nvfp4", marks=LONG),
        pytest.param("granite4", GRANITE, "compressed-fp8-block", marks=LONG),
        pytest.param("lfm2-moe", LFM2, "compressed-int4", marks=LONG),
    ],
)
def test_a_quantised_checkpoint_equals_its_dequantised_copy(tmp_path, twin, sizes, layout):
    source = save_twin(make_twin(twin, **sizes), tmp_path / "twin")
    packed, plain = quantize(source, tmp_path, layout, LINEARS)
    added = weights_of(packed).keys() - weights_of(plain).keys()
    assert any(".in_proj" in name for name in added)
    assert_equals_copy(packed, plain)


@pytest.mark.parametrize("twin", ["qwen3.5", "qwen3-next"])
def test_more_ranks_than_linear_key_heads(tmp_path, twin):
    model = make_twin(twin, **QWEN, num_experts=8)
    for logits in logits_of_ranks(save_twin(model, tmp_path), 4, "auto"):
        assert_logits(logits, model, PROMPTS)


@LONG
@pytest.mark.parametrize(
    ("twin", "sizes"),
    [
        ("qwen3.5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("granite4-dense", {"hidden_size": 192, "mamba_d_state": 128}),
        ("lfm2", {"hidden_size": 512}),
    ],
)
def test_a_long_prompt_with_heads_of_real_sizes_in_each_type(tmp_path, twin, sizes):
    model, prompt = make_twin(twin, **sizes), random_tokens(700)
    folder, expected = save_twin(model, tmp_path), twin_logits(model, prompt)
    assert_logits(all_logits(load_on(folder, "auto"), [prompt], 333), model, [prompt])
    for kernels in ("reference", "auto"):
        for dtype, bound in (("bfloat16", 0.03), ("float16", 0.004)):
            settings = EngineSettings(model_folder="", device="cpu", kernels=kernels, dtype=dtype)
            backend, _ = select_backend(settings, dtype)
            decoder = load_decoder(folder, read_config(folder), backend)
            [logits] = all_logits(decoder, [prompt], 333)
            assert (logits - expected).norm() / expected.norm() < bound, (kernels, dtype)


def test_ranks_hold_whole_mamba_groups(tmp_path):
    config = read_config(save_twin(make_twin("nemotron-h", **NEMOTRON, n_groups=2), tmp_path))
    with pytest.raises(StartError, match=r"2 Mamba groups\. Sizes that fit this model: 1, 2\."):
        Shard(config, 0, 4)


def test_a_text_only_qwen_under_the_multimodal_names_and_with_its_draft_layer(tmp_path):
    model = make_twin("qwen3.8")
    source = save_twin(model, tmp_path / "twin", fused_experts=True)
    folder = renamed(source, tmp_path / "renamed", r"^model\.", "model.language_model.")
    change_weights(folder, {"mtp.fc.weight": torch.ones(2, 2)})
    assert_logits(all_logits(load(folder), PROMPTS), model, PROMPTS)


def test_nemotron_as_nvidia_publishes_it(tmp_path):
    model = make_twin("nemotron-h")
    folder = save_twin(model, tmp_path)
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in weights_of(folder)
    unread = ["mtp.layers.0.enorm.weight", "backbone.layers.2.mixer.k_proj.k_scale"]
    change_weights(folder, {name: torch.ones(1) for name in unread})
    keys = json.loads((folder / "config.json").read_text())
    del keys["layers_block_type"]
    keys["hybrid_override_pattern"] = "ME*-M"
    keys["time_step_limit"] = [0.0, float("inf")]
    keys["auto_map"] = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    (folder / "config.json").write_text(json.dumps(keys))
    assert_logits(all_logits(load_on(folder, "auto"), PROMPTS), model, PROMPTS)


def read(folder, **keys):
    (folder / "config.json").write_text(json.dumps(keys))
    return read_config(folder)


@pytest.mark.parametrize(
    ("model_type", "old", "new"),
    [
        (
            "granitemoehybrid",
            {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
            {"layer_types": ["linear_attention", "full_attention"]},
        ),
        (
            "lfm2",
            {"full_attn_idxs": [1], "block_ff_dim": 999, "tie_embedding": False},
            {
                "layer_types": ["conv", "full_attention"],
                "intermediate_size": 999,
                "tie_word_embeddings": False,
            },
        ),
        (
            "nemotron_h",
            {"mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_conv_bias": False},
            {"n_groups": 2, "conv_kernel": 3, "use_conv_bias": False},
        ),
        ("nemotron_h", {"mamba_dt_limit": [0, 1]}, {"time_step_limit": [0.0, 1.0]}),
        (
            "qwen3_next",
            {"full_attention_interval": 2},
            {"layer_types": ["linear_attention", "full_attention"]},
        ),
    ],
)
def test_older_keys_read_as_the_newer(tmp_path, model_type, old, new):
    shared = {"model_type": model_type, "num_hidden_layers": 2}
    assert read(tmp_path, **shared, **old) == read(tmp_path, **shared, **new)


@pytest.mark.parametrize(
    ("model_type", "keys", "named"),
    [
        ("qwen3_5_text", {"num_hidden_layers": 3}, "must be an attention layer"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_num_key_heads = 5"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern"),
        ("nemotron_h", {"hybrid_override_pattern": ""}, "must be an attention layer"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"n_groups": 7}, "n_groups = 7"),
        ("nemotron_h", {"time_step_limit": [1, 0]}, "time_step_limit"),
        ("nemotron_h", {"time_step_limit": [0, "inf"]}, "time_step_limit"),
        ("lfm2", {"layer_types": ["mamba"]}, "layer_types"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tmp_path, model_type, keys, named):
    with pytest.raises(StartError, match=named):
        read(tmp_path, model_type=model_type, **keys)


@pytest.mark.parametrize("model_type", ["qwen4", "qwen4_moe"])
def test_qwen4_is_refused_with_what_is_missing(tmp_path, model_type):
    with pytest.raises(StartError, match="It has a sparse attention indexer and hyper-connections"):
        read(tmp_path, **AutoConfig.for_model(model_type).to_dict())
