"""The server that a trace came from, as far as a replay must know it."""

from typing import Annotated

from msgspec import Meta, Struct

from kvgrove.cluster.router import Policy
from kvgrove.protocol import EngineSettings, ModelInfo, SchedulingPolicy
from kvgrove_radix.tree.state import StateSize

MOST_REPLICAS = 1024
MOST_TOKENS = 2**40

_Size = Annotated[int, Meta(ge=0, le=2**24)]
_Limit = Annotated[int, Meta(ge=1, le=2**31)]
_Tokens = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]


class ModelState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A `StateSize`, less the size of a page."""

    recurrent_pages: _Size = 0
    window_tokens: _Size = 0
    block_pages: _Size = 0
    chunk_tokens: _Size = 0

    def __post_init__(self) -> None:
        if bool(self.window_tokens) != bool(self.block_pages):
            raise ValueError("`window_tokens` and `block_pages` go together")
        if not (self.recurrent_pages or self.block_pages):
            raise ValueError("a state needs `recurrent_pages` or `block_pages`")

    @classmethod
    def of(cls, size: StateSize) -> "ModelState":
        return cls(
            recurrent_pages=size.recurrent_pages,
            window_tokens=size.window_tokens,
            block_pages=size.block_pages,
            chunk_tokens=size.chunk_tokens,
        )


class Server(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Most fields are named for a flag of `kvgrove serve`. Sizes are those of each replica."""

    replicas: Annotated[int, Meta(ge=1, le=MOST_REPLICAS)] = 1
    routing_policy: Policy = "cache_aware"
    scheduling_policy: SchedulingPolicy = "fair"
    max_num_batched_tokens: _Limit = 2048
    max_num_seqs: _Limit = 256
    enable_chunked_prefill: bool = True
    target_itl_ms: Annotated[float, Meta(gt=0)] | None = None
    max_session_wait_seconds: Annotated[float, Meta(ge=0)] = 0.0
    host_cache_tokens: _Tokens = 0
    disk_cache_tokens: _Tokens = 0
    page_bytes: Annotated[int, Meta(ge=1, le=2**40)] = 2**17  # it sets the size of a tier's entries
    cache_max_tier_tokens: dict[str, Annotated[int, Meta(ge=0)]] = {}  # by tenant
    state: ModelState | None = None

    @classmethod
    def of(cls, settings: EngineSettings, info: ModelInfo) -> "Server":
        """One replica of a running server."""

        def tier_tokens(size_gb: float) -> int:
            return min(int(size_gb * 2**30) // info.page_bytes * settings.block_size, MOST_TOKENS)

        return cls(
            scheduling_policy=settings.scheduling_policy,
            max_num_batched_tokens=info.max_num_batched_tokens,
            max_num_seqs=info.max_num_seqs,
            enable_chunked_prefill=settings.enable_chunked_prefill,
            target_itl_ms=info.target_itl_ms or None,
            max_session_wait_seconds=settings.max_session_wait_seconds,
            host_cache_tokens=tier_tokens(settings.host_cache_gb),
            disk_cache_tokens=tier_tokens(settings.disk_cache_gb),
            page_bytes=info.page_bytes,
            state=info.state and ModelState.of(info.state),
        )

    def state_size(self, page_tokens: int, stride: int) -> StateSize | None:
        """For a replay, whose steps have `stride` times the tokens."""
        if (state := self.state) is None:
            return None
        return StateSize(
            page_tokens,
            recurrent_pages=state.recurrent_pages,
            window_tokens=state.window_tokens,
            block_pages=state.block_pages,
            chunk_tokens=max(state.chunk_tokens, self.max_num_batched_tokens) * stride,
        )

    def total_tokens(self, capacity_tokens: int) -> int:
        """What all pools and tiers hold together, with pools of this size."""
        return self.replicas * (capacity_tokens + self.host_cache_tokens + self.disk_cache_tokens)
