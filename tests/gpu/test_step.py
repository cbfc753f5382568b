"""Graphs, overlap, shared prefixes, fp8, moves and sampling on the triton kernels."""

from itertools import product

import pytest
import torch

from kvgrove.engine import cuda_graphs as graphs
from kvgrove.engine.runner import Runner
from kvgrove.errors import StartError
from kvgrove.protocol import Caching, Segment
from tests.gpu.trial import (
    DENSE_MODEL,
    EXPERT_MODEL,
    HAS_FP8,
    LONG,
    MODELS,
    PROMPT_TOKENS,
    SERVING_DTYPE,
    Trial,
    generate,
    needs_fp8,
    random_prompt,
    save_model,
)
from tests.kernels.backends import ON_GPU

pytestmark = LONG

SEQUENCES = 19 if ON_GPU else 3  # between two sizes of graph
SHARED_TOKENS = 1000 if ON_GPU else 131
DTYPES = ["float32", SERVING_DTYPE] if ON_GPU else ["float32"]
also_with_experts = pytest.mark.parametrize(
    "trial", list(product([DENSE_MODEL, EXPERT_MODEL], DTYPES)), indirect=True, ids="-".join
)


@pytest.fixture(scope="module", params=list(product([DENSE_MODEL], DTYPES)), ids="-".join)
def trial(request, folder_of):
    name, dtype = request.param
    return Trial(folder_of(name, dtype), dtype)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The bucket of each step that a graph ran. A CPU runs the same buffers with no graph."""
    buckets, replay = [], graphs.StepGraphs.replay

    def counting(self, bucket):
        buckets.append(bucket)
        return replay(self, bucket)

    monkeypatch.setattr(graphs.StepGraphs, "replay", counting)
    if not ON_GPU:
        monkeypatch.setattr(graphs, "recorder_for", lambda backend: lambda work: work)
    return buckets


def ragged_prompts():
    lengths = [PROMPT_TOKENS, *(1 + 7 * index for index in range(SEQUENCES - 1))]
    return [random_prompt(10 + index, tokens) for index, tokens in enumerate(lengths)]


def prompts_on_one_tree():
    """All but the last share a trunk, and every other one a branch too."""
    trunk, branch = random_prompt(5, SHARED_TOKENS), random_prompt(6, SHARED_TOKENS // 4)
    stems = [trunk + branch if index % 2 else trunk for index in range(SEQUENCES - 1)]
    return [stem + random_prompt(10 + n, 3 + n) for n, stem in enumerate([*stems, []])]


@pytest.mark.parametrize("overlaps", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@also_with_experts
def test_a_batch_that_shrinks(trial, replays, eager, overlaps):
    engine = trial.start(enforce_eager=eager, async_scheduling=overlaps)
    trial.run(engine, ragged_prompts(), stagger=2)
    assert not replays if eager else len(set(replays)) > 1


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@also_with_experts
def test_sequences_on_shared_paths(trial, monkeypatch, eager):
    from kvgrove.kernels.triton import tiles

    found, find_sharing = [], tiles.find_sharing

    def recording(*args):
        found.append(find_sharing(*args))
        return found[-1]

    monkeypatch.setattr(tiles, "find_sharing", recording)
    engine = trial.start(enforce_eager=eager, max_num_batched_tokens=512)
    trial.run(engine, prompts_on_one_tree(), stagger=1)
    assert any(sharing.paths for sharing in found)


@needs_fp8
def test_fp8_kv_loses_no_more_than_it_does_on_the_reference(trial, replays):
    def mean_error(kernels):
        engine = trial.start(kernels=kernels, kv_cache_dtype="fp8", max_num_batched_tokens=512)
        return trial.reference.errors(generate(engine, prompts_on_one_tree())).mean()

    error = mean_error("triton")
    assert replays
    assert 1e-3 < error < 2 * mean_error("reference")


@pytest.mark.skipif(HAS_FP8, reason="this device has fp8")
def test_fp8_is_refused_on_a_gpu_without_it(trial):
    with pytest.raises(StartError, match="fp8"):
        trial.start(kv_cache_dtype="fp8")


@pytest.mark.parametrize("kv_type", ["auto", pytest.param("fp8", marks=needs_fp8)])
def test_blend_moves_a_segment_behind_another_prefix(trial, tmp_path, kv_type):
    """With one layer, KV depends on a token and its position alone, so a move changes nothing."""
    trial = Trial(save_model(tmp_path, *MODELS[DENSE_MODEL], num_hidden_layers=1), trial.dtype)
    engine, segment = trial.start(kv_cache_dtype=kv_type), random_prompt(9, 80)
    replies = []
    for front in (random_prompt(10, 21), random_prompt(11, 5)):
        caching = Caching(blends=True, segments=(Segment(len(front), len(front) + len(segment)),))
        prompts = [[*front, *segment, 7, 8]]
        replies += (trial.run if kv_type == "auto" else generate)(engine, prompts, caching=caching)
    assert [reply.finish.blended_tokens for reply in replies] == [0, len(segment)]
    if kv_type == "fp8":  # a rotated key is rounded a second time
        computed, moved = (trial.reference.errors([reply]).mean() for reply in replies)
        assert moved < 3 * computed


def test_a_seed_draws_the_same_in_an_overlapped_batch_as_alone_on_the_reference(folder_of):
    trial, prompts = Trial(folder_of(DENSE_MODEL, "float32"), "float32"), ragged_prompts()[:4]
    options = {"seed": 2**63 + 5, "temperature": 1.3, "top_p": 0.95, "top_k": 50, "min_p": 0.01}
    options |= {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "logit_bias": {20: 2.0}}
    options |= {"top_logprobs": 1}
    replies = generate(trial.start(own_sampler=True, async_scheduling=True), prompts, **options)
    plain = trial.start(kernels="reference", async_scheduling=False)
    for reply in replies:
        assert reply.tokens == generate(plain, [reply.prompt], **options)[0].tokens
    assert replies[0].tokens != generate(plain, prompts[:1], **options | {"seed": 1})[0].tokens


@pytest.mark.skipif(not ON_GPU, reason="the interpreter compiles nothing")
@also_with_experts
def test_nothing_compiles_in_service(trial, monkeypatch):
    import triton

    engine, compiled = trial.start(), []
    hook = "jit_cache_hook"
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda **call: compiled.append(call["repr"]))
    for prompts in (ragged_prompts(), prompts_on_one_tree(), ragged_prompts()[:1]):
        generate(engine, prompts, stagger=2)
    assert compiled == []


@pytest.mark.skipif(not ON_GPU, reason="a CPU has no device to wait for")
@also_with_experts
def test_launching_a_step_never_waits_for_the_gpu(trial, monkeypatch):
    def without_waiting(launch):
        def guarded(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return guarded

    engine = trial.start()
    for name in ("forward", "sample"):
        monkeypatch.setattr(Runner, name, without_waiting(getattr(Runner, name)))
    trial.run(engine, ragged_prompts())
    generate(engine, prompts_on_one_tree(), temperature=0.8, top_p=0.9, repetition_penalty=1.1)
