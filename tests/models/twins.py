"""Twins: the families' real architectures at small, odd sizes, made and saved by transformers.

Every weight is random, norms, biases and sinks included, so leaving one out changes the logits.
"""

import copy

import pytest
import torch
import transformers

from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, save_tokenizer

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOW = 11
SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 74,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 0,
    "pad_token_id": None,
    "eos_token_id": EOS_TOKEN_ID,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 256.0,
    "original_max_position_embeddings": 16,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL]}
QWEN_EXPERTS = {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
QWEN_AXES = {"rope_theta": 5e6, "mrope_section": [6, 3, 3], "mrope_interleaved": True}
GEMMA_4 = ALTERNATING | {
    "pad_token_id": 0,
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MINISTRAL = {
    "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 48,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [],
}

# Each twin's model type, and its language model's keys beyond the shared ones.
TWINS = {
    "gemma3": (
        "gemma3_text",
        ALTERNATING
        | {
            "query_pre_attn_scalar": 17,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "gemma3-multimodal": ("gemma3", ALTERNATING),
    "gemma4": ("gemma4", GEMMA_4_LARGE),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA_4_LARGE
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 19,
        },
    ),
    "gemma4-small": (
        "gemma4_text",
        GEMMA_4
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4-unified": ("gemma4_unified", GEMMA_4_LARGE),
    "glm4-moe": (
        "glm4_moe",
        {
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 12,
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 22,
            "routed_scaling_factor": 2.5,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        ALTERNATING
        | {
            "intermediate_size": 48,  # as in the real ones, the down projection is square
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "laguna": (
        "laguna",
        QWEN_EXPERTS
        | {
            "sliding_window": WINDOW,
            "layer_types": [FULL, SLIDING],
            "num_attention_heads_per_layer": [6, 10],
            "shared_expert_intermediate_size": 18,
            "moe_routed_scaling_factor": 2.5,
            "moe_router_logit_softcapping": 2.0,
            "rope_parameters": {
                FULL: YARN | {"attention_factor": 1.3, "partial_rotary_factor": 0.5},
                SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "minimax-m2": (
        "minimax_m2",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "rotary_dim": 12},
    ),
    "ministral3": ("ministral3", MINISTRAL),
    "ministral3-multimodal": ("mistral3", MINISTRAL | {"model_type": "ministral3"}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": WINDOW}),
    "muse-glimmer": ("muse_glimmer", ALTERNATING | {"final_logit_softcapping": 2.0}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3-vl": ("qwen3_vl", {"rope_parameters": QWEN_AXES}),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN_EXPERTS | {"rope_parameters": QWEN_AXES}),
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
DELTA_NET_EXPERTS = DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 18}
DELTA_NET_AXES = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1]}
NEMOTRON = {
    "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR],
    "num_hidden_layers": 5,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 8,
    "mamba_head_dim": 10,
    "n_groups": 4,
    "ssm_state_size": 14,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "moe_shared_expert_intermediate_size": 18,
    "routed_scaling_factor": 2.5,
}
GRANITE_4 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "shared_intermediate_size": 26,
    "mamba_n_heads": 6,
    "mamba_d_state": 24,
    "mamba_chunk_size": 16,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "norm_eps": 1e-3}
LFM2_DENSE = LFM2 | {"block_multiple_of": 6, "block_ffn_dim_multiplier": 1.3}
# The same for the twins that keep a recurrent state.
HYBRIDS = {
    "qwen3.5": ("qwen3_5", DELTA_NET | {"rope_parameters": DELTA_NET_AXES}),
    "qwen3.5-moe": ("qwen3_5_moe", DELTA_NET_EXPERTS | {"rope_parameters": DELTA_NET_AXES}),
    "qwen3.8": ("qwen3_5_moe_text", DELTA_NET_EXPERTS | {"attention_bias": True}),
    "qwen3-next": (
        "qwen3_next",
        DELTA_NET_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON),
    "nemotron-h-latent": (
        "nemotron_h",
        NEMOTRON
        | {
            "moe_latent_size": 20,
            "mlp_bias": True,
            "use_bias": True,
            "time_step_limit": [0.02, 0.2],
        },
    ),
    "granite4": ("granitemoehybrid", GRANITE_4 | {"num_local_experts": 4}),
    "granite4-dense": (
        "granitemoehybrid",
        GRANITE_4
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "lfm2": ("lfm2", LFM2_DENSE | {"conv_bias": True}),
    "lfm2-multimodal": ("lfm2_vl", LFM2_DENSE | {"model_type": "lfm2"}),
    "lfm2-moe": ("lfm2_moe", LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1}),
    "lfm3": ("lfm3", LFM2 | {"layer_types": [SLIDING, FULL, "conv"], "sliding_window": WINDOW}),
}
# The multimodal model types, with the keys that stand beside `text_config`.
TOWERS = {
    "gemma3": {
        "vision_config": TOWER | {"image_size": 32, "patch_size": 16},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {"vision_config": TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4}},
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}
    },
    "mistral3": {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8}},
    "muse_glimmer": {"vision_config": TOWER, "out_hidden_size": 64, "projector_hidden_size": 16},
    "lfm2_vl": {"vision_config": TOWER | {"num_patches": 4}, "projector_hidden_size": 16},
    "qwen3_5": {"vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER},
    "qwen3_vl": {"vision_config": QWEN_TOWER},
    "qwen3_vl_moe": {"vision_config": QWEN_TOWER},
}


def cases(names, *quick):
    """The names as a test's parameters. All but the quick ones are for the acceptance run."""
    return [
        pytest.param(name, marks=[] if name in quick else [pytest.mark.acceptance])
        for name in names
    ]


def make_twin(name, **overrides):
    """A transformers model in float32."""
    model_type, keys = (TWINS | HYBRIDS)[name]
    keys = copy.deepcopy(SHARED | keys | overrides)
    maker = transformers.AutoModelForCausalLM
    if model_type in TOWERS:
        keys = {"text_config": keys, **copy.deepcopy(TOWERS[model_type])}
        maker = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(model_type, **keys)
    model = maker.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    _randomize(model)
    return model.eval()


def save_twin(model, folder, *, fused_experts=False):
    """Experts are saved as the family's makers did, or as transformers holds them in memory."""
    model.save_pretrained(folder, save_original_format=not fused_experts)
    save_tokenizer(folder, VOCAB_SIZE)
    return folder


@torch.no_grad()
def twin_logits(model, prompt):
    return model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0]


@torch.no_grad()
def _randomize(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if weight.dim() > 1 and not name.endswith("bias"):
            weight.copy_(noise * 1.3 * weight.shape[-1] ** -0.5)
        elif name.endswith("sinks"):
            weight.copy_(2 * noise)
        elif name.endswith(("A_log", "dt_bias")):  # heads remember a few tokens, or hundreds
            weight.copy_(noise - 1.5)
        else:  # around its initial 0 or 1
            weight.round_().add_(0.2 * noise)
