"""The pool, limits and speed of one replica under some traffic."""

import math
from bisect import bisect_left

from msgspec import Struct

from kvgrove.errors import StartError
from kvgrove.models.config import ModelConfig
from kvgrove.models.sharding import Shard
from kvgrove.planning.costs import GIB, Costs
from kvgrove.planning.gpus import GPU
from kvgrove.planning.weight_sizes import WeightSizes
from kvgrove.settings import Settings
from kvgrove_radix.tree.state import StateSize

# The engine's own limits on a GPU. A test holds the two together.
DEFAULT_SEQUENCES = 256
MAX_STEP_TOKENS = 8192
MAX_DEFAULT_POOL_TOKENS = 2**24

MAX_SEQUENCES = 65536
_STEP_TOKENS_UNIT = 256


class Traffic(Struct, frozen=True, kw_only=True):
    peak_qps: float | None
    prompt_tokens: int
    p99_output_tokens: int
    session_tokens: int
    cache_hit_rate: float
    decode_rate: float | None
    target_itl_ms: float
    target_ttft_ms: float | None

    @property
    def request_tokens(self) -> int:
        return self.prompt_tokens + self.p99_output_tokens

    @property
    def decode_context_tokens(self) -> float:
        return self.prompt_tokens + self.p99_output_tokens / 2

    @property
    def uncached_tokens(self) -> float:
        return max(self.prompt_tokens * (1 - self.cache_hit_rate), 1)

    @property
    def uncached_position(self) -> float:
        return self.prompt_tokens - self.uncached_tokens / 2


class Estimates(Struct, frozen=True, kw_only=True):
    """Bytes are those of each GPU."""

    parameters: int
    active_parameters: int  # without the experts that a token does not choose
    weight_bytes: int
    working_bytes: int
    kv_bytes: int
    kv_bytes_per_token: int
    capacity_tokens: int
    # A snapshot at the end of a session: the recurrent state and the freed layers' last window.
    snapshot_bytes: int
    snapshot_tokens: int  # the same, as a part of `capacity_tokens`
    freed_window_tokens: int | None  # window layers keep the KV of only so many tokens
    sessions: int  # each with its snapshot
    decode_rate: float  # tokens a second for one sequence: the traffic's own, if it has one
    needed_sequences: int | None  # peak QPS * p99 output / decode rate
    max_num_seqs: int
    max_num_batched_tokens: int
    full_step_ms: float
    host_step_ms: float  # the host's part of a step that only decodes
    ttft_ms: float  # with no other prompt ahead
    load: float | None  # the GPU time that a second of peak traffic takes


def estimate(
    config: ModelConfig, settings: Settings, costs: Costs, gpu: GPU, traffic: Traffic
) -> Estimates:
    """Limits that the settings fix are kept. Raises StartError where `serve` would."""
    context_tokens = settings.max_model_len or config.max_context_tokens
    if context_tokens > config.max_context_tokens:
        raise StartError(
            f"--max-model-len is {context_tokens:,}, but this model's context is "
            f"{config.max_context_tokens:,} tokens."
        )
    decode_rate = traffic.decode_rate or _decode_rate(costs, traffic)
    needed = None
    if traffic.peak_qps is not None:
        # Rounding first keeps 0.1 * 300 / 30 from becoming 2.
        exact = round(traffic.peak_qps * traffic.p99_output_tokens / decode_rate, 6)
        needed = max(math.ceil(exact), 1)
    sequences = settings.max_num_seqs or min(needed or DEFAULT_SEQUENCES, MAX_SEQUENCES)
    decodes = min(needed or 1, sequences)
    step_tokens = settings.max_num_batched_tokens or _step_tokens(
        costs, traffic, decodes, sequences
    )

    largest_step = (
        step_tokens if settings.enable_chunked_prefill else max(step_tokens, context_tokens)
    )
    working_bytes = costs.working_bytes(largest_step, sequences)
    allowed_bytes = int(gpu.memory_gib * GIB * settings.gpu_memory_utilization)
    layout, page_tokens = costs.layout, settings.block_size
    room_pages = max(allowed_bytes - costs.weight_bytes - working_bytes, 0) // layout.page_bytes
    pages = min((settings.kv_cache_tokens or MAX_DEFAULT_POOL_TOKENS) // page_tokens, room_pages)
    if layout.has_state and not (settings.max_num_seqs or needed):
        sequences = min(sequences, layout.default_sequences(pages))
    state = layout.state_size() or StateSize(page_tokens)
    snapshot_pages = state.running_pages(traffic.session_tokens, traffic.session_tokens)

    chunk_tokens = max(largest_step - decodes, 1)
    full_steps, rest = divmod(traffic.uncached_tokens, chunk_tokens)
    full_seconds = _mixed_step_seconds(costs, traffic, decodes, chunk_tokens)
    rest_seconds = _mixed_step_seconds(costs, traffic, decodes, rest) if rest else 0
    whole = Shard(config)
    return Estimates(
        parameters=whole.parameters,
        active_parameters=whole.parameters - WeightSizes(whole, 1).unchosen_values,
        weight_bytes=costs.weight_bytes,
        working_bytes=working_bytes,
        kv_bytes=pages * layout.page_bytes,
        kv_bytes_per_token=layout.page_bytes // page_tokens,
        capacity_tokens=pages * page_tokens,
        snapshot_bytes=snapshot_pages * layout.page_bytes,
        snapshot_tokens=snapshot_pages * page_tokens,
        freed_window_tokens=layout.window_tokens or None,
        sessions=pages // (-(-traffic.session_tokens // page_tokens) + snapshot_pages),
        decode_rate=decode_rate,
        needed_sequences=needed,
        max_num_seqs=sequences,
        max_num_batched_tokens=step_tokens,
        full_step_ms=1000 * full_seconds,
        host_step_ms=1000 * costs.host_seconds(decodes),
        ttft_ms=1000 * (full_steps * full_seconds + rest_seconds),
        load=None if needed is None else _load(costs, traffic, needed),
    )


def _load(costs: Costs, traffic: Traffic, sequences: int) -> float:
    """It falls as more sequences share each reading of the weights."""
    prompt_seconds = costs.prompt_seconds(traffic.uncached_tokens, traffic.uncached_position)
    token_seconds = costs.step_seconds(sequences, traffic.decode_context_tokens) / sequences
    return (traffic.peak_qps or 0) * (prompt_seconds + traffic.p99_output_tokens * token_seconds)


def _decode_rate(costs: Costs, traffic: Traffic) -> float:
    """Sequences pile up until the replica finishes them as fast as they come."""
    alone = 1 / costs.step_seconds(1, traffic.decode_context_tokens)
    if traffic.peak_qps is None:
        return alone
    counts = range(1, MAX_SEQUENCES + 1)
    index = bisect_left(counts, True, key=lambda count: _load(costs, traffic, count) <= 1)
    if index == len(counts):  # it never does, so the rate is the one that the target asks for
        return min(1000 / traffic.target_itl_ms, alone)
    return alone if index == 0 else traffic.peak_qps * traffic.p99_output_tokens / counts[index]


def _step_tokens(costs: Costs, traffic: Traffic, decodes: int, sequences: int) -> int:
    """The largest step inside the target, and at least one with room beside every sequence."""
    least = (sequences // _STEP_TOKENS_UNIT + 1) * _STEP_TOKENS_UNIT
    inside = [
        tokens
        for tokens in range(least, MAX_STEP_TOKENS + 1, _STEP_TOKENS_UNIT)
        if 1000 * _mixed_step_seconds(costs, traffic, decodes, tokens - decodes)
        <= traffic.target_itl_ms
    ]
    return max(inside, default=least)


def _mixed_step_seconds(costs: Costs, traffic: Traffic, decodes: int, chunk_tokens: float) -> float:
    return costs.step_seconds(
        decodes, traffic.decode_context_tokens, chunk_tokens, traffic.uncached_position
    )
