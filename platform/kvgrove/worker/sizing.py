"""The limits that the operator left open, chosen from the model, the device and its memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import psutil
import torch

from kvgrove.engine import cuda_graphs as graphs
from kvgrove.engine.plan import Plan
from kvgrove.engine.runner import Runner
from kvgrove.engine.sampling.inputs import SamplingRow
from kvgrove.engine.sampling.sampler import Sampler
from kvgrove.engine.sampling.selection import select_sampler
from kvgrove.engine.scheduling.scheduler import Limits
from kvgrove.engine.tiers.budgets import host_slots
from kvgrove.errors import StartError
from kvgrove.kernels.cpu.library import supported_builds
from kvgrove.kernels.interface import KVShape
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.page_layout import PageLayout
from kvgrove.kernels.page_tables import TableStore
from kvgrove.kernels.page_transfers import STAGING_SHARE
from kvgrove.models.config import ModelConfig
from kvgrove.models.decoder import Decoder
from kvgrove.models.sharding import Shard
from kvgrove.protocol import EngineSettings, Sampling
from kvgrove.system.machine import available_bytes
from kvgrove.worker.ranks import is_on_cpu
from kvgrove_radix.tree.state import StateSize
from kvgrove_radix.tree.tokens import as_tokens

GIB = 2**30
CPU_STEP_TOKENS, _MOST_CPU_STEP_TOKENS = 512, 2048
_EXPERT_ROWS, _EXPERT_ROWS_ON_AMX = 32, 128  # multiplying so many takes longer than reading
_DRAFTED_GPU_STEP_TOKENS = 512  # past this a row costs what it does in a prompt
CPU_POOL_BYTES = 4 * GIB
CPU_POOL_STATES = 32  # recurrent states that a CPU's pool gets room for, beyond those bytes
# Small models would otherwise get millions of pages, whose bookkeeping outweighs their KV.
MAX_DEFAULT_POOL_TOKENS = {"cpu": 2**22, "cuda": 2**24}


@contextmanager
def refusing_what_does_not_fit() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartError(
            "The weights and one step do not fit in the GPU's free memory. Use a smaller model or "
            "--dtype, or lower --max-num-batched-tokens (with chunking off, --max-model-len). "
            f"torch says: {error}"
        ) from None


def fit_step_to_experts(settings: EngineSettings, config: ModelConfig) -> EngineSettings:
    """On a CPU, the settings with a default step that gives each expert enough rows.

    A step reads nearly every expert. With few rows for each, a prompt would only wait for memory.
    """
    if settings.max_num_batched_tokens or not is_on_cpu(settings):
        return settings
    if not (expert_share := Shard(config).expert_share):
        return settings
    rows = _EXPERT_ROWS_ON_AMX if "amx" in supported_builds() else _EXPERT_ROWS
    tokens = min(max(round(rows / expert_share), CPU_STEP_TOKENS), _MOST_CPU_STEP_TOKENS)
    return msgspec.structs.replace(settings, max_num_batched_tokens=tokens)


def step_limits(settings: EngineSettings, device: torch.device) -> Limits:
    is_cpu = device.type == "cpu"
    step_tokens, sequences, itl_ms = (CPU_STEP_TOKENS, 64, 250) if is_cpu else (8192, 256, 100)
    return Limits(
        settings.max_num_batched_tokens or step_tokens,
        settings.max_num_seqs or sequences,
        settings.enable_chunked_prefill,
        (settings.target_itl_ms or itl_ms) / 1000,
        settings.scheduling_policy,
        settings.enable_speculation is not False,
        session_wait_seconds=settings.max_session_wait_seconds,
        overlaps=not is_cpu if settings.async_scheduling is None else settings.async_scheduling,
        drafted_step_tokens=0 if is_cpu else _DRAFTED_GPU_STEP_TOKENS,
    )


def limits_in_pool(
    settings: EngineSettings, device: torch.device, layout: PageLayout, pages: int
) -> Limits:
    """`step_limits`, with no more sequences by default than fill half the pool with states."""
    limits = step_limits(settings, device)
    if not layout.has_state or settings.max_num_seqs:
        return limits
    sequences = min(limits.running_sequences, layout.default_sequences(pages))
    return replace(limits, running_sequences=sequences)


def max_model_len(settings: EngineSettings, config: ModelConfig) -> int:
    wanted = settings.max_model_len or config.max_context_tokens
    if wanted > config.max_context_tokens:
        raise StartError(
            f"--max-model-len is {wanted:,}, but this model's context is "
            f"{config.max_context_tokens:,} tokens."
        )
    return wanted


def page_layout(settings: EngineSettings, decoder: Decoder, shapes: list[KVShape]) -> PageLayout:
    """The same on every rank, since ranks hold equal parts of each layer."""
    return decoder.page_layout(shapes, max_model_len(settings, decoder.config))


def state_size(
    settings: EngineSettings, device: torch.device, config: ModelConfig, layout: PageLayout
) -> StateSize | None:
    return layout.state_size(_largest_step_tokens(settings, device, config))


def pool_pages(settings: EngineSettings, decoder: Decoder, shapes: list[KVShape]) -> int:
    """The pool's size, which all ranks agree on. Call it once the weights are loaded."""
    group, backend = decoder.group, decoder.backend
    layout = page_layout(settings, decoder, shapes)
    page_tokens, page_bytes = layout.page_tokens, layout.page_bytes
    if backend.device.type == "cpu":
        room_bytes = group.least(available_bytes()) // group.size  # the ranks share it
        state_bytes = CPU_POOL_STATES * layout.recurrent_pages * page_bytes
        wanted_bytes = CPU_POOL_BYTES // group.size + state_bytes
        default_bytes = min(wanted_bytes, room_bytes // 2) // settings.replicas
        remedy = "Lower --kv-cache-tokens or free some memory."
    else:
        room_bytes = group.least(_available_gpu_bytes(settings, decoder, shapes))
        if host_slots(settings, page_bytes):
            room_bytes = int(room_bytes / (1 + STAGING_SHARE))
        default_bytes = room_bytes
        remedy = (
            "Raise --gpu-memory-utilization, or lower --kv-cache-tokens or "
            "--max-num-batched-tokens."
        )
    if settings.kv_cache_tokens is None:
        most_pages = MAX_DEFAULT_POOL_TOKENS[backend.device.type] // page_tokens
        pages = max(min(default_bytes // page_bytes, most_pages), layout.least_pages)
    else:
        pages = settings.kv_cache_tokens // page_tokens
    if pages < 1:
        raise StartError(
            f"--kv-cache-tokens is {settings.kv_cache_tokens}, less than one page of "
            f"{page_tokens} tokens (--block-size)."
        )
    if pages < layout.least_pages:
        raise StartError(
            f"--kv-cache-tokens is {settings.kv_cache_tokens:,}, but this model needs at least "
            f"{layout.least_pages * page_tokens:,}: one sequence's state takes as much of the pool "
            f"as {(layout.least_pages - 1) * page_tokens:,} tokens."
        )
    if pages * page_bytes > room_bytes:
        raise StartError(
            f"A KV pool of {pages * page_tokens:,} tokens needs "
            f"{pages * page_bytes / GIB:.2f} GiB, but {max(room_bytes, 0) / GIB:.2f} GiB are "
            f"left beside the weights. {remedy}"
        )
    return pages


def make_runner(
    settings: EngineSettings, decoder: Decoder, shapes: list[KVShape], pages: int
) -> Runner:
    """With a new pool of which the cache may own `pages`, and with graphs if they can be had."""
    backend, page_tokens = decoder.backend, shapes[0].page_tokens
    layout = page_layout(settings, decoder, shapes)
    limits = step_limits(settings, backend.device)
    sequences = limits.running_sequences
    # A graph's padding is one more sequence, which may be longer than the model's context.
    longest_tokens = max_model_len(settings, decoder.config) + graphs.MAX_GRAPH_TOKENS
    tables = TableStore(sequences + 1, -(-longest_tokens // page_tokens), backend.device)
    sampler = select_sampler(decoder, sequences)
    record = None if settings.enforce_eager else graphs.recorder_for(backend)
    # The ranks must agree, since the graphs hold collectives.
    if record is None or not decoder.group.least(int(not backend.waits_for_device)):
        pool = KVCache(backend, shapes, pages, layout)
        return Runner(decoder, pool, page_tokens, tables=tables, sampler=sampler)
    pool = KVCache(backend, shapes, pages + 1, layout)
    buckets = graphs.buckets_for(limits.step_tokens, sequences, limits.sampled_rows)
    gc.collect()  # a dead graph that is collected during a capture would break the capture
    recorded = graphs.StepGraphs(decoder, pool, tables, record, buckets, scratch_page=pages)
    return Runner(decoder, pool, page_tokens, recorded, tables, sampler=sampler)


def host_bytes(settings: EngineSettings, device: torch.device, pages: int, page_bytes: int) -> int:
    """What a loaded worker will take of the host's memory, beside files that it shares."""
    size = psutil.Process().memory_info()
    own_bytes: int = size.rss - getattr(size, "shared", 0)
    ranks = settings.tensor_parallel_size
    if device.type == "cpu":
        return (own_bytes + pages * page_bytes) * ranks + int(settings.host_cache_gb * GIB)
    pinned_bytes = host_slots(settings, page_bytes * ranks) * page_bytes
    return (own_bytes + pinned_bytes) * ranks


def spare_gpu_workers(settings: EngineSettings, device: torch.device) -> int:
    if device.type == "cpu":
        return 0
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    room_bytes = free_bytes - int(total_bytes * (1 - settings.gpu_memory_utilization))
    # Beside what torch counts, each process has the driver's context and a step's activations.
    return max(room_bytes, 0) // (torch.cuda.memory_reserved(device) + 2 * GIB)


def _available_gpu_bytes(settings: EngineSettings, decoder: Decoder, shapes: list[KVShape]) -> int:
    """What the allowed share of the GPU leaves after weights, graphs, sampler and largest step."""
    device = decoder.backend.device
    limits = step_limits(settings, device)
    tokens = _largest_step_tokens(settings, device, decoder.config)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    # A graph names its pool's memory, so these only show what the real ones will take.
    with_graphs = make_runner(settings, decoder, shapes, 1)
    scratch = KVCache(decoder.backend, shapes, 1, page_layout(settings, decoder, shapes))
    _run_trial_step(decoder, scratch, with_graphs.sampler, tokens, min(limits.sampled_rows, tokens))
    peak_bytes = torch.cuda.max_memory_reserved(device)
    # Read while they exist, since the driver and NCCL hold memory that torch does not count.
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    usable_bytes = free_bytes + torch.cuda.memory_reserved(device)
    del with_graphs
    gc.collect()
    torch.cuda.empty_cache()
    # What other processes use comes out of our share, so that the margin stays free.
    margin_bytes = int(total_bytes * (1 - settings.gpu_memory_utilization))
    return usable_bytes - margin_bytes - peak_bytes


def _largest_step_tokens(
    settings: EngineSettings, device: torch.device, config: ModelConfig
) -> int:
    limits = step_limits(settings, device)
    if limits.chunked_prefill:
        return limits.step_tokens
    return max(limits.step_tokens, max_model_len(settings, config))


def _run_trial_step(
    decoder: Decoder, scratch: KVCache, sampler: Sampler, tokens: int, sequences: int
) -> None:
    """Run a step of this size with the costliest sampling, on a scratch pool of one page."""
    page_tokens, state = scratch.layout.page_tokens, scratch.layout.state_size()
    chunks = [graphs.scratch_chunk(-(-tokens // sequences), 0, page_tokens, state)] * sequences
    if state is not None:
        scratch.memory.gather([0] * state.largest_snapshot_pages)  # as a copy of a snapshot does
    sampling = Sampling(max_tokens=1, top_p=0.99, repetition_penalty=1.1, top_logprobs=1)
    runner = Runner(decoder, scratch, page_tokens, sampler=sampler)
    runner.forward(Plan([], chunks))
    # One greedy row makes the torch sampler copy the logits of all the others.
    samplings = [*[sampling] * (sequences - 1), Sampling(max_tokens=1, temperature=0)]
    if decoder.group.rank == 0:
        runner.sample([SamplingRow(each, as_tokens([0]), 1, b"\1") for each in samplings]).result()
