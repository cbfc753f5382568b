"""The messages between the gateway and a worker. They travel in batches, as msgpack lists."""

from typing import Literal

from msgspec import Struct

DType = Literal["auto", "float32", "bfloat16", "float16"]
Kernels = Literal["auto", "reference", "cpu", "triton"]
FinishReason = Literal["stop", "length", "cancelled", "error"]


class EngineSettings(Struct, frozen=True, kw_only=True):
    """What a worker starts with. `None` leaves the choice to the engine."""

    model_folder: str
    device: str = "auto"
    dtype: DType = "auto"
    kernels: Kernels = "auto"
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    block_size: int = 16
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    eviction_policy: str = "lru"


class Sampling(Struct, frozen=True, kw_only=True):
    """How one sequence picks its tokens and when it ends. The gateway has checked the ranges."""

    max_tokens: int  # at least 1, and prompt + max_tokens <= ModelInfo.context_tokens
    seed: int = 0  # 0 <= seed < 2**64; the gateway draws one when the client gives none
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    top_logprobs: int | None = None  # None reports no logprobs; 0 only the chosen token's
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False


class Submit(Struct, frozen=True, tag=True):
    """Start one sequence. A request with `n` choices is `n` sequences, which share their prompt."""

    sequence_id: int
    tenant_id: str
    prompt: list[int]
    sampling: Sampling
    cache_salt: str = ""
    # A chat reply starts a new text; a completion continues its prompt, leading space included.
    continues_prompt: bool = False


class Cancel(Struct, frozen=True, tag=True):
    """End a sequence early. Ignored when it has already ended."""

    sequence_id: int


class StatsQuery(Struct, frozen=True, tag=True):
    query_id: int


class CacheQuery(Struct, frozen=True, tag=True):
    """Ask how much of a prompt is cached now. It holds nothing, so the answer is an estimate."""

    query_id: int
    tenant_id: str
    cache_salt: str
    prompt: list[int]


class CacheAnswer(Struct, frozen=True, tag=True):
    query_id: int
    cached_tokens: int


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What the engine settled on at start."""

    architecture: str
    checkpoint: str  # a hash of the weights, config and tokenizer that were loaded
    device: str
    dtype: str
    kernels: str  # for people: "cpu (avx2)"
    vocab_size: int
    max_model_len: int
    capacity_tokens: int
    max_num_batched_tokens: int
    max_num_seqs: int
    notes: tuple[str, ...] = ()  # what the operator should know, such as a fallback that was taken

    @property
    def context_tokens(self) -> int:
        """The most that prompt and output may add up to."""
        return min(self.max_model_len, self.capacity_tokens)


class Ready(Struct, frozen=True, tag=True):
    info: ModelInfo


class StartFailed(Struct, frozen=True, tag=True):
    message: str


class Logprob(Struct, frozen=True, array_like=True):
    token_id: int
    logprob: float
    utf8: bytes  # the token's own bytes, which may be part of a character


class TokenLogprobs(Struct, frozen=True, array_like=True):
    chosen: Logprob
    top: list[Logprob]


class Finish(Struct, frozen=True, kw_only=True):
    """A sequence's account. Times are the worker's own intervals, so clocks need not agree."""

    reason: FinishReason
    cached_tokens: int  # fixed at first admission
    computed_tokens: int  # prompt tokens computed for the first time; recomputation is overhead
    output_tokens: int
    queue_ms: float  # submitted -> first scheduled
    prefill_ms: float  # first scheduled -> first token
    output_ms: float  # first token -> last token
    error: str = ""
    forward_tokens: int = 0  # all that it put through the model; these add up to the Stats counter


class Output(Struct, frozen=True, tag=True, omit_defaults=True):
    """What a step added to a sequence. Each sequence gets exactly one Output with `finish`.

    `text` holds whole characters and never a part of a stop string, so it may lag the tokens.
    """

    sequence_id: int
    token_ids: list[int] = []
    text: str = ""
    logprobs: list[TokenLogprobs] = []
    finish: Finish | None = None
    cached_tokens: int | None = None  # with the first token only


class TenantCacheStats(Struct, frozen=True):
    cached_tokens: int
    held_tokens: int


class Stats(Struct, frozen=True, tag=True, kw_only=True):
    """The pool in whole pages (free + cached + held = capacity), and the engine's counters."""

    query_id: int
    policy: str
    capacity_tokens: int
    free_tokens: int
    cached_tokens: int
    held_tokens: int
    tenants: dict[str, TenantCacheStats]  # by tenant id; only those that own pages
    running_sequences: int
    waiting_sequences: int
    steps: int
    forward_tokens: int  # every token that went through the model
    preemptions: int


Command = Submit | Cancel | StatsQuery | CacheQuery
Event = Ready | StartFailed | Output | Stats | CacheAnswer
