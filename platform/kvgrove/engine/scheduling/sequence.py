"""The scheduler's view of one stream of tokens."""

import math
from dataclasses import dataclass, field

from kvgrove.engine.plan import PAGE_NUMBER_BYTES, Chunk, page_table
from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove.protocol import Caching, Urgency
from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.accounting.leases import PinRefusal
from kvgrove_radix.accounting.requests import CacheRequest, Handle
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.removals import Loss, SnapshotMiss
from kvgrove_radix.tree.tokens import Tokens

SHORT_OUTPUT_TOKENS = 64


@dataclass(slots=True, eq=False)
class Sequence:
    """A prompt and its output so far, with how much of them has KV.

    tokens: |--- computed: has KV ---|--- in flight ---|--- pending ---|
                              computed_tokens   scheduled_tokens

    A token that has just been sampled is pending: it has no KV until the next step.
    """

    id: int
    namespace: Namespace
    tokens: Tokens  # the prompt, then the output
    max_output_tokens: int
    caching: Caching = field(default_factory=Caching)
    counts_hits: bool = True
    urgency: Urgency = field(default_factory=Urgency)
    runs_to_limit: bool = False  # no end token stops it
    prompt_tokens: int = field(init=False)
    # These two are set when the scheduler opens it.
    cache_request: CacheRequest = field(init=False)
    account: PageAccount = field(init=False)
    arrival: int | None = None  # rank among the scheduler's sequences; lower is older
    queued_at_tokens: float = math.inf  # all that the engine had computed by then
    outranked_at_tokens: float = math.inf  # likewise, once it is its tenant's oldest
    lacks_pages_since: float = math.inf  # likewise, while none of its tenant's runs
    parked_seconds: float = 0.0  # that it has waited for room for its session
    uncached_tokens: int = 0  # as of the last `count_uncached`
    began_long: bool = False
    handle: Handle | None = None  # while running
    restoring: bool = False  # it gets no tokens while a tier or a replica fills its pages
    remote_prefill_tokens: int = 0  # with this many to compute, a prefill replica is asked
    sends_kv: bool = False  # to a decode replica, so it does not end with its prompt
    has_failed_restore: bool = False  # it computes its state instead of trying again
    page_table: bytes = b""  # the handle's pages
    computed_tokens: int = 0
    scheduled_tokens: int = 0
    refed_tokens: int = 0  # accepted from a draft, and yet to reach its recurrent state
    awaited_row: int | None = None  # its place among the rows that the step in flight samples
    awaits_draft: bool = False  # that step also verifies a draft, so its next position is unknown
    is_owed_token: bool = False  # it was preempted, and still gets that row's token
    cached_tokens: int | None = None  # fixed at first admission
    reached_tokens: int = 0  # the most ever computed; preemption does not lower it
    forward_tokens: int = 0  # put through the model or moved in, recomputation and drafts included
    preempted_at_tokens: int = 0  # how many had KV, or were about to, at its last preemption
    recomputed_tokens: int = 0  # lost to preemptions, since it was last guaranteed its pages
    all_recomputed_tokens: int = 0  # likewise, over its whole life
    blended_tokens: int = 0  # copied from behind another prefix, each counted once
    published_tokens: int = 0  # of `cached_tokens`, in the operator's pages
    loss: Loss | None = None  # fixed at first admission
    snapshot_miss: SnapshotMiss | None = None  # likewise
    pin_refusal: PinRefusal | None = None
    ngrams: NgramMatch = field(default_factory=NgramMatch)
    searched_at: int = 0  # its last search for a draft, as a rank among all searches
    is_promising: bool = False  # that search found a likely token, or a grammar forces some
    ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    def count_uncached(self, cache: PrefixCache) -> None:
        """Work out what it has yet to compute before its next token."""
        if self.handle is None:
            self.uncached_tokens = len(self.tokens) - cache.reusable_tokens(
                self.cache_request, self.tokens
            )
        else:
            self.uncached_tokens = self.pending_tokens

    def update_page_table(self, pages: list[int], first: int) -> None:
        """Update the page table, after the cache may have changed the pages from `first` on."""
        start, tail = first * PAGE_NUMBER_BYTES, page_table(pages[first:])
        if self.page_table[start:] != tail:  # the runner knows an unchanged table by its identity
            self.page_table = self.page_table[:start] + tail

    def commit(self, chunk: Chunk, new_tokens: list[int] | None) -> None:
        if chunk.move is not None:  # what a preemption lost is not new
            known_tokens = max(chunk.move.start, self.reached_tokens, self.cached_tokens or 0)
            self.blended_tokens += max(chunk.start - known_tokens, 0)
        self.computed_tokens = stop = chunk.start + len(chunk.token_ids)
        if stop > self.reached_tokens:
            self.reached_tokens = stop
        if new_tokens:
            self.tokens.fromlist(new_tokens)
        if self.scheduled_tokens == stop:
            self.awaited_row = None
            self.awaits_draft = False

    def accept_draft_token(self, token_id: int) -> None:
        """Add the token that was sampled behind its pending one, which the draft has computed."""
        self.computed_tokens = self.scheduled_tokens = len(self.tokens)
        self.reached_tokens = max(self.reached_tokens, self.computed_tokens)
        self.tokens.append(token_id)

    @property
    def is_long(self) -> bool:
        """Whether it is in the long lane. A short one moves there once its output is long."""
        return self.began_long or self.output_tokens > SHORT_OUTPUT_TOKENS

    @property
    def least_uncached_tokens(self) -> int:
        """The uncached tokens that would be left if every segment that it may blend were found."""
        start = len(self.tokens) - self.uncached_tokens
        return self.uncached_tokens - sum(
            max(each.stop - max(each.start, start), 0) for each in self.caching.segments
        )

    @property
    def named_positions(self) -> tuple[int, ...]:
        """Where a model with state keeps snapshots of its prompt. A last token is never reused."""
        last = self.prompt_tokens - 1
        return tuple(sorted({min(each, last) for each in self.caching.snapshots or (last,)} - {0}))

    @property
    def running_pages(self) -> int:
        """The pages that it holds now, with those of its state."""
        if self.handle is None:
            return 0
        state = self.handle.state
        return len(self.handle.pages) + (len(state.recurrent) + len(state.window) if state else 0)

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.scheduled_tokens

    @property
    def stores(self) -> bool:
        return self.arrival is not None and self.cache_request.stores

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def computed_prompt_tokens(self) -> int:
        """The prompt tokens this sequence had to compute, each counted once.

        A chunk in flight counts, since a cancellation does not stop it.
        """
        tokens = min(max(self.reached_tokens, self.scheduled_tokens), self.prompt_tokens)
        return max(tokens - (self.cached_tokens or 0), 0)
