"""Writes a shape as a Hugging Face checkpoint that kvgrove and its peers all load."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

Config = dict[str, Any]
Tensors = dict[str, Tensor]

_QWEN3: Config = {
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
}
# The published configs, less their layer counts and vocabularies.
SHAPES: dict[str, Config] = {
    "Qwen3-8B": _QWEN3
    | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": _QWEN3
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "attention_bias": True,
        "head_dim": 64,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "max_position_embeddings": 131072,
        "num_attention_heads": 64,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
        "rms_norm_eps": 1e-5,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "rope_theta": 150_000,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
    },
    "Qwen3.5-35B-A3B": {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "full_attention_interval": 4,
        "head_dim": 256,
        "hidden_act": "silu",
        "hidden_size": 2048,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "moe_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
        },
        "shared_expert_intermediate_size": 512,
    },
}
# What a layer adds is small beside the embedding. Otherwise random layers would drive all tokens
# toward one vector, and the routers would send them all to the same few experts.
_OUTPUT_GAIN = 0.25
_POOL_VALUES = 2**24


class _Random:
    """Cuts tensors from one pool of normal values, since drawing billions would take minutes."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self._pool = torch.randn(_POOL_VALUES, generator=self.generator).bfloat16()

    def normal(self, *shape: int, std: float) -> Tensor:
        values = torch.empty(math.prod(shape), dtype=torch.bfloat16)
        for part in torch.split(values, _POOL_VALUES // 2):
            start = int(torch.randint(_POOL_VALUES // 2, (), generator=self.generator))
            torch.mul(self._pool[start : start + len(part)], std, out=part)
        return values.view(shape)

    def matrix(self, outputs: int, inputs: int, gain: float = 1) -> Tensor:
        return self.normal(outputs, inputs, std=gain * inputs**-0.5)


def write_checkpoint(shape: Config, layers: int, donor: Path, folder: Path) -> None:
    """The tokenizer, the chat template and the vocabulary's size are the `donor` model's."""
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("tokenizer*.json", "special_tokens_map.json", "chat_template.*"):
        for file in donor.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    donated = json.loads((donor / "config.json").read_text())
    config = shape | {name: donated[name] for name in ("vocab_size", "eos_token_id")}
    config |= {"num_hidden_layers": layers, "tie_word_embeddings": False, "dtype": "bfloat16"}
    if "sliding_window" in config:
        kinds = ("sliding_attention", "full_attention")
        config["layer_types"] = [kinds[index % 2] for index in range(layers)]
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    random = _Random()
    files: dict[str, str] = {}
    for index in range(layers + 1):
        tensors = _layer(config, index, random) if index < layers else _ends(config, random)
        name = f"model-{index + 1:05}-of-{layers + 1:05}.safetensors"
        save_file(tensors, folder / name, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, name)
    index_text = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "model.safetensors.index.json").write_text(index_text)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _is_hybrid(config: Config) -> bool:
    return "full_attention_interval" in config


def _norm(config: Config, width: int) -> Tensor:
    """A weight of 1. Qwen3.5 stores its norms' weights less 1."""
    return torch.full((width,), 0 if _is_hybrid(config) else 1, dtype=torch.bfloat16)


def _ends(config: Config, random: _Random) -> Tensors:
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    return {
        "model.embed_tokens.weight": random.normal(vocabulary, hidden, std=1),
        "model.norm.weight": _norm(config, hidden),
        "lm_head.weight": random.matrix(vocabulary, hidden),
    }


def _layer(config: Config, index: int, random: _Random) -> Tensors:
    hidden = config["hidden_size"]
    tensors = {
        "input_layernorm.weight": _norm(config, hidden),
        "post_attention_layernorm.weight": _norm(config, hidden),
    }
    if _is_hybrid(config) and (index + 1) % config["full_attention_interval"]:
        tensors |= _under("linear_attn", _delta_net(config, random))
    else:
        tensors |= _under("self_attn", _attention(config, random))
    feed_forward: Callable[[Config, _Random], Tensors] = _dense_mlp
    if "num_local_experts" in config:
        feed_forward = _mxfp4_experts
    elif "num_experts" in config:
        feed_forward = _experts
    return _under(f"model.layers.{index}", tensors | _under("mlp", feed_forward(config, random)))


def _attention(config: Config, random: _Random) -> Tensors:
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    heads, kv_width = config["num_attention_heads"], config["num_key_value_heads"] * head_dim
    query_width = heads * head_dim * (2 if _is_hybrid(config) else 1)  # with the output's gate
    matrices = {
        "q_proj": random.matrix(query_width, hidden),
        "k_proj": random.matrix(kv_width, hidden),
        "v_proj": random.matrix(kv_width, hidden),
        "o_proj": random.matrix(hidden, heads * head_dim, _OUTPUT_GAIN),
    }
    tensors = {f"{name}.weight": matrix for name, matrix in matrices.items()}
    if config.get("attention_bias"):
        tensors |= {f"{name}.bias": random.normal(len(m), std=0.02) for name, m in matrices.items()}
        return tensors | {"sinks": random.normal(heads, std=1)}
    return tensors | {f"{name}_norm.weight": _norm(config, head_dim) for name in "qk"}


def _delta_net(config: Config, random: _Random) -> Tensors:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    value_dim, taps = config["linear_value_head_dim"], config["linear_conv_kernel_dim"]
    key_width = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    qkv_width = 2 * key_width + heads * value_dim
    return {
        "in_proj_qkv.weight": random.matrix(qkv_width, hidden),
        "in_proj_z.weight": random.matrix(heads * value_dim, hidden),
        "in_proj_b.weight": random.matrix(heads, hidden),
        "in_proj_a.weight": random.matrix(heads, hidden),
        "conv1d.weight": random.normal(qkv_width, 1, taps, std=taps**-0.5),
        "A_log": torch.linspace(-4, 2, heads),
        "dt_bias": random.normal(heads, std=1),
        "norm.weight": torch.ones(value_dim, dtype=torch.bfloat16),
        "out_proj.weight": random.matrix(hidden, heads * value_dim, _OUTPUT_GAIN),
    }


def _gated_mlp(hidden: int, inner: int, random: _Random) -> Tensors:
    return {
        "gate_proj.weight": random.matrix(inner, hidden),
        "up_proj.weight": random.matrix(inner, hidden),
        "down_proj.weight": random.matrix(hidden, inner, _OUTPUT_GAIN),
    }


def _dense_mlp(config: Config, random: _Random) -> Tensors:
    return _gated_mlp(config["hidden_size"], config["intermediate_size"], random)


def _experts(config: Config, random: _Random) -> Tensors:
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    tensors = {"gate.weight": random.matrix(config["num_experts"], hidden)}
    for expert in range(config["num_experts"]):
        tensors |= _under(f"experts.{expert}", _gated_mlp(hidden, inner, random))
    if shared := config.get("shared_expert_intermediate_size"):
        tensors |= _under("shared_expert", _gated_mlp(hidden, shared, random))
        tensors["shared_expert_gate.weight"] = random.matrix(1, hidden)
    return tensors


def _mxfp4_experts(config: Config, random: _Random) -> Tensors:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    tensors = {
        "router.weight": random.matrix(experts, hidden),
        "router.bias": random.normal(experts, std=0.02),
    }
    for name, outputs, inputs, gain in (
        ("gate_up_proj", 2 * inner, hidden, 1),
        ("down_proj", hidden, inner, _OUTPUT_GAIN),
    ):
        blocks = (experts, outputs, inputs // 32)
        words = torch.empty((*blocks, 2), dtype=torch.int64)
        words.random_(-(2**63), None, generator=random.generator)
        exponent = round(math.log2(gain * inputs**-0.5 / 3))  # random codes have an RMS of about 3
        tensors[f"experts.{name}_blocks"] = words.view(torch.uint8)
        tensors[f"experts.{name}_scales"] = torch.full(blocks, 127 + exponent, dtype=torch.uint8)
        tensors[f"experts.{name}_bias"] = random.normal(experts, outputs, std=0.02)
    return tensors
