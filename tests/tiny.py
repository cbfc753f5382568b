"""Tiny random models, saved as a model hub would serve them. Needs no network or transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# Each family's architecture, and the keys that its tiny model has beyond the shared ones.
FAMILIES = {
    "granite": (
        "GraniteForCausalLM",
        {
            "embedding_multiplier": 3,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.7,
            "logits_scaling": 1.5,
        },
    ),
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32}),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layer_interval": 2, "pad_token_id": None}),
}
ARCHITECTURES = {family: architecture for family, (architecture, _) in FAMILIES.items()}
# For what needs only a config.
LLAMA_3_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "eos_token_id": 128009,
    "torch_dtype": "bfloat16",
}
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
EOS_TOKEN_ID = 2
VOCAB_SIZE = 384
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_CORPUS = """system user assistant
You are a helpful assistant. Hello, world! What is the weather like in the city today?
The quick brown fox jumps over the lazy dog, and then it rests under the old green tree.
Please answer each question with one short sentence, or say that you do not know.
A server keeps the pages of every prompt so that the next request can start sooner.
Un café à Zürich, 你好, 🙂 {"name": "value", "count": 12345}
"""


def make_model(folder: Path, family="llama", *, seed=0, dtype=torch.float32, **config_overrides):
    """Save a model and its tokenizer in `folder`, and return the folder.

    Unless embeddings are tied, greedy decoding never picks a special token, so a reply runs to
    its limit. A logit bias on EOS_TOKEN_ID ends one early.
    """
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": EOS_TOKEN_ID,
        "torch_dtype": str(dtype).removeprefix("torch."),
        **FAMILIES[family][1],
        **config_overrides,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = _random_weights(config, torch.Generator().manual_seed(seed), dtype)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    save_tokenizer(folder, min(VOCAB_SIZE, config["vocab_size"]))
    return folder


def _random_weights(config, generator, dtype):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    query_size = config["num_attention_heads"] * head_dim
    kv_size = config["num_key_value_heads"] * head_dim
    out_bias = config.get("attention_bias", False)
    qkv_bias = out_bias or family == "qwen2"
    mlp_bias = config.get("mlp_bias", False)
    weights = {}

    def normal(name, *shape, std, mean=0.0):
        weights[name] = (torch.randn(shape, generator=generator) * std + mean).to(dtype)

    def linear(name, outputs, inputs, bias, gain=1.0):
        normal(f"{name}.weight", outputs, inputs, std=gain * inputs**-0.5)
        if bias:
            normal(f"{name}.bias", outputs, std=0.2)

    tied = config["tie_word_embeddings"]
    normal("model.embed_tokens.weight", config["vocab_size"], hidden, std=0.25)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        # Attention is peaked and outweighs the embedding, so the output depends on the context.
        linear(f"{layer}.self_attn.q_proj", query_size, hidden, qkv_bias, gain=1.5)
        linear(f"{layer}.self_attn.k_proj", kv_size, hidden, qkv_bias, gain=1.5)
        linear(f"{layer}.self_attn.v_proj", kv_size, hidden, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, query_size, out_bias, gain=2.0)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
        normal(f"{layer}.input_layernorm.weight", hidden, std=0.1, mean=1.0)
        normal(f"{layer}.post_attention_layernorm.weight", hidden, std=0.1, mean=1.0)
        if family == "qwen3":
            normal(f"{layer}.self_attn.q_norm.weight", head_dim, std=0.1, mean=1.5)
            normal(f"{layer}.self_attn.k_norm.weight", head_dim, std=0.1, mean=1.5)
    normal("model.norm.weight", hidden, std=0.1, mean=1.0)
    if not tied:
        linear("lm_head", config["vocab_size"], hidden, bias=False, gain=2.0)
        weights["lm_head.weight"][: len(SPECIAL_TOKENS)] *= 0.01
    return weights


def save_tokenizer(folder, vocab_size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS.splitlines(keepends=True), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
