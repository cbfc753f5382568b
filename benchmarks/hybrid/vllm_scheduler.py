"""Counts the prompt tokens that vLLM's own scheduler and KV cache manager would compute.

    python benchmarks/hybrid/vllm_scheduler.py MODEL WORKLOAD... --unit 0 --unit 16

Run it with vLLM's Python. It loads the model once, for the cache's layout, and then builds a
scheduler for each combination of flags. No step runs the model, and time is simulated.
`benchmarks.hybrid.workloads` writes the WORKLOAD files.
"""

import copy
import json
import os
from collections import deque
from heapq import heappop, heappush
from itertools import count, product
from pathlib import Path
from typing import Any

import click
from vllm import LLM, SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

_LOADED_BYTES = 2**28
_FLAG_NAMES = ("pool_bytes", "unit", "retention_blocks", "max_num_seqs")
_OUTPUT_TOKEN = 2**31 - 1  # no prompt has it


@click.command()
@click.argument("model")
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--unit", "units", type=int, multiple=True, help="--prefix-match-unit; 0 is unset.")
@click.option(
    "--retention-blocks",
    "retentions",
    type=int,
    multiple=True,
    help="--prefix-cache-retention-interval, in blocks. 1 keeps every state.",
)
@click.option("--max-num-seqs", "sequences", type=int, multiple=True, default=[128])
@click.option("--block-size", default=32, show_default=True)
@click.option("--ssm-dtype", default="auto", help="--mamba-ssm-cache-dtype")
def main(
    model: str,
    files: tuple[Path, ...],
    units: tuple[int, ...],
    retentions: tuple[int, ...],
    sequences: tuple[int, ...],
    block_size: int,
    ssm_dtype: str,
) -> None:
    """Print a JSON line for each workload, pool and combination of flags."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    loaded = LLM(
        model,
        enforce_eager=True,
        enable_prefix_caching=True,
        async_scheduling=False,
        distributed_executor_backend="uni",
        block_size=block_size,
        mamba_ssm_cache_dtype=ssm_dtype,
        kv_cache_memory_bytes=_LOADED_BYTES,
    )
    core = loaded.llm_engine.engine_core.engine_core
    for file in files:
        workload = json.loads(file.read_text())
        for flags in product(workload["pool_bytes"], units or [0], retentions or [0], sequences):
            figures = _run(workload, *_scheduler(core, workload, *flags))
            named = dict(zip(_FLAG_NAMES, flags, strict=True))
            click.echo(json.dumps({"workload": file.stem, **named, **figures}))


def _scheduler(
    core: Any,
    workload: dict[str, Any],
    pool_bytes: int,
    unit: int,
    retention_blocks: int,
    sequences: int,
) -> tuple[Any, Any]:
    """A scheduler as vLLM's engine core would build it, and the hasher of its requests."""
    config, cache = core.vllm_config, copy.copy(core.scheduler.kv_cache_config)
    # The pool is rounded up, in vLLM's favour.
    cache.num_blocks = -(-pool_bytes * cache.num_blocks // _LOADED_BYTES)
    config.cache_config.num_gpu_blocks = cache.num_blocks
    config.cache_config.prefix_match_unit = unit or None
    config.scheduler_config.max_num_seqs = sequences
    config.scheduler_config.max_num_batched_tokens = workload["step_tokens"]
    config.scheduler_config.max_num_scheduled_tokens = workload["step_tokens"]
    block_tokens, hash_tokens = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
    cache.hash_block_size = hash_tokens
    cache.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        cache, config, block_tokens, hash_tokens
    )
    cache.prefix_cache_retention_interval = retention_blocks * block_tokens
    scheduler = Scheduler(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=core.structured_output_manager,
        block_size=block_tokens,
        hash_block_size=hash_tokens,
    )
    hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
    return scheduler, kv_cache_utils.get_request_block_hasher(hash_tokens, hash_function)


def _run(workload: dict[str, Any], scheduler: Any, hasher: Any) -> dict[str, int]:
    unstarted = deque(deque(turns) for turns in workload["conversations"])
    order = count()
    due = [(0.0, next(order), unstarted.popleft()) for _ in range(workload["concurrency"])]
    running: dict[str, tuple[Any, deque[dict[str, Any]]]] = {}
    starts: dict[str, int] = {}  # what each request found at its first admission
    now, prefilled_tokens, prompt_tokens = 0.0, 0, 0
    while due or running:
        if not running:
            now = max(now, due[0][0])
        while due and due[0][0] <= now:
            _, number, turns = heappop(due)
            request = _request(str(number), turns.popleft(), hasher, scheduler.hash_block_size)
            prompt_tokens += request.num_prompt_tokens
            prefilled_tokens -= request.max_tokens - 1  # its decodes
            running[request.request_id] = request, turns
            scheduler.add_request(request)
        step = scheduler.schedule()
        for new in step.scheduled_new_reqs:
            starts.setdefault(new.req_id, new.num_computed_tokens)
        ids = list(step.num_scheduled_tokens)
        requests = [running[each][0] for each in ids]
        sampled = [[_OUTPUT_TOKEN] * (r.num_computed_tokens >= r.num_tokens) for r in requests]
        indexes = {each: index for index, each in enumerate(ids)}
        scheduler.update_from_output(step, ModelRunnerOutput(ids, indexes, sampled))
        tokens = step.total_num_scheduled_tokens
        prefilled_tokens += tokens
        now += workload["step_seconds"] + tokens * workload["token_seconds"]
        for request in requests:
            if request.is_finished():
                _, turns = running.pop(request.request_id)
                if turns:
                    heappush(due, (now + turns[0]["pause_seconds"], next(order), turns))
                elif unstarted:
                    heappush(due, (now, next(order), unstarted.popleft()))
    return {
        "block_tokens": scheduler.block_size,
        "prompt_tokens": prompt_tokens,
        "computed_tokens": prompt_tokens - sum(starts.values()),
        "with_recomputation": prefilled_tokens,
    }


def _request(request_id: str, turn: dict[str, Any], hasher: Any, hash_tokens: int) -> Any:
    """A turn keeps its prompt's hashes, which take longer than all the rest, for the next run."""

    def new_hashes(request: Any) -> Any:
        if request.num_tokens > request.num_prompt_tokens:
            return hasher(request)
        if turn.get("hash_tokens") != hash_tokens:
            turn.update(hash_tokens=hash_tokens, hashes=hasher(request))
        return turn["hashes"]

    prompt: list[int] = []
    for start, stop in turn["prompt"]:
        prompt += range(start, stop)
    sampling = SamplingParams(max_tokens=turn["output_tokens"], temperature=0, ignore_eos=True)
    return Request(request_id, prompt, sampling, None, block_hasher=new_hashes)


if __name__ == "__main__":
    main()
