"""Where a plan falls short, and what the operator can change."""

from collections.abc import Iterator

from kvgrove.kernels.page_layout import PageLayout
from kvgrove.models.config import ModelConfig
from kvgrove.planning.costs import GIB
from kvgrove.planning.estimate import Estimates, Traffic
from kvgrove.planning.gpus import GPU
from kvgrove.settings import Settings


def obstacles(
    settings: Settings, gpu: GPU, layout: PageLayout, estimates: Estimates
) -> Iterator[str]:
    """Why the server would not start."""
    if settings.kv_cache_dtype == "fp8" and not gpu.has_fp8:
        yield f"The {gpu.name} has no fp8. Use --kv-cache-dtype auto."
    wanted_tokens = settings.kv_cache_tokens
    least_tokens = layout.least_pages * layout.page_tokens
    if wanted_tokens and wanted_tokens < settings.block_size:
        yield f"--kv-cache-tokens is less than one page of {settings.block_size} tokens."
    elif wanted_tokens and wanted_tokens < least_tokens:
        yield f"--kv-cache-tokens is less than {least_tokens:,}, which one sequence's state needs."
    elif estimates.capacity_tokens < least_tokens:
        yield (
            f"The model does not fit: each GPU needs {estimates.weight_bytes / GIB:,.1f} GiB for "
            f"weights and {estimates.working_bytes / GIB:,.1f} GiB to work in, and may use "
            f"{gpu.memory_gib * settings.gpu_memory_utilization:,.1f} GiB. Raise "
            "--tensor-parallel-size or --gpu-memory-utilization, or lower --max-num-seqs."
        )
    elif wanted_tokens and wanted_tokens - estimates.capacity_tokens >= settings.block_size:
        yield (
            f"--kv-cache-tokens is {wanted_tokens:,}, but only {estimates.capacity_tokens:,} fit."
        )


def shortfalls(
    config: ModelConfig, settings: Settings, traffic: Traffic, estimates: Estimates
) -> Iterator[str]:
    """What a server that starts would not do for this traffic."""
    context_tokens = settings.max_model_len or config.max_context_tokens
    longest_tokens = max(traffic.request_tokens, traffic.session_tokens)
    if longest_tokens > context_tokens:
        yield (
            f"A request or session of {longest_tokens:,} tokens is longer than the context of "
            f"{context_tokens:,}."
        )
    needed = estimates.needed_sequences or 1
    state_tokens = estimates.snapshot_tokens
    held_tokens = max(
        needed * (traffic.request_tokens + state_tokens), longest_tokens + state_tokens
    )
    if held_tokens > estimates.capacity_tokens:
        fp8 = "" if settings.kv_cache_dtype != "auto" else " or use --kv-cache-dtype fp8"
        yield (
            f"The traffic does not fit: running requests hold up to {held_tokens:,} tokens, and "
            f"the pool has {estimates.capacity_tokens:,}. Add GPUs{fp8}."
        )
    if needed > estimates.max_num_seqs:
        yield (
            f"The peak needs {needed:,} sequences at once, but max_num_seqs is "
            f"{estimates.max_num_seqs:,}, so requests would queue."
        )
    if estimates.load is not None and estimates.load > 1:
        yield (
            f"One replica is too slow: if every reply is of p99 length, the peak takes "
            f"{estimates.load:,.2f} times the GPU time that there is. Add GPUs."
        )
    if estimates.full_step_ms > traffic.target_itl_ms:
        yield (
            f"A full step takes about {estimates.full_step_ms:,.0f} ms, which streams wait for "
            f"while long prompts are read. --target-itl-ms is {traffic.target_itl_ms:g}."
        )
    if traffic.target_ttft_ms is not None and estimates.ttft_ms > traffic.target_ttft_ms:
        yield (
            f"The first token takes about {estimates.ttft_ms:,.0f} ms even with no queue. "
            f"--target-ttft-ms is {traffic.target_ttft_ms:g}."
        )
