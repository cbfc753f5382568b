"""Writes a tiny Qwen3.5 with random weights, and a dense model with the same tokenizer.

    python -m benchmarks.hybrid.twins OUT TOKENIZER CHAT_TEMPLATE

Each layer of `OUT/hybrid` keeps a sixteenth of the bytes that one of Qwen3.5-27B does, state and KV
alike, so a state is worth as many tokens of KV in both. `OUT/dense` has its attention layer alone.
"""

from pathlib import Path
from typing import Any

import click
import torch
import transformers

_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_VOCABULARY_MULTIPLE = 64
_ATTENTION: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
}
_DELTA_NET: dict[str, Any] = {
    "num_hidden_layers": 4,
    "layer_types": [*["linear_attention"] * 3, "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
    },
}


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("tokenizer_name", metavar="TOKENIZER")
@click.argument("chat_template", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(out: Path, tokenizer_name: str, chat_template: Path) -> None:
    """TOKENIZER is a folder or hub name with ChatML's markers. CHAT_TEMPLATE is Qwen3.5's."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.add_tokens(_MARKERS)
    tokenizer.chat_template = chat_template.read_text()
    tokenizer.model_max_length = _ATTENTION["max_position_embeddings"]
    shared = _ATTENTION | {
        "vocab_size": len(tokenizer) + -len(tokenizer) % _VOCABULARY_MULTIPLE,
        "eos_token_id": tokenizer.eos_token_id,
    }
    configs = {
        "hybrid": transformers.AutoConfig.for_model("qwen3_5_text", **shared, **_DELTA_NET),
        "dense": transformers.AutoConfig.for_model("qwen3", **shared, num_hidden_layers=1),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        models: Any = transformers.AutoModelForCausalLM
        models.from_config(config).to(torch.bfloat16).save_pretrained(out / name)
        tokenizer.save_pretrained(out / name)


if __name__ == "__main__":
    main()
