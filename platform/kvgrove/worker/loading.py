"""Builds an engine, or the runner of a rank that follows one, from its settings."""

import gc
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.engine import Engine, OverlappedEngine
from kvgrove.engine.grammar.client import GrammarClient
from kvgrove.engine.grammar.messages import GrammarSetup
from kvgrove.engine.output_processor import OutputProcessor
from kvgrove.engine.plan import Plan
from kvgrove.engine.runner import Runner
from kvgrove.engine.scheduling.scheduler import Scheduler
from kvgrove.engine.step_sampler import RowProcessor, StepSampler
from kvgrove.engine.tiers.pool_storage import ONE_RANK, Ranks
from kvgrove.engine.tiers.startup import open_storage, open_tiers
from kvgrove.kernels.interface import Backend
from kvgrove.kernels.selection import WEIGHT_FORMATS, select_backend
from kvgrove.models.config import ModelConfig, read_config
from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.models.folder.sampling_defaults import read_sampling_defaults, sampling_notes
from kvgrove.models.weights.loader import load_decoder
from kvgrove.models.weights.progress import LoadProgress
from kvgrove.protocol import EngineSettings, ModelInfo, SamplingDefaults
from kvgrove.worker import ranks, sizing
from kvgrove.worker.kv_scales import find_formats
from kvgrove_radix.cache import NoPrefixCache, PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.stateful import StatefulCache
from kvgrove_radix.tree.state import StateSize

_COLLECTIONS_PER_FULL_ONE = 1000  # of the middle generation; Python's own is 10


@dataclass(frozen=True)
class _Rank:
    runner: Runner
    backend: Backend
    pages: int
    notes: list[str]
    expert_share: float


@sizing.refusing_what_does_not_fit()
def _load_rank(
    settings: EngineSettings, config: ModelConfig, rank: int, meeting_file: str
) -> _Rank:
    """Every rank runs this, and all that has a collective before the first plan belongs here."""
    settings = ranks.place_rank(settings, rank)
    backend, notes = select_backend(settings, config.dtype, config.overflows_float16)
    group = ranks.join(rank, settings.tensor_parallel_size, meeting_file, backend.device)
    folder = Path(settings.model_folder)
    weight_format = WEIGHT_FORMATS[settings.quantization]
    on_progress = LoadProgress() if rank == 0 else lambda share: None
    decoder = load_decoder(folder, config, backend, group, weight_format, on_progress)
    kv_formats = find_formats(settings.kv_cache_dtype, folder, decoder)
    group.least(0)  # free memory is measured once every rank has its weights

    shapes = decoder.kv_shapes(settings.block_size, kv_formats)
    pages = sizing.pool_pages(settings, decoder, shapes)
    runner = sizing.make_runner(settings, decoder, shapes, pages)
    return _Rank(runner, backend, pages, notes, decoder.shard.expert_share)


def load_follower(settings: EngineSettings, rank: int, meeting_file: str) -> Runner:
    config = read_config(Path(settings.model_folder))
    settings = sizing.fit_step_to_experts(settings, config)
    return _load_rank(settings, config, rank, meeting_file).runner


def load_engine(
    settings: EngineSettings,
    meeting_file: str = "",
    broadcast: Callable[[Plan], None] = lambda plan: None,
    all_ranks: Ranks = ONE_RANK,
    *,
    clock: Callable[[], float] = time.monotonic,
    process_rows: RowProcessor | None = None,
) -> Engine:
    """Load the model and wire an engine. Raises StartError for whatever the operator can fix.

    With several ranks, the others must be loading too, and `broadcast` sends them each plan.
    """
    folder = Path(settings.model_folder)
    checkpoint = CheckpointHash(folder)
    config = read_config(folder)
    settings = sizing.fit_step_to_experts(settings, config)
    max_model_len = sizing.max_model_len(settings, config)
    uses_file = settings.generation_config == "auto"
    sampling_defaults = read_sampling_defaults(folder) if uses_file else SamplingDefaults()
    detokenizer = Detokenizer(folder)
    leader = _load_rank(settings, config, 0, meeting_file)
    backend, pages, notes = leader.backend, leader.pages, leader.notes

    page_tokens = settings.block_size
    layout = leader.runner.pool.layout
    state = sizing.state_size(settings, backend.device, config, layout)
    cache = _new_cache(settings, pages, state)
    limits = sizing.limits_in_pool(settings, backend.device, layout, pages)
    limits = replace(limits, expert_share=leader.expert_share)

    notes += sampling_notes(sampling_defaults)
    longest_tokens = pages * page_tokens if state is None else state.longest_tokens(pages)
    if longest_tokens < max_model_len:
        notes.append(
            f"The KV pool limits a request to {longest_tokens:,} of the model's "
            f"{max_model_len:,} tokens."
        )
    info = ModelInfo(
        architecture=config.architecture,
        checkpoint=checkpoint.result(),
        device=str(backend.device),
        dtype=str(backend.dtype).removeprefix("torch."),
        kernels=backend.name,
        vocab_size=config.vocab_size,
        max_model_len=max_model_len,
        capacity_tokens=pages * page_tokens,
        max_num_batched_tokens=limits.step_tokens,
        max_num_seqs=limits.running_sequences,
        target_itl_ms=round(limits.target_itl_seconds * 1000, 3)
        if limits.chunked_prefill
        else None,
        kv_cache_dtype=settings.kv_cache_dtype,
        quantization=settings.quantization,
        quantized_as=tuple(config.quantization.names),
        tensor_parallel_size=settings.tensor_parallel_size,
        sampling_defaults=sampling_defaults,
        page_bytes=layout.page_bytes * all_ranks.size,
        state=state,
        host_bytes=sizing.host_bytes(settings, backend.device, pages, layout.page_bytes),
        spare_gpu_workers=sizing.spare_gpu_workers(settings, backend.device),
        notes=tuple(notes),
        worker_id=uuid.uuid4().hex,
    )
    template_ends = (each for each in settings.end_token_ids if each < config.vocab_size)
    eos_token_ids = config.eos_token_ids.union(template_ends)
    end_token_ids = tuple(sorted(eos_token_ids))
    grammars = GrammarClient(GrammarSetup(str(folder), config.vocab_size, end_token_ids))
    overlaps = limits.overlaps
    runner = leader.runner
    storage = open_storage(settings, runner.pool, all_ranks)
    scheduler = Scheduler(cache, limits, open_tiers(settings, info, cache, storage))
    outputs = OutputProcessor(scheduler, grammars, detokenizer, eos_token_ids)
    sampler = StepSampler(
        scheduler, runner, outputs.requests, grammars, overlaps=overlaps, process_rows=process_rows
    )
    engine_type = OverlappedEngine if overlaps else Engine
    return engine_type(info, scheduler, runner, sampler, outputs, grammars, clock, broadcast)


def _new_cache(settings: EngineSettings, pages: int, state: StateSize | None) -> PrefixCache:
    hash_key, rules = settings.hash_key or os.urandom(32), Rules(settings.eviction_policy)
    shares_prefixes = settings.enable_prefix_caching
    if state is not None:
        return StatefulCache(pages, state, rules, hash_key, shares_prefixes=shares_prefixes)
    cache_type = PrefixCache if shares_prefixes else NoPrefixCache
    return cache_type(pages, settings.block_size, rules, hash_key)


def freeze_heap() -> None:
    """Keep the garbage collector from walking what has been loaded, which lives for ever.

    A full collection still walks the cache's tree, which leaves no garbage, so they are made rare.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
