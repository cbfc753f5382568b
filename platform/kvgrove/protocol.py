"""The messages between the gateway and a worker. They travel in batches, as msgpack lists."""

import math
from hashlib import blake2b
from typing import Literal

from msgspec import Struct, structs

from kvgrove.reply_parser.shape import ReplyShape
from kvgrove_radix.accounting.leases import PinRefusal
from kvgrove_radix.outline import Outline
from kvgrove_radix.report import SessionReport, TenantReport
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.removals import Loss, SnapshotMiss
from kvgrove_radix.tree.state import StateSize

DType = Literal["auto", "float32", "bfloat16", "float16"]
KVType = Literal["auto", "fp8", "int8"]
Quantization = Literal["none", "int8", "int4"]
Kernels = Literal["auto", "reference", "cpu", "triton"]
GenerationConfig = Literal["auto", "none"]
SchedulingPolicy = Literal["fair", "fcfs"]
# `no_room`: the prompt cannot fit beside pins and other tenants' reserves, even if nothing ran.
# `too_complex`: its grammar ran into a limit of llguidance's.
# `too_late`: not even its first token could have come before its deadline, so nothing ran.
FinishReason = Literal["stop", "length", "cancelled", "no_room", "too_complex", "too_late", "error"]


class EngineSettings(Struct, frozen=True, kw_only=True):
    """What a worker starts with. `None` leaves the choice to the engine."""

    model_folder: str
    device: str = "auto"
    dtype: DType = "auto"
    generation_config: GenerationConfig = "auto"
    quantization: Quantization = "none"
    kernels: Kernels = "auto"
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    block_size: int = 16
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    target_itl_ms: float | None = None
    scheduling_policy: SchedulingPolicy = "fair"
    max_session_wait_seconds: float = 300.0
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    kv_cache_dtype: KVType = "auto"
    tensor_parallel_size: int = 1
    async_scheduling: bool | None = None
    enable_speculation: bool | None = None
    enforce_eager: bool = False
    eviction_policy: str = "elastic"
    host_cache_gb: float = 0.0
    disk_cache_gb: float = 0.0
    disk_cache_folder: str = ""  # each replica has a folder of its name in it
    replica: str = "shared-0"  # its name, which a restart keeps; safe in a path
    replica_index: int = 0  # which of the machine's GPUs it takes
    replicas: int = 1  # how many share the machine's cores and memory
    prefill_replicas: int = 0  # how many of the shared replicas, from the last, only prefill
    min_remote_prefill_tokens: int = 2048  # uncached, for a prompt to go to one of those
    end_token_ids: tuple[int, ...] = ()  # the chat template's, which add to the model's own
    hash_key: bytes = b""  # for pages' hashes, which the router works out too
    hang_seconds: float = 30.0


class Grammar(Struct, frozen=True):
    fingerprint: bytes  # of the source, keyed for the tenant
    source: str  # in llguidance's Lark dialect


class Sampling(Struct, frozen=True, kw_only=True):
    """How one sequence picks its tokens and when it ends. The gateway has checked the ranges."""

    max_tokens: int  # 0 only computes the prompt. With it, at most ModelInfo.context_tokens
    seed: int = 0  # 0 <= seed < 2**64; the gateway picks one when the client gives none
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
    grammar: Grammar | None = None  # it decides where an end token may come, despite `ignore_eos`
    # How a chat reply is read, if that decides where it or its reasoning ends. With it, the engine
    # matches `stop` in the content alone, and leaves it to the gateway's parser to cut the text.
    reply: ReplyShape | None = None


class PromptLease(Struct, frozen=True, array_like=True):
    tokens: int  # from the prompt's start
    seconds: float


class Segment(Struct, frozen=True, array_like=True):
    """Prompt tokens [start, stop) whose KV may be taken from behind another prefix."""

    start: int
    stop: int


# Of the purge generation of a tenant that has never been purged. Files on disk are keyed with it.
_FIRST_GENERATION_ID = "/"


class Caching(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one sequence uses the cache."""

    salt: str = ""
    session_id: str = ""
    store: bool = True
    group: str = ""  # the same for the choices of one prompt, which share its KV even unstored
    leases: tuple[PromptLease, ...] = ()
    pin: str = ""  # pins the whole prompt, in place of the tenant's pin of this name
    # Prompt positions, rising, where later prompts are likely to leave this one. A model that has
    # state keeps a snapshot at each. With none, that is before the prompt's last token.
    snapshots: tuple[int, ...] = ()
    blends: bool = False  # the tenant's reuse mode, which is part of the namespace
    segments: tuple[Segment, ...] = ()  # in order; only with `blends`
    blend_recompute_fraction: float = 0.0  # of each segment, from its start
    # From its tenant's `PurgeGeneration`, as that was when the request arrived.
    generation_id: str = _FIRST_GENERATION_ID
    closes: int = 0

    def namespace(self, tenant_id: str) -> Namespace:
        return Namespace(tenant_id, self.salt, self.blends)

    def without_storing(self) -> "Caching":
        """For a request that a purge has overtaken. Purges spare pins."""
        return self if self.pin else structs.replace(self, store=False, session_id="")


class Urgency(Struct, frozen=True, array_like=True):
    """A sequence's priorities and deadline. A higher priority goes first."""

    tenant_priority: int = 0
    priority: int = 0  # among its tenant's own
    deadline_seconds: float = math.inf  # from now
    # No client waits for it. Only an idle engine takes it, and the next to arrive cancels it.
    is_background: bool = False


class MissingKV(Struct, frozen=True, kw_only=True):
    """What a decode replica lacks of a prompt: all from a page on, but for the last token."""

    cached_tokens: int
    first_page: int
    snapshots: tuple[int, ...]  # the earlier positions whose state it would keep too
    page_format: str  # a prefill replica with another sends nothing


class PageRun(Struct, frozen=True, array_like=True):
    """Pages [first_page, stop_page) of a prompt's KV, or of its state at a position."""

    position: int  # 0 for KV
    first_page: int
    stop_page: int


class MemoryFile(Struct, frozen=True, array_like=True):
    """An anonymous file that a process keeps open for others on its machine to read."""

    pid: int
    descriptor: int
    name: str  # random, so a descriptor that has been used again is never taken for it


class KVPiece(Struct, frozen=True, kw_only=True):
    """A run of pages on its way from a prefill replica to a decode replica."""

    run: PageRun
    file: MemoryFile
    # The prefill replica's counts so far, as in `Finish`.
    cached_tokens: int
    forward_tokens: int


class Submit(Struct, frozen=True, tag=True):
    """Start one sequence. A request with `n` choices is `n` sequences, which share their prompt."""

    sequence_id: int
    tenant_id: str  # the operator's, with no salt and no blending, publishes the prompt
    prompt: list[int]
    sampling: Sampling
    caching: Caching = Caching()
    # A chat reply starts a new text; a completion continues its prompt, leading space included.
    continues_prompt: bool = False
    choice: int = 0  # only a prompt's first counts toward the hit rate
    urgency: Urgency = Urgency()
    # If it has this many uncached tokens at admission, it sends `KVWanted` and waits. 0 is never.
    remote_prefill_tokens: int = 0
    # On a prefill replica: it sends this in `KVOffered`, and keeps its pages until it is cancelled.
    sends: MissingKV | None = None


class ReleaseKV(Struct, frozen=True, tag=True):
    """A sequence's oldest pieces are no longer needed. Ignored when it has ended."""

    sequence_id: int
    pieces: int


class Cancel(Struct, frozen=True, tag=True):
    """End a sequence early. Ignored when it has already ended."""

    sequence_id: int


class Query(Struct, frozen=True, tag=True):
    """A command with an answer, which comes between two steps and after earlier commands'."""

    query_id: int


class Answer(Struct, frozen=True, tag=True):
    query_id: int


class ReceiveKV(Query, frozen=True):
    """The next piece for a sequence that waits. Its answer may come after later commands'."""

    sequence_id: int
    piece: KVPiece | None  # None if no more will come


class Received(Answer, frozen=True):
    """The piece's file has been read, or never will be."""

    moved_tokens: int  # of the sequence so far
    computed_tokens: int  # the part of those that the prefill replica did not have cached
    wants_more: bool
    has_failed: bool = False  # it computes the rest itself


class StatsQuery(Query, frozen=True):
    tenant_id: str | None = None  # the only one to report


class CacheQuery(Query, frozen=True):
    """Ask about a prompt. It holds nothing, so the answer is an estimate."""

    namespace: Namespace
    prompt: list[int]


class CacheAnswer(Answer, frozen=True):
    cached_tokens: int
    room_tokens: int  # how long the sequence could get, beside pins and others' reserves


class TierTerms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the tiers below the pool must know of a tenant, beside its share of the pool."""

    max_tokens: int | None = None  # in each tier
    key: bytes = b""  # with it, entries outlast a restart. Without, the worker makes one up


def session_mark(key: bytes, session_id: str) -> bytes:
    return blake2b(session_id.encode(), key=key, person=b"session", digest_size=8).digest()


class PurgeGeneration(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All purges of one tenant so far. Whoever holds its data compares this with what it had."""

    id: str = _FIRST_GENERATION_ID  # changes with each purge of the tenant, or of all tenants
    closes: int = 0  # how many sessions have been closed
    closed_sessions: tuple[bytes, ...] = ()  # the `session_mark` of the last few, oldest first
    mark_key: bytes = b""

    def closed_since(self, closes: int, session_id: str) -> bool:
        """Whether a session was closed after the first `closes`. True if too many were to tell."""
        missed = self.closes - closes
        if missed <= 0 or not session_id:
            return False
        if missed > len(self.closed_sessions):
            return True
        return session_mark(self.mark_key, session_id) in self.closed_sessions[-missed:]

    def overtakes(self, caching: Caching) -> bool:
        """Whether a purge has come since the request arrived."""
        is_purged = caching.generation_id != self.id
        return is_purged or self.closed_since(caching.closes, caching.session_id)


NEVER_PURGED = PurgeGeneration()


class SyncPurges(Query, frozen=True):
    """Tenants' purge generations. A gateway sends all of them before anything else, then changes.

    The operator's is that of the purges of all tenants. None is a tenant that was deleted or has
    moved to another worker, and so is one that a complete list lacks.
    """

    generations: dict[str, PurgeGeneration | None]  # by tenant id
    is_complete: bool
    version: int = 0  # as in `Configure`


class PurgedQuery(Query, frozen=True):
    """Ask what a purge of all tenants, of one or of one of its sessions has removed."""

    tenant_id: str | None
    session_id: str


class Configure(Query, frozen=True):
    """Set the rules. The first makes a worker read its disk, and erase what no key opens."""

    rules: Rules
    tiers: dict[str, TierTerms] = {}  # by tenant id
    replicas: list[str] = []  # if there are any, the disk folders of all others are erased
    version: int = 0  # of what the gateway has read. Of several gateways' rules, the newest hold


class Vacate(Query, frozen=True):
    """Before a worker is ended by order: answered once no other gateway has a sequence on it."""


class Flush(Query, frozen=True):
    """Before a worker is ended: write what waits for the disk, for this long at most."""

    seconds: float


class Unpin(Query, frozen=True):
    tenant_id: str
    names: list[str]


class ShortenedPinsQuery(Query, frozen=True):
    """Ask which pins have lost pages to a lowered limit or to another tenant."""

    tenant_ids: list[str]


class ShortenedPins(Answer, frozen=True):
    pins: list[tuple[str, str]]  # tenant id and name


class RetainWarmups(Query, frozen=True):
    """Remove the published prefixes, and end the pins, that no warmup script has any longer."""

    published: dict[str, list[int]]  # the prompts that stay, by name
    pins: dict[str, list[str]] | None = None  # the names that stay, by tenant id. None keeps all


class WarmupsLost(Answer, frozen=True):
    """The pins and published prompts that lost pages with a prefix that was removed."""

    prompts: list[tuple[str, str]]  # tenant id and name


class Purge(Query, frozen=True):
    """Remove cached KV. A worker gives it to its engine when a purge generation has changed."""

    tenant_id: str | None  # None is all
    forget: bool = False  # the tenant was deleted: its pins and counters go too


class SessionsQuery(Query, frozen=True):
    """List a tenant's sessions in the order of their ids."""

    tenant_id: str
    after_id: str
    limit: int


class SessionQuery(Query, frozen=True):
    tenant_id: str
    session_id: str
    action: Literal["get", "extend", "close"]
    seconds: float | None = None  # to extend by; None is the tenant's TTL


class Sessions(Answer, frozen=True):
    sessions: list[SessionReport]  # after an extension, and before a close


class OutlineQuery(Query, frozen=True):
    tenant_id: str | None  # the only owner to list
    most_nodes: int


class Outlined(Answer, frozen=True):
    outline: Outline


class Purged(Answer, frozen=True):
    tokens: int


class PagesQuery(Query, frozen=True):
    """Ask for the hashes of all cached pages, and for Reports from then on."""


class Pages(Answer, frozen=True):
    hashes: list[int]


class Report(Struct, frozen=True, tag=True):
    """What has changed since the last, for every router that follows this worker."""

    sequences: int  # that are open now
    stored: list[int]  # pages, by hash
    removed: list[int]
    sessions: int = 0  # that the scheduler keeps resident


class Pulse(Struct, frozen=True, tag=True):
    """The answer to a ping, which comes at once whatever a child process is doing."""


class SamplingDefaults(Struct, frozen=True, kw_only=True):
    """What a request gets when it gives no value. These are OpenAI's; a model may have its own."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()  # they get the lowest logit bias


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
    target_itl_ms: float | None = None  # None with chunking off
    kv_cache_dtype: KVType = "auto"
    quantization: Quantization = "none"
    quantized_as: tuple[str, ...] = ()  # the formats of a quantised checkpoint
    tensor_parallel_size: int = 1  # `device` and `kernels` are those of rank 0
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    page_bytes: int = 2**17  # of the pool, and so of the tiers
    state: StateSize | None = None  # for a model that resumes only from snapshots
    host_bytes: int = 0  # the memory of all its ranks, once the pool is full
    spare_gpu_workers: int = 0  # how many more like it fit on its GPU
    notes: tuple[str, ...] = ()  # what the operator should know, such as a fallback that was taken
    worker_id: str = ""  # random, so a gateway can tell a worker that it has met from a new one

    @property
    def fingerprint(self) -> str:
        """What clients see and pin. Quantised weights are no longer the checkpoint's."""
        return self.checkpoint + ("" if self.quantization == "none" else f"-{self.quantization}")

    @property
    def context_tokens(self) -> int:
        """The most that prompt and output may add up to."""
        if self.state is None:
            return min(self.max_model_len, self.capacity_tokens)
        pages = self.capacity_tokens // self.state.page_tokens
        return min(self.max_model_len, self.state.longest_tokens(pages))


class Ready(Struct, frozen=True, tag=True):
    info: ModelInfo


class Failed(Struct, frozen=True, tag=True):
    """A worker's last event, for the operator: why it cannot start, or cannot go on."""

    message: str


class Logprob(Struct, frozen=True, array_like=True):
    token_id: int
    logprob: float
    utf8: bytes  # the token's own bytes, which may be part of a character


class TokenLogprobs(Struct, frozen=True, array_like=True):
    chosen: Logprob
    top: list[Logprob]
    # The characters [start, end) of the sequence's text that the token is a part of. None at all
    # for a token that is not shown, such as the end token.
    start: int
    end: int


class Finish(Struct, frozen=True, kw_only=True):
    """How a sequence ended, and what it used. Times are intervals on the worker's clock."""

    reason: FinishReason
    cached_tokens: int  # found at first admission, here or on a prefill replica
    computed_tokens: int  # prompt tokens computed for the first time; recomputation is overhead
    output_tokens: int
    queue_ms: float  # submitted -> first scheduled
    prefill_ms: float  # first scheduled -> first token
    output_ms: float  # first token -> last token
    session_wait_ms: float = 0.0  # the part of `queue_ms` for which its session had no room
    error: str = ""
    stop_string: str | None = None  # the one that ended it
    room_tokens: int = 0  # with `no_room`: how long the sequence could have been
    blended_tokens: int = 0  # the part of `computed_tokens` whose KV was copied from elsewhere
    published_tokens: int = 0  # the part of `cached_tokens` in whole pages of the operator's
    loss: Loss | None = None  # what it would have found cached too, at first admission
    snapshot_miss: SnapshotMiss | None = None  # likewise
    recomputed_tokens: int = 0  # computed again after preemptions, or by a prefill replica
    stored: bool = True  # false if it asked not to be, or a purge came while it was open
    pin_refusal: PinRefusal | None = None
    forward_tokens: int = 0  # all that it put through the model; these add up to the Stats counter


class Output(Struct, frozen=True, tag=True, omit_defaults=True):
    """What a step added to a sequence. Each sequence gets exactly one Output with `finish`.

    `text` holds whole characters and waits for a stop string to match, so it may lag the tokens.
    """

    sequence_id: int
    token_ids: list[int] = []
    text: str = ""
    logprobs: list[TokenLogprobs] = []
    finish: Finish | None = None
    cached_tokens: int | None = None  # with the first token only


class KVWanted(Struct, frozen=True, tag=True):
    """A sequence on a decode replica waits for `ReceiveKV`."""

    sequence_id: int
    missing: MissingKV


class KVOffered(Struct, frozen=True, tag=True):
    """A sequence on a prefill replica has its next piece ready. It may come after the `Finish`."""

    sequence_id: int
    piece: KVPiece | None  # None if it cannot send the rest


class TierReport(Struct, frozen=True, kw_only=True):
    """Host memory or disk, in tokens of whole pages."""

    capacity_bytes: int
    used_bytes: int
    cached_tokens: int
    # Since the worker started:
    written_tokens: int = 0
    restored_tokens: int = 0
    evicted_tokens: int = 0
    expired_tokens: int = 0
    purged_tokens: int = 0
    dropped_tokens: int = 0  # the writer was behind, or could not write
    damaged_tokens: int = 0  # missing, or not what was written


class Stats(Answer, frozen=True, kw_only=True):
    """The pool in whole pages (free + cached + held = capacity), and the engine's counters."""

    policy: str
    capacity_tokens: int
    free_tokens: int
    cached_tokens: int
    held_tokens: int
    tenants: dict[str, TenantReport]  # by tenant id; only those that the worker has met
    running_sequences: int
    waiting_sequences: int
    steps: int
    forward_tokens: int  # every token that went through the model
    preemptions: int
    drafted_tokens: int = 0  # of `forward_tokens`, those that were guesses
    accepted_tokens: int = 0  # the guesses that each saved their sequence a step
    tiers: dict[str, TierReport] = {}  # "host" and "disk", if they are on


AnyQuery = (
    StatsQuery
    | Flush
    | CacheQuery
    | Configure
    | Unpin
    | ShortenedPinsQuery
    | RetainWarmups
    | Purge
    | SessionsQuery
    | SessionQuery
    | OutlineQuery
)
AnyAnswer = (
    Answer | Stats | CacheAnswer | Sessions | Purged | Outlined | ShortenedPins | WarmupsLost
)
TransferCommand = ReceiveKV | ReleaseKV
TransferEvent = KVWanted | KVOffered
Command = (
    Submit | Cancel | PagesQuery | Vacate | SyncPurges | PurgedQuery | TransferCommand | AnyQuery
)
Event = Ready | Failed | Pulse | Output | Report | Pages | TransferEvent | Received | AnyAnswer
