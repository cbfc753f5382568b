"""A model of an 8B shape, with the settings that a GPU has by default."""

import pytest
import torch

from kvgrove.protocol import EngineSettings
from kvgrove.worker.loading import load_engine
from tests.gpu.trial import HAS_FP8, LONG, SERVING_DTYPE, Reference, generate, random_prompt
from tests.kernels.backends import DEVICE, ON_GPU

pytestmark = LONG

LONG_TOKENS, SHARED_TOKENS, FORKS = (6000, 2000, 5) if ON_GPU else (40, 20, 1)


def start(folder, kernels="triton", **settings):
    return load_engine(
        EngineSettings(
            model_folder=str(folder),
            device=str(DEVICE),
            kernels=kernels,
            dtype=SERVING_DTYPE,
            **settings,
        )
    )


def test_it_loses_no_more_than_the_reference_does_in_the_same_types(large_model, free_memory):
    if ON_GPU and torch.cuda.get_device_properties(DEVICE).total_memory < 39 * 2**30:
        pytest.skip("NOT CHECKED: an 8B model in float32 needs a GPU of 40 GB")
    trunk = random_prompt(10, LONG_TOKENS)
    forks = [trunk[:SHARED_TOKENS] + random_prompt(20 + n, 9 + n) for n in range(FORKS)]
    kv_types, replies = ["auto", "fp8"] if HAS_FP8 else ["auto"], {}
    for kv_type in kv_types:
        for kernels in ("triton", "reference"):
            engine = start(large_model, kernels, kv_cache_dtype=kv_type, kv_cache_tokens=16384)
            replies[kernels, kv_type] = generate(engine, [trunk, *forks], top_logprobs=20)
            del engine
            free_memory()

    reference = Reference(large_model)
    errors = {key: reference.errors(each).mean().item() for key, each in replies.items()}
    assert errors["reference", "auto"] < 0.5, "rounding alone hides any fault in this model"
    for kv_type in kv_types:
        assert errors["triton", kv_type] < 2 * errors["reference", kv_type], errors


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU's memory")
@pytest.mark.parametrize("kv_type", ["auto", "fp8"] if HAS_FP8 else ["auto"])
def test_the_pool_fills_the_allowed_share_and_leaves_room_for_full_steps(large_model, kv_type):
    engine = start(large_model, gpu_memory_utilization=0.92, kv_cache_dtype=kv_type)
    prompts = [random_prompt(3 + index, 40) for index in range(engine.info.max_num_seqs)]
    generate(engine, prompts, temperature=1, top_p=0.9, repetition_penalty=1.1, top_logprobs=20)
    free_bytes, total_bytes = torch.cuda.mem_get_info(DEVICE)
    assert 0.85 < 1 - free_bytes / total_bytes < 0.94
