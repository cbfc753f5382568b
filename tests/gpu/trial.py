"""Runs prompts on an engine, and has the reference recompute them in float32 with no cache.

With `pytest --gpu` this is on a GPU, with the head shapes of real models. Without it, a small
version runs in Triton's interpreter. Neither needs a network, transformers or the gateway.
"""

from dataclasses import dataclass, field
from functools import partial
from random import Random

import pytest
import torch

from kvgrove.engine.packing import pack
from kvgrove.engine.sampling.sampler import sample_with_torch
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import Caching, EngineSettings, Finish, Sampling, Submit
from kvgrove.worker.loading import load_engine
from tests.gpu.gpt_oss import make_gpt_oss
from tests.kernels.backends import DEVICE, HAS_FP8, ON_GPU, needs_triton
from tests.models.running import pool_for
from tests.tiny import VOCAB_SIZE, make_model

PAGE_TOKENS = 16
if ON_GPU:
    MODELS = {  # family, heads, KV heads, head size
        "llama-32x8x128": ("llama", 32, 8, 128),
        "llama-8x1x128": ("llama", 8, 1, 128),  # one rank of eight of a 70B model
        "llama-15x5x64": ("llama", 15, 5, 64),
        "qwen2-28x4x128": ("qwen2", 28, 4, 128),
        "qwen3-16x8x128": ("qwen3", 16, 8, 128),
        "gpt-oss-64x8x64": ("gpt_oss", 64, 8, 64),
    }
    HIDDEN_SIZE, PROMPT_TOKENS, OUTPUT_TOKENS, STEP_TOKENS = 1024, 1500, 40, 512
    WINDOW = 128
else:
    MODELS = {"qwen3-3x1x16": ("qwen3", 3, 1, 16), "gpt-oss-2x1x16": ("gpt_oss", 2, 1, 16)}
    HIDDEN_SIZE, PROMPT_TOKENS, OUTPUT_TOKENS, STEP_TOKENS = 64, 44, 8, 24
    WINDOW = 13
DENSE_MODEL, *_, EXPERT_MODEL = MODELS
SERVING_DTYPE = "bfloat16" if ON_GPU else "float16"  # the interpreter's bfloat16 is wrong
# On the root mean square difference of a position's log-probabilities, whose spread is about 2.
TOLERANCES = {"float32": 2e-4, "float16": 0.03, "bfloat16": 0.25}

# For tests that are too slow for `make test` in the interpreter.
LONG = [needs_triton] if ON_GPU else [needs_triton, pytest.mark.acceptance]
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="NOT CHECKED: this GPU has no fp8")


def save_model(folder, family, heads, kv_heads, head_dim, **changes):
    make = partial(make_model, family=family)
    if family == "gpt_oss":
        make = partial(make_gpt_oss, sliding_window=WINDOW)
    return make(
        folder,
        dtype=torch.bfloat16,  # so that rounding the weights adds nothing to the difference
        hidden_size=HIDDEN_SIZE,
        intermediate_size=2 * HIDDEN_SIZE,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        **changes,
    )


def random_prompt(first_token, tokens):
    return [first_token, *Random(first_token).choices(range(3, VOCAB_SIZE), k=tokens - 1)]


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)  # for each token, the top ones
    finish: Finish | None = None


def generate(engine, prompts, *, caching=None, stagger=0, **options):
    """With `stagger`, each reply is that many tokens shorter than the one before."""
    options = {"temperature": 0, "ignore_eos": True, "top_logprobs": VOCAB_SIZE} | options
    lengths = [max(OUTPUT_TOKENS - stagger * index, 2) for index in range(len(prompts))]
    for index, prompt in enumerate(prompts):
        sampling = Sampling(max_tokens=lengths[index], **options)
        engine.submit(Submit(index, "tenant", prompt, sampling, caching or Caching()))
    replies = [Reply(prompt) for prompt in prompts]
    while engine.has_work:
        for output in engine.step():
            reply = replies[output.sequence_id]
            reply.tokens += output.token_ids
            reply.logprobs += [{e.token_id: e.logprob for e in at.top} for at in output.logprobs]
            reply.finish = output.finish
    for reply, length in zip(replies, lengths, strict=True):
        assert (reply.finish.reason, len(reply.tokens)) == ("length", length), reply.finish.error
    return replies


class Reference:
    """It follows a reply's own tokens, so a near tie does not end the comparison."""

    def __init__(self, folder):
        self._backend = ReferenceBackend(DEVICE, torch.float32)
        self._decoder = load_decoder(folder, read_config(folder), self._backend)

    @torch.inference_mode()
    def logprobs(self, reply):
        tokens = reply.prompt + reply.tokens[:-1]
        pool, [pages] = pool_for(self._decoder, 1, len(tokens))
        logits = self._decoder.forward(
            torch.tensor(tokens),
            pack([pages.chunk(0, tokens)], PAGE_TOKENS, pool.layout.state_size()).batch,
            pool,
            torch.arange(len(reply.prompt) - 1, len(tokens)),
        )
        return logits.log_softmax(1).cpu()

    def errors(self, replies):
        """For each output token, the root mean square difference of its log-probabilities."""
        errors = []
        for reply in replies:
            for top, expected in zip(reply.logprobs, self.logprobs(reply), strict=True):
                difference = torch.tensor(list(top.values())) - expected[list(top)]
                errors.append(difference.square().mean().sqrt())
        return torch.stack(errors)


class Trial:
    def __init__(self, folder, dtype):
        self.dtype = dtype
        self.reference = Reference(folder)
        self._folder = folder

    def settings(self, **changes):
        usual = {
            "device": str(DEVICE),
            "kernels": "triton",
            "dtype": self.dtype,
            "block_size": PAGE_TOKENS,
            "kv_cache_tokens": 16 * PROMPT_TOKENS,
            "max_num_batched_tokens": STEP_TOKENS,
            "max_num_seqs": 24,
            "max_model_len": 2048,
            "gpu_memory_utilization": 1.0,  # other tests share the GPU
        }
        return EngineSettings(model_folder=str(self._folder), **usual | changes)

    def start(self, *, own_sampler=ON_GPU, **changes):
        """The interpreter takes seconds for a row's log-probabilities, so there torch samples."""
        settings = self.settings(**changes)
        engine = load_engine(settings)
        assert (engine.info.kernels, engine.info.dtype) == (settings.kernels, self.dtype)
        if not own_sampler:
            engine.runner.sampler = sample_with_torch
        return engine

    def run(self, engine, prompts, **options):
        replies = generate(engine, prompts, **options)
        assert self.reference.errors(replies).max() < TOLERANCES[self.dtype]
        for reply in replies if self.dtype == "float32" else ():
            expected = self.reference.logprobs(reply)
            chosen = expected[range(len(reply.tokens)), reply.tokens]
            assert (expected.amax(1) - chosen).max() < 1e-4, "another token, without a near tie"
        assert engine.stats(0).held_tokens == 0
        return replies
