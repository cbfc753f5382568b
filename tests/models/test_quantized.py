"""Quantised checkpoints against their dequantised copies, in float32."""

import json
import re

import pytest
import torch

from kvgrove.errors import StartError
from kvgrove.models.config import read_config
from tests.models.layouts import LAYERS, LAYOUTS, change_config, quantize, save_as
from tests.models.running import all_logits, load, load_on
from tests.models.test_checkpoint import change_weights, weights_of
from tests.models.test_int8 import assert_near, load_int8
from tests.models.test_sharding import PROMPTS, logits_of_ranks
from tests.models.twins import make_twin, save_twin
from tests.tiny import make_model

BOUND = 1e-4  # on logits of about 1, which quantising itself moves by 0.01 or more
LINEAR_LAYOUTS = [name for name in LAYOUTS if name != "mxfp4"]
SIZES = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 192}
EXPERT_SIZES = SIZES | {"moe_intermediate_size": 64}
EXPERTS = r".*\.experts\..*_proj(\.weight)?"
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return make_model(folder, attention_bias=True, num_attention_heads=6, **SIZES)


def assert_equals_copy(packed, plain):
    """On both back ends: whole, a token at a time, and on two ranks."""
    expected = all_logits(load(plain), PROMPTS)
    assert expected[0].std() > 0.1
    for kernels in ("reference", "auto"):
        decoder = load_on(packed, kernels)
        results = [all_logits(decoder, PROMPTS), *logits_of_ranks(packed, 2, kernels)]
        if kernels == "auto":
            results.append(all_logits(decoder, PROMPTS, 1))
        for logits in results:
            torch.testing.assert_close(logits, expected, atol=BOUND, rtol=0)


def renamed(folder, target, pattern, replacement):
    tensors = {re.sub(pattern, replacement, name): w for name, w in weights_of(folder).items()}
    assert tensors.keys() != weights_of(folder).keys()
    return save_as(folder, target, tensors)


@pytest.mark.parametrize("layout", LINEAR_LAYOUTS)
def test_each_layout(llama, tmp_path, layout):
    packed, plain = quantize(llama, tmp_path, layout)
    assert_equals_copy(packed, plain)
    exact, rounded = (weights_of(each)[f"{DOWN}.weight"] for each in (llama, plain))
    assert 0.001 < (rounded - exact).norm() / exact.norm() < 0.2


@pytest.mark.parametrize("layout", ["awq", "gptq-int4-zeros-ordered", "modelopt-nvfp4"])
def test_a_quantised_output_matrix_and_layers_that_are_left_alone(llama, tmp_path, layout):
    assert_equals_copy(*quantize(llama, tmp_path, layout, r"(lm_head|.*(q|up)_proj)\.weight"))


def test_a_quantised_embedding(llama, tmp_path):
    assert_equals_copy(*quantize(llama, tmp_path, "compressed-int4", r".*embed_tokens\.weight"))


@pytest.mark.parametrize(
    ("twin", "layout", "layers"),
    [
        ("qwen3-moe", "fp8-block", LAYERS),
        ("qwen3-moe", "awq", LAYERS),
        ("qwen3-moe", "gptq-int4-zeros-ordered", LAYERS),
        ("glm4-moe", "compressed-int4", r".*(proj|mlp\.gate)\.weight"),
        ("minimax-m2", "fp8-block", LAYERS),
        ("mixtral", "compressed-nvfp4", LAYERS),
        ("laguna", "compressed-fp8-block", EXPERTS),
        ("ministral3-multimodal", "fp8-tensor", LAYERS),
        ("gemma4", "modelopt-nvfp4", r".*language_model.*\.mlp\..*"),
    ],
)
def test_twins(tmp_path, twin, layout, layers):
    sizes = {"shared_expert_intermediate_size": 32} if twin == "laguna" else {}
    source = save_twin(make_twin(twin, **EXPERT_SIZES, **sizes), tmp_path / "twin")
    assert_equals_copy(*quantize(source, tmp_path, layout, layers))


@pytest.mark.parametrize(
    ("twin", "layout"),
    [
        ("gpt-oss", "mxfp4"),
        ("gpt-oss", "modelopt-nvfp4"),
        ("gpt-oss", "modelopt-fp8"),
        ("qwen3-moe", "fp8-block"),
        ("qwen3-moe", "fp8-tensor"),
        ("qwen3-moe", "fbgemm-fp8"),
        ("gemma4-experts", "modelopt-nvfp4"),
    ],
)
def test_fused_experts(tmp_path, twin, layout):
    is_gpt_oss = twin == "gpt-oss"
    sizes = SIZES | {"intermediate_size": 96} if is_gpt_oss else EXPERT_SIZES
    source = save_twin(make_twin(twin, **sizes), tmp_path / "twin", fused_experts=True)
    packed, plain = quantize(source, tmp_path, layout, EXPERTS, is_transposed=is_gpt_oss)
    assert weights_of(packed).keys() != weights_of(plain).keys()
    assert_equals_copy(packed, plain)


def test_fused_experts_with_the_inputs_first_and_a_square_gate_and_up(tmp_path):
    """As Qwen3-VL's FP8 checkpoints have them."""
    twin = make_twin("qwen3-moe", **SIZES, moe_intermediate_size=48)
    source = save_twin(twin, tmp_path / "twin", fused_experts=True)
    weights = {name: w.mT if w.dim() == 3 else w for name, w in weights_of(source).items()}
    swapped = save_as(source, tmp_path / "swapped", weights)
    torch.testing.assert_close(*(all_logits(load(each), PROMPTS) for each in (source, swapped)))
    assert_equals_copy(*quantize(swapped, tmp_path, "compressed-fp8-block", EXPERTS, True))


def test_mixtrals_experts_under_the_names_that_llm_compressor_gives(tmp_path):
    source = save_twin(make_twin("mixtral", **SIZES), tmp_path / "twin")
    packed, plain = quantize(source, tmp_path, "compressed-mxfp4")
    names = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    folder = renamed(packed, tmp_path / "renamed", r"w[123]", lambda match: names[match[0]])
    assert_equals_copy(folder, plain)


@pytest.mark.parametrize("prefix", ["experts", "moe.experts"])
def test_gemma_4s_experts_one_by_one(tmp_path, prefix):
    source = save_twin(make_twin("gemma4-experts", **EXPERT_SIZES), tmp_path / "twin")
    apart = {}
    for name, weight in weights_of(source).items():
        layer, _, projection = name.partition(".experts.")
        if not projection:
            apart[name] = weight
            continue
        names = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for index, expert in enumerate(weight):
            for each, part in zip(names, expert.chunk(len(names)), strict=True):
                apart[f"{layer}.{prefix}.{index}.{each}.weight"] = part
    folder = save_as(source, tmp_path / "apart", apart)
    torch.testing.assert_close(*(all_logits(load(each), PROMPTS) for each in (source, folder)))
    assert_equals_copy(*quantize(folder, tmp_path, "modelopt-nvfp4", EXPERTS))


def test_layers_for_multi_token_prediction_are_left_unread(tmp_path):
    source = save_twin(make_twin("minimax-m2", num_mtp_modules=2), tmp_path)
    expected = all_logits(load(source), PROMPTS)
    change_weights(source, {"model.layers.3.self_attn.q_proj.weight": torch.ones(2, 2)})
    torch.testing.assert_close(all_logits(load(source), PROMPTS), expected)
    with pytest.raises(StartError, match=r"wrongly.*layers\.4"):
        load(change_weights(source, {"model.layers.4.self_attn.q_proj.weight": torch.ones(2, 2)}))


def test_modelopts_own_file_and_a_format_for_each_layer(llama, tmp_path):
    mlp, first_plain = quantize(llama, tmp_path / "1", "modelopt-nvfp4", r".*\.mlp\..*")
    attention, plain = quantize(first_plain, tmp_path / "2", "modelopt-fp8", r".*\.self_attn\..*")
    tensors = weights_of(attention) | {n: w for n, w in weights_of(mlp).items() if ".mlp." in n}
    folder = save_as(llama, tmp_path / "mixed", tensors)
    with pytest.raises(StartError, match=r"neither config\.json nor hf_quant_config\.json says"):
        load(folder)
    layers = {"*.mlp": {"quant_algo": "NVFP4"}, "*.self_attn": {"quant_algo": "FP8"}}
    options = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": options}))
    assert read_config(folder).quantization.names == ("NVFP4", "FP8")
    assert_equals_copy(folder, plain)


@pytest.mark.parametrize(
    ("layout", "idle"),
    [
        ("gptq-int4", {"bias": torch.zeros(96)}),
        ("compressed-int4", {"weight_g_idx": torch.full((192,), -1, dtype=torch.int32)}),
        ("compressed-int4", {"weight_zero_point": torch.zeros(96, 6, dtype=torch.int8)}),
        ("compressed-fp8-channel", {"weight_zero_point": torch.zeros(96, 1, dtype=torch.int8)}),
        (
            "compressed-int8-bytes",
            {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1)},
        ),
    ],
)
def test_tensors_that_change_nothing_are_accepted(llama, tmp_path, layout, idle):
    packed, plain = quantize(llama, tmp_path, layout)
    change_weights(packed, {f"{DOWN}.{suffix}": each for suffix, each in idle.items()})
    actual, expected = (all_logits(load(each), PROMPTS) for each in (packed, plain))
    torch.testing.assert_close(actual, expected, atol=BOUND, rtol=0)


@pytest.mark.parametrize(
    ("layout", "suffix", "tensor", "message"),
    [
        ("fp8-block", "weight_scale_inv", None, "weight_scale, which.*is missing"),
        ("fp8-block", "weight_scale_inv", torch.ones(2, 2), r"\[2, 2\], which fits neither"),
        ("fp8-block", "weight_scale_inv", torch.ones(3, 4, 1), "which fits neither"),
        ("fbgemm-fp8", "weight_zero_point", torch.ones(96, 1).char(), "wrongly.*zero_point"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(192), "wrongly.*pre_quant_scale"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2, which.*is missing"),
        ("modelopt-nvfp4", "weight_scale", torch.ones(96, 12), "type F32. Supported: F8_E4M3"),
        ("gptq-int4", "bias", torch.ones(96), r"wrongly.*down_proj\.bias"),
        ("gptq-int4", "qweight", torch.ones(18, 96).int(), "18 words.*4 or 8 bits"),
        ("gptq-int4", "g_idx", torch.arange(192).int(), "names a group that has no scale"),
        ("awq", "qweight", torch.ones(96, 24).int(), r"\[96, 24\].*needs \[192, 12\]"),
        ("compressed-int4", "weight_packed", torch.ones(96).int(), r"has the shape \[96\]"),
    ],
)
def test_tensors_that_would_run_wrongly_are_named(llama, tmp_path, layout, suffix, tensor, message):
    packed, _ = quantize(llama, tmp_path, layout)
    with pytest.raises(StartError, match=message):
        load(change_weights(packed, {f"{DOWN}.{suffix}": tensor}))


def test_a_config_of_another_format_is_refused(llama, tmp_path):
    packed, _ = quantize(llama, tmp_path, "gptq-int4")
    change_config(packed, quantization_config=LAYOUTS["awq"][0])
    with pytest.raises(StartError, match=r"qweight.*has the shape"):
        load(packed)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_int8_rounds_only_what_the_checkpoint_left_unquantised(llama, tmp_path, kernels):
    packed, plain = quantize(llama, tmp_path / "some", "awq")
    assert_near(
        *(all_logits(each, PROMPTS) for each in (load_int8(packed, kernels=kernels), load(plain)))
    )
    x = torch.randn(3, 192, generator=torch.Generator().manual_seed(0))
    int8, as_stored = load_int8(packed, kernels=kernels), load_on(packed, kernels)
    assert torch.equal(int8.weights.matrices[DOWN](x), as_stored.weights.matrices[DOWN](x))
