"""The host's time for a step: the real engine over a model that costs nothing."""

import gc
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models

from kvgrove.bench.driver import Run
from kvgrove.bench.workloads import Scenario
from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.engine import Engine, OverlappedEngine
from kvgrove.engine.grammar.client import GrammarClient
from kvgrove.engine.grammar.messages import GrammarSetup
from kvgrove.engine.output_processor import OutputProcessor
from kvgrove.engine.packing import pack
from kvgrove.engine.plan import Plan
from kvgrove.engine.runner import Runner
from kvgrove.engine.sampling.inputs import SamplingRow, SamplingTable
from kvgrove.engine.sampling.sampler import Samples
from kvgrove.engine.scheduling.scheduler import Limits, Scheduler
from kvgrove.engine.step_sampler import StepSampler
from kvgrove.protocol import Caching, ModelInfo, Sampling, Submit
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules

_SEQUENCES = (32, 64, 128, 256, 512, 1024)
_QUICK_SEQUENCES = (32, 256)
_VOCAB = 128_256
_PAGE_TOKENS = 16
_STEP_TOKENS = 8192
_PROMPT_TOKENS = range(2048, 4096)
_CONTEXT_TOKENS = 8192
_TENANTS = 16


class _FreeRunner(Runner):
    """Prepares every array that a device would be sent, and sends none."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed % 2**64)

    def forward(self, plan: Plan) -> None:
        pack(plan.chunks, _PAGE_TOKENS)

    def sample(self, rows: Sequence[SamplingRow]) -> Samples:
        SamplingTable(rows, _VOCAB)
        return Samples(torch.from_numpy(self._rng.integers(_VOCAB, size=len(rows))))


def made_up_detokenizer() -> Detokenizer:
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    vocabulary = {word: token_id for token_id, word in enumerate(islice(words, _VOCAB))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(str(Path(folder, "tokenizer.json")))
        detokenizer = Detokenizer(Path(folder))
    # A server that has been up for a while has met the tokens that it samples.
    text = detokenizer.stream(continues_prompt=True)
    for token_id in range(_VOCAB):
        text.push(token_id)
    return detokenizer


def decoding_engine(sequences: int, detokenizer: Detokenizer, seed: int) -> Engine:
    """One whose sequences have all passed their prompts, and will go on for thousands of steps."""
    capacity_tokens = sequences * _CONTEXT_TOKENS
    info = ModelInfo(
        architecture="none",
        checkpoint="",
        device="cpu",
        dtype="none",
        kernels="none",
        vocab_size=_VOCAB,
        max_model_len=_CONTEXT_TOKENS,
        capacity_tokens=capacity_tokens,
        max_num_batched_tokens=_STEP_TOKENS,
        max_num_seqs=sequences,
    )
    cache = PrefixCache(capacity_tokens // _PAGE_TOKENS, _PAGE_TOKENS, Rules())
    scheduler = Scheduler(cache, Limits(_STEP_TOKENS, sequences))
    grammars = GrammarClient(GrammarSetup("", _VOCAB, ()))
    runner = _FreeRunner(seed)
    outputs = OutputProcessor(scheduler, grammars, detokenizer, frozenset())
    sampler = StepSampler(scheduler, runner, outputs.requests, grammars, overlaps=True)
    engine = OverlappedEngine(info, scheduler, runner, sampler, outputs, grammars)
    rng = random.Random(seed)
    for index in range(sequences):
        prompt = list(memoryview(rng.randbytes(2 * rng.choice(_PROMPT_TOKENS))).cast("H"))
        sampling = Sampling(max_tokens=_CONTEXT_TOKENS - len(prompt), seed=rng.getrandbits(64))
        engine.submit(Submit(index, str(index % _TENANTS), prompt, sampling, Caching()))
    while len(engine.step()) < sequences:
        pass
    return engine


def measure(quick: bool, repeats: int, seed: int) -> Iterator[Run]:
    sizes, steps = (_QUICK_SEQUENCES, 32) if quick else (_SEQUENCES, 160)
    scenario = Scenario("step", (), [], compares=False)
    detokenizer = made_up_detokenizer()
    gc.collect()
    gc.freeze()  # as the worker does
    try:
        for size in sizes * repeats:
            started = time.perf_counter()
            seconds = _step_cpu_seconds(decoding_engine(size, detokenizer, seed), size, steps)
            figures = {"step_ms": seconds * 1e3, "sequence_us": seconds * 1e6 / size}
            yield Run(scenario, f"{size:,} sequences", time.perf_counter() - started, [], figures)
    finally:
        gc.unfreeze()


def _step_cpu_seconds(engine: Engine, sequences: int, steps: int) -> float:
    started = time.process_time()
    tokens = sum(len(engine.step()) for _ in range(steps))
    seconds = time.process_time() - started
    assert tokens == steps * sequences
    return seconds / steps
