"""The host's time for a step: a GPU's default engine over a model that costs nothing."""

import gc
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models

from benchmarks.simulators.free_model import PAGE_TOKENS, VOCAB, free_runner
from kvgrove.bench.driver import Run
from kvgrove.bench.workloads import Scenario
from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.engine import Engine, OverlappedEngine
from kvgrove.engine.grammar.client import GrammarClient
from kvgrove.engine.grammar.messages import GrammarSetup
from kvgrove.engine.output_processor import OutputProcessor
from kvgrove.engine.scheduling.scheduler import Scheduler
from kvgrove.engine.step_sampler import StepSampler
from kvgrove.protocol import Caching, EngineSettings, ModelInfo, Sampling, Submit
from kvgrove.worker.sizing import step_limits
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules

_SEQUENCES = (32, 64, 128, 256, 512, 1024)
_QUICK_SEQUENCES = (32, 256)
_VARIED_SEQUENCES = 256  # this size also runs with long contexts and with penalties
_PROMPT_TOKENS = range(2048, 4096)
_OUTPUT_TOKENS = 4096
_LONG_TOKENS = 128 * 1024
_TENANTS = 16
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "top_p": 0.9}


class Mix(NamedTuple):
    """A batch of sequences."""

    name: str
    sequences: int
    long_sequences: int = 0  # so many begin with the same _LONG_TOKENS
    has_penalties: bool = False


def made_up_detokenizer() -> Detokenizer:
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    vocabulary = {word: token_id for token_id, word in enumerate(islice(words, VOCAB))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(str(Path(folder, "tokenizer.json")))
        detokenizer = Detokenizer(Path(folder))
    # A server that has been up for a while has met the tokens that it samples.
    text = detokenizer.stream(continues_prompt=True)
    for token_id in range(VOCAB):
        text.push(token_id)
    return detokenizer


def decoding_engine(mix: Mix, detokenizer: Detokenizer, seed: int) -> Engine:
    """One whose sequences have all passed their prompts, and will go on for thousands of steps."""
    sequences, own_tokens = mix.sequences, _PROMPT_TOKENS.stop + _OUTPUT_TOKENS
    context_tokens = _LONG_TOKENS + own_tokens
    capacity_tokens = _LONG_TOKENS + sequences * own_tokens
    settings = EngineSettings(model_folder="", max_num_seqs=sequences)
    limits = step_limits(settings, torch.device("cuda"))
    info = ModelInfo(
        architecture="none",
        checkpoint="",
        device="cpu",
        dtype="none",
        kernels="none",
        vocab_size=VOCAB,
        max_model_len=context_tokens,
        capacity_tokens=capacity_tokens,
        max_num_batched_tokens=limits.step_tokens,
        max_num_seqs=sequences,
    )
    cache = PrefixCache(capacity_tokens // PAGE_TOKENS, PAGE_TOKENS, Rules())
    scheduler = Scheduler(cache, limits)
    grammars = GrammarClient(GrammarSetup("", VOCAB, ()))
    runner = free_runner(limits, context_tokens, capacity_tokens // PAGE_TOKENS, seed)
    outputs = OutputProcessor(scheduler, grammars, detokenizer, frozenset())
    sampler = StepSampler(scheduler, runner, outputs.requests, grammars, overlaps=True)
    engine = OverlappedEngine(info, scheduler, runner, sampler, outputs, grammars)
    rng = random.Random(seed)
    long_prefix = _random_tokens(rng, _LONG_TOKENS)
    options: dict[str, Any] = _PENALTIES if mix.has_penalties else {}
    for index in range(sequences):
        tenant, prompt = str(index % _TENANTS), _random_tokens(rng, rng.choice(_PROMPT_TOKENS))
        if index < mix.long_sequences:
            tenant, prompt = "long", long_prefix + prompt
        sampling = Sampling(max_tokens=_OUTPUT_TOKENS, seed=rng.getrandbits(64), **options)
        engine.submit(Submit(index, tenant, prompt, sampling, Caching()))
    while len(engine.step()) < sequences:
        pass
    return engine


def _random_tokens(rng: random.Random, count: int) -> list[int]:
    return list(memoryview(rng.randbytes(2 * count)).cast("H"))


def _mixes(sizes: Sequence[int]) -> Iterator[Mix]:
    for size in sizes:
        name = f"{size:,} sequences"
        yield Mix(name, size)
        if size == _VARIED_SEQUENCES:
            yield Mix(f"{name}, one long", size, long_sequences=1)
            yield Mix(f"{name}, all long", size, long_sequences=size)
            yield Mix(f"{name}, penalties", size, has_penalties=True)


def measure(quick: bool, repeats: int, seed: int) -> Iterator[Run]:
    sizes, steps = (_QUICK_SEQUENCES, 32) if quick else (_SEQUENCES, 160)
    scenario = Scenario("step", (), [], compares=False)
    detokenizer = made_up_detokenizer()
    gc.collect()
    gc.freeze()  # as the worker does
    try:
        for mix in _mixes(sizes * repeats):
            started, size = time.perf_counter(), mix.sequences
            seconds = _step_cpu_seconds(decoding_engine(mix, detokenizer, seed), size, steps)
            figures = {"step_ms": seconds * 1e3, "sequence_us": seconds * 1e6 / size}
            yield Run(scenario, mix.name, time.perf_counter() - started, [], figures)
    finally:
        gc.unfreeze()


def _step_cpu_seconds(engine: Engine, sequences: int, steps: int) -> float:
    started = time.process_time()
    tokens = sum(len(engine.step()) for _ in range(steps))
    seconds = time.process_time() - started
    assert tokens == steps * sequences
    return seconds / steps
