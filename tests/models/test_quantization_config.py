import json

import pytest

from kvgrove.errors import StartError
from kvgrove.kernels.packed import GROUP_MULTIPLE
from kvgrove.models.config import read_config
from tests.models.layouts import LAYOUTS, compressed_config, gptq_config, modelopt_config
from tests.tiny import LLAMA_3_70B

AWQ, INT4 = LAYOUTS["awq"][0], LAYOUTS["compressed-int4"][0]
UP = "model.layers.1.mlp.up_proj"


def read(folder, options, **keys):
    config = LLAMA_3_70B | {"quantization_config": options} | keys
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(folder).quantization


def with_activations(**arguments):
    options = compressed_config("float", type="float", strategy="channel")
    options["config_groups"]["group_0"]["input_activations"] = arguments
    return options


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (LAYOUTS["fp8-tensor"][0], True),
        (LAYOUTS["fp8-block"][0], True),
        (LAYOUTS["fbgemm-fp8"][0], True),
        ({"quant_method": "fp8", "activation_scheme": None}, False),
        (modelopt_config("FP8"), True),
        (modelopt_config("FP8_PB_WO"), False),
        (with_activations(num_bits=8, type="float", strategy="token", dynamic=True), True),
        (with_activations(num_bits=8, type="int"), False),
        (LAYOUTS["compressed-fp8-channel"][0], False),
    ],
)
def test_only_a_config_that_declares_fp8_activations_allows_them(tmp_path, options, expected):
    assert read(tmp_path, options).scheme_of(UP).has_fp8_inputs == expected


def transformed(location):
    return INT4 | {
        "transform_config": {"config_groups": {"R": {"apply": [{"location": location}]}}}
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_method": "bitsandbytes"}, '"bitsandbytes" is not supported.*no reader.*awq, gptq'),
        ({"bits": 4, "group_size": 64}, "quant_method = null"),
        ("awq", "quantization_config in .* is not valid"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "scales divide"),
        (AWQ | {"version": "gemv"}, "gemv.*Supported: gemm"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (gptq_config(2, 128), "bits = 2.*Supported: 4, 8"),
        (gptq_config(4, 128, dynamic={"+:.*up_proj": {"bits": 3}}), "bits = 3"),
        (gptq_config(4, 128, dynamic={"-:(": {}}), "no regular expression"),
        (gptq_config(4, 128, checkpoint_format="marlin"), "marlin"),
        (gptq_config(4, 128, is_marlin_format=True), "marlin"),
        (gptq_config(4, 128, pack_dtype="int16"), "int16"),
        (gptq_config(4, 128, rotation="hadamard"), "online Hadamard"),
        (gptq_config(4, 0), "group_size = 0"),
        (gptq_config(4, GROUP_MULTIPLE + 4), f"a multiple of {GROUP_MULTIPLE} columns"),
        (compressed_config("pack", num_bits=3), "num_bits = 3"),
        (compressed_config("float", type="float", symmetric=False), "symmetric"),
        (INT4 | {"format": "marlin-24"}, "marlin-24"),
        (INT4 | {"format": "dense"}, 'format = "dense"'),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (transformed("input"), "lacks online transforms"),
        (transformed("k_cache"), "lacks online transforms"),
        (modelopt_config("NVFP4_AWQ"), "NVFP4_AWQ.*pre_quant_scale"),
        (modelopt_config("W8A8_SQ_PER_CHANNEL"), "pre_quant_scale"),
        (
            modelopt_config("MIXED_PRECISION", quantized_layers={UP: {"quant_algo": "IQ1_S"}}),
            "IQ1_S.*no reader",
        ),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(StartError, match=message):
        read(tmp_path, options)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (None, ()),
        (transformed("weight_input"), ("int4",)),
        (INT4 | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}, ("int4",)),
        ({"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}, ()),
        ({"quantization": {"quant_algo": "NVFP4"}}, ("NVFP4",)),
        (gptq_config(4, 128, dynamic={"+:.*up_proj": {"bits": 8}}), ("GPTQ int8", "GPTQ int4")),
    ],
)
def test_what_leaves_the_function_alone_is_accepted(tmp_path, options, names):
    assert read(tmp_path, options).names == names


@pytest.mark.parametrize(
    ("file", "options", "name"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "FP8"),
        ("quantize_config.json", {"bits": 8, "group_size": 64}, "GPTQ int8"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "AWQ int4"),
    ],
)
def test_an_exporters_own_file_counts_unless_the_config_has_the_key(tmp_path, file, options, name):
    (tmp_path / file).write_text(json.dumps(options))
    assert read(tmp_path, None).names == (name,)
    assert read(tmp_path, INT4).names == ("int4",)


@pytest.mark.parametrize(
    ("pattern", "is_left"),
    [
        (UP, True),
        ("mlp", True),
        ("model.layers.1.", True),
        ("model.layers.*.mlp", True),
        ("model.layers.1*", True),
        (r"re:.*\.up_proj$", True),
        ("up", False),
        ("model.layers.11", False),
        ("re:up_proj", False),
    ],
)
def test_patterns_name_the_layers_that_are_left_alone(tmp_path, pattern, is_left):
    assert (read(tmp_path, INT4 | {"ignore": [pattern]}).scheme_of(UP) is None) == is_left


@pytest.mark.parametrize("pattern", ["block_sparse_moe.experts.0.w3", r"re:.*\.w3$"])
def test_patterns_follow_a_familys_renames(tmp_path, pattern):
    mixtral = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
    config = read(tmp_path, INT4 | {"ignore": [pattern]}, **mixtral)
    assert config.scheme_of("model.layers.1.mlp.experts.0.up_proj") is None
    assert config.scheme_of("model.layers.1.mlp.experts.0.down_proj").bits == 4
