"""The whole engine on the triton kernels, against the engine on the reference in float32.

With `pytest --gpu` this runs on a GPU, in all three types and with the head shapes of real models.
Without it, a small version runs in Triton's interpreter. Neither needs a network, transformers or
the gateway's packages.
"""

from dataclasses import dataclass
from functools import cache
from random import Random

import pytest
import torch

from kvgrove.engine.loading import load_engine
from kvgrove.protocol import EngineSettings, Sampling, Submit
from tests.kernels.backends import DEVICE, ON_GPU, TRITON_DTYPES, dtype_name, needs_triton
from tests.tiny import VOCAB_SIZE, make_model

pytestmark = needs_triton

PAGE_TOKENS = 16
if ON_GPU:
    MODELS = {  # family, heads, KV heads, head size
        "llama-32x8x128": ("llama", 32, 8, 128),
        "llama-15x5x64": ("llama", 15, 5, 64),
        "qwen2-28x4x128": ("qwen2", 28, 4, 128),
        "qwen3-16x8x128": ("qwen3", 16, 8, 128),
    }
    HIDDEN_SIZE, PROMPT_TOKENS, OUTPUT_TOKENS, STEP_TOKENS = 1024, 1500, 40, 512
else:
    MODELS = {"qwen3-3x1x16": ("qwen3", 3, 1, 16)}
    HIDDEN_SIZE, PROMPT_TOKENS, OUTPUT_TOKENS, STEP_TOKENS = 64, 44, 8, 24
# On the root mean square difference of a position's log-probabilities, whose spread is about 2.
TOLERANCES = {"float32": 2e-4, "float16": 0.03, "bfloat16": 0.25}


@dataclass
class Reply:
    tokens: list[int]
    logprobs: list[list[float]]  # for each output token, the whole vocabulary's
    cached_tokens: int = 0


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(name):
        family, heads, kv_heads, head_dim = MODELS[name]
        return make_model(
            tmp_path_factory.mktemp(name),
            family,
            dtype=torch.bfloat16,  # so that rounding the weights adds nothing to the difference
            hidden_size=HIDDEN_SIZE,
            intermediate_size=2 * HIDDEN_SIZE,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
        )

    return folder_of


class Trial:
    """Runs prompts on triton, and has the reference recompute every position from nothing."""

    def __init__(self, folder, dtype):
        self._dtype = dtype
        self._settings = {
            "model_folder": str(folder),
            "device": str(DEVICE),
            "block_size": PAGE_TOKENS,
        }
        self._reference = load_engine(
            EngineSettings(
                **self._settings,
                kernels="reference",
                dtype="float32",
                kv_cache_tokens=8 * (PROMPT_TOKENS + OUTPUT_TOKENS),
                enable_prefix_caching=False,
            )
        )

    def start(self, kv_cache_tokens):
        engine = load_engine(
            EngineSettings(
                **self._settings,
                kernels="triton",
                dtype=self._dtype,
                kv_cache_tokens=kv_cache_tokens,
                max_num_batched_tokens=STEP_TOKENS,
                max_model_len=2048,
            )
        )
        assert (engine.info.kernels, engine.info.dtype) == ("triton", self._dtype)
        return engine

    def run(self, engine, prompts):
        """The reference follows triton's tokens, so a near tie does not end the comparison."""
        replies = generate(engine, prompts, OUTPUT_TOKENS)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert len(reply.tokens) == OUTPUT_TOKENS
            contexts = [prompt + reply.tokens[:count] for count in range(OUTPUT_TOKENS)]
            expected = torch.tensor([r.logprobs[0] for r in generate(self._reference, contexts, 1)])
            errors = (torch.tensor(reply.logprobs) - expected).square().mean(1).sqrt()
            assert errors.max() < TOLERANCES[self._dtype]
            if self._dtype == "float32":
                chosen = expected[range(OUTPUT_TOKENS), reply.tokens]
                assert (expected.amax(1) - chosen).max() < 1e-4, "another token, without a near tie"
        assert engine.stats(0).held_tokens == 0
        return replies


@pytest.fixture(
    scope="module",
    params=[(name, dtype_name(dtype)) for name in MODELS for dtype in TRITON_DTYPES],
    ids="-".join,
)
def trial(request, folder_of):
    name, dtype = request.param
    return Trial(folder_of(name), dtype)


def generate(engine, prompts, max_tokens):
    sampling = Sampling(
        max_tokens=max_tokens, temperature=0, ignore_eos=True, top_logprobs=VOCAB_SIZE
    )
    for index, prompt in enumerate(prompts):
        engine.submit(Submit(index, "tenant", prompt, sampling))
    replies = [Reply([], []) for _ in prompts]
    while engine.has_work:
        for output in engine.step():
            reply = replies[output.sequence_id]
            reply.tokens += output.token_ids
            for position in output.logprobs:
                by_token = {entry.token_id: entry.logprob for entry in position.top}
                reply.logprobs.append([by_token[token] for token in range(VOCAB_SIZE)])
            if output.finish:
                assert output.finish.reason == "length", output.finish.error
                reply.cached_tokens = output.finish.cached_tokens
    return replies


def random_prompt(first_token, tokens):
    return [first_token, *Random(first_token).choices(range(3, VOCAB_SIZE), k=tokens - 1)]


def test_prompt_chunks_mixed_with_decodes(trial):
    engine = trial.start(kv_cache_tokens=8 * PROMPT_TOKENS)
    lengths = (1, PAGE_TOKENS, PROMPT_TOKENS)
    trial.run(engine, [random_prompt(10 + index, n) for index, n in enumerate(lengths)])
    assert engine.stats(0).steps > OUTPUT_TOKENS  # unchunked, all three would end together


def test_cache_hits_that_end_inside_a_page(trial):
    engine = trial.start(kv_cache_tokens=8 * PROMPT_TOKENS)
    prompt, shared_tokens = random_prompt(10, PROMPT_TOKENS), PROMPT_TOKENS // 2 + 1
    fork = prompt[:shared_tokens] + random_prompt(0, 9)
    [cold] = trial.run(engine, [prompt])
    warm, forked = trial.run(engine, [prompt, fork])
    cached = [cold.cached_tokens, warm.cached_tokens, forked.cached_tokens]
    assert cached == [0, PROMPT_TOKENS - 1, shared_tokens]


def test_preemption_in_a_full_pool(trial):
    # Both prompts fit with a page to spare, and each reply needs another page.
    pages_each = PROMPT_TOKENS // PAGE_TOKENS
    engine = trial.start(kv_cache_tokens=(2 * pages_each + 1) * PAGE_TOKENS)
    trial.run(engine, [random_prompt(first, pages_each * PAGE_TOKENS - 3) for first in (10, 11)])
    assert engine.stats(0).preemptions > 0
