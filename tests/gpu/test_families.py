"""Each kind of layer through the whole engine, with graphs, chunks, a snapshot hit and drafts.

The models share their attention's and experts' sizes, and so most of their compiled kernels.
gpt-oss is among the models of `test_engine.py`.
"""

import pytest
import torch

from kvgrove.engine.scheduling.step_times import StepFeatures, StepTimes
from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove.protocol import Caching
from tests.gpu.drawn import drawn_model
from tests.gpu.trial import (
    HIDDEN_SIZE,
    LONG,
    PROMPT_TOKENS,
    SERVING_DTYPE,
    WINDOW,
    Trial,
    random_prompt,
)
from tests.kernels.backends import ON_GPU
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE

pytestmark = LONG

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
HEADS, HEAD_DIM = (8, 128) if ON_GPU else (2, 16)
EXPERTS, INNER_SIZE = 8, HIDDEN_SIZE // 2
MOST_ERROR = 0.1  # in bfloat16, `reference` itself loses up to 0.03 on these models
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": EOS_TOKEN_ID,
    "torch_dtype": "bfloat16",
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 2 * HIDDEN_SIZE,
    "moe_intermediate_size": INNER_SIZE,
    "num_hidden_layers": 3,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 4096,
}
FAMILIES = {
    "qwen3.5-moe": {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "layer_types": [LINEAR, FULL, LINEAR],
        "linear_num_key_heads": HEADS // 2,
        "linear_num_value_heads": HEADS,
        "linear_key_head_dim": HEAD_DIM,
        "linear_value_head_dim": HEAD_DIM,
        "num_experts": EXPERTS,
        "shared_expert_intermediate_size": INNER_SIZE,
    },
    "nemotron-h": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "ME*-M",
        "mamba_num_heads": HEADS,
        "mamba_head_dim": HEAD_DIM // 2,
        "ssm_state_size": HEAD_DIM,
        "n_groups": 2,
        "n_routed_experts": EXPERTS,
        "moe_shared_expert_intermediate_size": INNER_SIZE,
    },
    "granite4": {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": [LINEAR, FULL, LINEAR],
        "mamba_n_heads": 4 * HIDDEN_SIZE // HEAD_DIM if ON_GPU else 4,
        "mamba_d_state": HEAD_DIM,
        "num_local_experts": 0,
        "shared_intermediate_size": 2 * HIDDEN_SIZE,
        "attention_multiplier": HEAD_DIM**-0.5,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", FULL, "conv"],
        "block_auto_adjust_ff_dim": False,
    },
    "gemma4": {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "sliding_window": WINDOW,
        "global_head_dim": HEAD_DIM,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 2 * HEAD_DIM,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 30.0,
    },
    "glm4-moe": {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "num_hidden_layers": 2,
        "use_qk_norm": True,
        "n_routed_experts": EXPERTS,
        "n_group": 2,
        "routed_scaling_factor": 2.5,
    },
}


@pytest.fixture(params=["float32", SERVING_DTYPE])
def dtype(request):
    return request.param


@pytest.fixture(params=FAMILIES)
def trial(request, dtype, tmp_path, monkeypatch):
    config = COMMON | {"tie_word_embeddings": False} | FAMILIES[request.param]
    # At a near tie, 16 bits choose another expert than the reference. So there all are chosen.
    if config.keys() & {"num_experts", "n_routed_experts"}:
        config["num_experts_per_tok"] = 2 if dtype == "float32" else EXPERTS
        config["topk_group"] = 1 if dtype == "float32" else config.get("n_group", 1)
    return Trial(drawn_model(tmp_path / "model", config, monkeypatch), dtype)


def test_a_conversation(trial, monkeypatch):
    import triton

    replays, replay, compiled = [], torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
    monkeypatch.setattr(StepTimes, "costs", StepFeatures(step=0.01))  # so that drafts are free
    engine = trial.start(enable_speculation=True, kv_cache_tokens=2**15)
    hook = "jit_cache_hook"
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda **call: compiled.append(call["repr"]))

    prompt, shared_tokens = random_prompt(10, PROMPT_TOKENS), PROMPT_TOKENS // 2 + 1
    caching = Caching(snapshots=(shared_tokens, PROMPT_TOKENS - 1))
    [cold] = trial.run(engine, [prompt], caching=caching)
    whole = prompt + cold.tokens

    def predict(self, tokens, most_tokens):  # for the first prompt, 3 right tokens and a wrong one
        draft = [*whole[len(tokens) :][:3], 6]
        return [(each, 0.95) for each in draft][:most_tokens]

    monkeypatch.setattr(NgramMatch, "predict", predict)
    fork = prompt[:shared_tokens] + random_prompt(0, 20)
    replies = trial.run(engine, [prompt, fork, random_prompt(11, 2)])
    cached = [reply.finish.cached_tokens for reply in replies]
    assert cached == [PROMPT_TOKENS - 1, shared_tokens, 0]
    assert trial.reference.errors([cold, *replies]).max() < MOST_ERROR
    stats = engine.stats(0)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert bool(replays) == ON_GPU
    assert compiled == []
