import json
import subprocess
import sys
from dataclasses import replace

import pytest
from transformers import AutoConfig

from kvgrove.errors import StartError
from kvgrove.models.config import known_families, read_config
from kvgrove.models.layers.rope import LinearScaling, Llama3Scaling, Rope
from tests.models.twins import HYBRIDS, TOWERS, TWINS
from tests.tiny import ARCHITECTURES, FAMILIES, make_model

LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LAGUNA = {"architectures": None, "model_type": "laguna"}
MINIMAX = {"architectures": None, "model_type": "minimax_m2"}
TWIN_TYPES = sorted({model_type for model_type, _ in (TWINS | HYBRIDS).values()})


@pytest.fixture
def read(tmp_path):
    def read(family="llama", **keys):
        saved = {"architectures": [ARCHITECTURES[family]], "model_type": family, **keys}
        (tmp_path / "config.json").write_text(json.dumps(saved))
        return read_config(tmp_path)

    return read


def first_attention(config):
    return config.model.blocks[0].layer


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(read, tmp_path, family):
    ours = read(family, num_attention_heads=64)
    theirs = AutoConfig.from_pretrained(tmp_path)
    model = ours.model
    attention, mlp = (block.layer for block in model.blocks[:2])
    assert model.vocab_size == theirs.vocab_size
    assert model.hidden_size == theirs.hidden_size
    assert len(model.blocks) == 2 * theirs.num_hidden_layers
    assert model.final_norm.eps == theirs.rms_norm_eps
    assert model.tied_embeddings == theirs.tie_word_embeddings
    assert mlp.intermediate_size == theirs.intermediate_size
    assert attention.num_kv_heads == theirs.num_key_value_heads
    assert attention.head_dim == getattr(theirs, "head_dim", theirs.hidden_size // 64)
    assert attention.rope.theta == theirs.rope_parameters["rope_theta"]
    assert ours.eos_token_ids == {theirs.eos_token_id} - {None}
    assert attention.window == getattr(theirs, "sliding_window", None)
    assert ours.max_context_tokens == theirs.max_position_embeddings


@pytest.mark.parametrize("model_type", TWIN_TYPES)
def test_a_twins_absent_keys_take_the_defaults_of_transformers(tmp_path, model_type):
    theirs = AutoConfig.for_model(model_type)
    [family] = [
        each for each in known_families() if each.model_type == theirs.get_text_config().model_type
    ]
    bare = {"architectures": [family.architecture]}
    if model_type in TOWERS:
        text_config = {"model_type": family.model_type}
        bare = {"architectures": [family.multimodal_architecture], "text_config": text_config}
    if model_type == "glm4_moe":  # its default heads have an odd number of elements to rotate
        theirs.head_dim = bare["head_dim"] = 128
    if model_type == "granitemoehybrid":  # by default it has no attention layer
        theirs.layer_types = bare["layer_types"] = ["linear_attention", "full_attention"] * 16
    if model_type == "mistral3":  # its own defaults are those of one model
        theirs = AutoConfig.for_model(model_type, text_config=text_config)
    configs = []
    for keys in (bare, theirs.to_dict() | {"architectures": bare["architectures"]}):
        (tmp_path / "config.json").write_text(json.dumps(keys))
        configs.append(read_config(tmp_path))
    assert configs[0].max_context_tokens == configs[1].max_context_tokens
    ours, spelled_out = (replace(each.model, tied_embeddings=True) for each in configs)
    assert ours == spelled_out


def test_every_family_has_a_tiny_model_or_a_twin():
    twins = [AutoConfig.for_model(model_type) for model_type in TWIN_TYPES]
    tested = {*FAMILIES, *(each.get_text_config().model_type for each in twins)}
    assert {each.model_type for each in known_families()} == tested


def test_null_head_counts_and_sizes_are_derived(read):
    attention = first_attention(read("mistral", num_key_value_heads=None, head_dim=None))
    assert (attention.num_kv_heads, attention.head_dim) == (32, 128)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 500000, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
        {"rope_theta": 5e5, "rope_scaling": None, "rope_parameters": {"type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"type": "llama3", **LLAMA3}},
    ],
)
def test_every_spelling_of_rope_reads_alike(read, keys):
    config = read(max_position_embeddings=8192, **keys)
    assert first_attention(config).rope == Rope(128, 5e5, Llama3Scaling(8, 1, 4, 8192))


def test_linear_and_default_rope(read):
    linear = read(rope_scaling={"type": "linear", "factor": 2})
    assert first_attention(linear).rope.scaling == LinearScaling(2)
    default = read(rope_scaling={"type": "default"}, partial_rotary_factor=1.0)
    assert first_attention(default).rope.scaling is None


def test_the_type_comes_from_either_key(read):
    assert read().dtype == "float32"
    assert read(torch_dtype="float16").dtype == "float16"
    assert read(dtype="bfloat16", torch_dtype=None).dtype == "bfloat16"


@pytest.mark.parametrize("architecture", ["GptOssForCausalLM", "MiniMaxM2ForCausalLM"])
def test_families_that_are_published_without_a_type_are_bfloat16(read, architecture):
    assert read(architectures=[architecture], model_type=None).dtype == "bfloat16"


def test_gemma_and_gpt_oss_overflow_float16(read):
    for architecture in ("Gemma3ForCausalLM", "Gemma4ForCausalLM", "GptOssForCausalLM"):
        assert read(architectures=[architecture], model_type=None).overflows_float16
    assert not read().overflows_float16


def test_old_folders_name_their_family_in_other_ways(read):
    assert read("qwen2", architectures=None).architecture == "Qwen2ForCausalLM"
    assert read(architectures=["LLaMAForCausalLM"]).architecture == "LlamaForCausalLM"


@pytest.mark.parametrize(
    ("family", "keys", "windowed_layers"),
    [
        ("mistral", {}, 32),
        ("mistral", {"sliding_window": None}, 0),
        ("mistral", {"sliding_window": 1000}, 0),
        ("qwen2", {"use_sliding_window": False}, 0),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 32}, 0),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 31}, 1),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["full_attention"] * 32}, 0),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 32}, 32),
        ("smollm3", {}, 0),
        ("smollm3", {"use_sliding_window": True}, 9),
    ],
)
def test_a_window_applies_to_its_layers_and_leaves_the_context(read, family, keys, windowed_layers):
    config = read(family, **{"max_position_embeddings": 1000, "sliding_window": 100, **keys})
    windows = [block.layer.window for block in config.model.blocks[::2]]
    assert [window for window in windows if window] == [100] * windowed_layers
    assert config.max_context_tokens == 1000


def test_end_tokens_are_the_union_of_all_files_even_with_a_bom(tmp_path):
    make_model(tmp_path, eos_token_id=[5, -1, 9999])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [6, 7]}')
    for path in tmp_path.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert read_config(tmp_path).eos_token_ids == {2, 5, 6, 7}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "tokenizer_config.json",
            {"eos_token": {"__type": "AddedToken", "content": "<|im_start|>"}},
        ),
        (
            "tokenizer_config.json",
            {"eos_token": "X", "added_tokens_decoder": {"1": {"content": "X"}}},
        ),
        ("special_tokens_map.json", {"eos_token": "<|im_start|>"}),
    ],
)
def test_the_tokenizers_end_token_replaces_the_family_default(read, tmp_path, name, settings):
    make_model(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / name).write_text(json.dumps(settings))
    assert read().eos_token_ids == {1}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*Supported: .*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": None, "model_type": "gemma"}, "gemma"),
        ({"model_type": "granite"}, "granite"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 1.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 1e308}}, "partial_rotary_factor"),
        (LAGUNA | {"norm_topk_prob": False}, "norm_topk_prob"),
        (MINIMAX | {"scoring_func": "softmax"}, "scoring_func"),
        (MINIMAX | {"attn_type_list": [1, 0]}, "attn_type_list"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"layer_types": ["linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types.*each of the 32 layers"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 4.0}}, "longrope"),
        ({"architectures": ["DeepseekV3ForCausalLM"], "kv_lora_rank": 512}, "latent attention"),
        ({"rope_scaling": {"type": "default", "mrope_section": [16, 24]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1.0}}}, "full_attention"),
        ({"rope_scaling": {"factor": 2.0}}, "needs a rope_type"),
        ({"rope_scaling": {"type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "llama3", **LLAMA3, "low_freq_factor": 4}}, "high_freq_factor"),
        ({"rope_parameters": {"rope_theta": "big"}}, "rope_theta"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"torch_dtype": "float8_e4m3fn"}, "torch_dtype.*float8_e4m3fn"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "num_key_value_heads = 5.*num_attention_heads, which is 32"),
        ({"head_dim": 15}, "head_dim = 15"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(read, keys, named):
    with pytest.raises(
        StartError, match=rf"(?s)config\.json.*{named}|{named}.* in \S+config\.json"
    ):
        read(**keys)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"]
)
@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\xff\xfe{"])
def test_a_broken_file_is_named(tmp_path, name, content):
    (make_model(tmp_path) / name).write_bytes(content)
    with pytest.raises(StartError, match=f"/{name}"):
        read_config(tmp_path)


def test_a_path_that_is_no_model_folder_is_named(tmp_path):
    with pytest.raises(StartError, match="absent does not exist"):
        read_config(tmp_path / "absent")
    with pytest.raises(StartError, match=r"has no config\.json"):
        read_config(tmp_path)
    (tmp_path / "model.gguf").touch()
    with pytest.raises(StartError, match="is a file, not a folder"):
        read_config(tmp_path / "model.gguf")


def test_reading_a_config_imports_no_torch():
    code = "import sys, kvgrove.models.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
