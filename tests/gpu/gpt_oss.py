"""A random gpt-oss checkpoint in the real one's layout: MXFP4 experts, sinks and a window."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.kernels.packing import random_packed
from tests.tiny import make_model

EXPERTS = 8


def make_gpt_oss(folder, *, dtype, **keys):
    """A Llama model with attention biases, in which each MLP is replaced."""
    make_model(folder, "llama", dtype=dtype, attention_bias=True, **keys)
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": EXPERTS,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    generator = torch.Generator().manual_seed(1)

    def normal(*shape, std):
        return (torch.randn(shape, generator=generator) * std).to(dtype)

    file = folder / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items() if ".mlp." not in name}
    shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights[f"{layer}.self_attn.sinks"] = normal(config["num_attention_heads"], std=2)
        weights[f"{layer}.mlp.router.weight"] = normal(EXPERTS, hidden, std=hidden**-0.5)
        weights[f"{layer}.mlp.router.bias"] = normal(EXPERTS, std=0.2)
        for projection, (outputs, inputs) in shapes.items():
            name = f"{layer}.mlp.experts.{projection}"
            packed = random_packed("mxfp4", EXPERTS * outputs, inputs, seed=len(weights))
            weights[f"{name}_blocks"] = packed.codes.view(EXPERTS, outputs, -1, 16)
            weights[f"{name}_scales"] = packed.scales.view(EXPERTS, outputs, -1) + 1
            weights[f"{name}_bias"] = normal(EXPERTS, outputs, std=0.2)
    save_file(weights, file, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
