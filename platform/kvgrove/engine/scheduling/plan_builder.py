"""The state of one call of `Scheduler.plan`: its budgets, grants and blocked tenants."""

import math
from dataclasses import dataclass, field

from kvgrove.engine.scheduling.order import FcfsOrder
from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.pages import FIRST_RANK, PageRules, Rank
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.slots import FullSlots
from kvgrove_radix.accounting.accounts import PageAccount, Shortage
from kvgrove_radix.accounting.requests import PageCopy, StateCopy

# However slow the device, a step moves a prompt by this much.
_LEAST_CHUNK_TOKENS = 16


@dataclass
class PlanBuilder:
    budget_tokens: int
    page_rules: PageRules
    prompt_seconds: float = math.inf  # what prompts may still add to the step
    has_prompt: bool = False
    grants: dict[Sequence, int] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    loads: list[StateCopy] = field(default_factory=list)
    admitted: set[Sequence] = field(default_factory=set)
    full_slots: FullSlots | None = None  # dropped whenever a sequence starts or stops running
    # A later sequence takes the pages that an earlier one waits for only if it outranks that one.
    blocked: set[PageAccount] = field(default_factory=set)
    pool_rank: Rank | None = None  # what it takes to overtake those that found no pages
    remainder_rank: Rank | None = None  # likewise, in what no partition takes

    @property
    def is_full(self) -> bool:
        return self.budget_tokens <= 0 or (self.has_prompt and self.prompt_seconds <= 0)

    def may_admit(self, sequence: Sequence) -> bool:
        account = sequence.account
        if account in self.blocked or account in self.page_rules.paused:
            return False
        if account.in_remainder and not self._outranks(sequence, self.remainder_rank):
            return False
        return account.fixed_pages < account.floor_pages or self.may_borrow(sequence)

    def may_borrow(self, sequence: Sequence) -> bool:
        """Whether it may take pages beyond its tenant's reserve."""
        return self._outranks(sequence, self.pool_rank)

    def block(self, sequence: Sequence, shortage: Shortage) -> None:
        """Note that a sequence found no pages, so that later ones do not simply overtake it."""
        self.blocked.add(sequence.account)
        if shortage is Shortage.OWED:
            self.pool_rank = FIRST_RANK
        elif shortage is Shortage.REMAINDER:
            rank = self.page_rules.overtaking_rank(sequence)
            self.remainder_rank = min(rank, self.remainder_rank or rank)
        elif shortage is Shortage.POOL:
            rank = self.page_rules.overtaking_rank(sequence)
            self.pool_rank = min(rank, self.pool_rank or rank)

    def _outranks(self, sequence: Sequence, rank: Rank | None) -> bool:
        return rank is None or self.page_rules.rank(sequence) < rank

    def defer_streams(self, prompt: Sequence, order: FcfsOrder, pacer: Pacer) -> bool:
        """Take out the decodes that would hold up a light tenant's prompt. True if there are any.

        Call it before any prompt has a grant.
        """
        by_tenant: dict[PageAccount, list[Sequence]] = {}
        for stream in self.grants:
            by_tenant.setdefault(stream.account, []).append(stream)
        heavier = {
            account: streams
            for account, streams in by_tenant.items()
            if account is not prompt.account and order.is_light(prompt, streams[0])
        }
        deferred = [stream for streams in heavier.values() for stream in streams]
        if not (deferred and pacer.delays_much(prompt, deferred, self.prompt_seconds)):
            return False
        for account, streams in heavier.items():
            order.deferred(account, len(streams))
        for stream in deferred:
            self.budget_tokens += self.grants.pop(stream)
        self.prompt_seconds = pacer.seconds_beside(self.grants)
        return True

    def grant_chunk(self, sequence: Sequence, pacer: Pacer) -> int:
        """Grant as much of its prompt as tokens and time allow, and return those tokens."""
        wanted = min(sequence.pending_tokens, self.budget_tokens)
        start = sequence.scheduled_tokens
        tokens = pacer.tokens_within(self.prompt_seconds, start, wanted)
        tokens = max(tokens, min(wanted, 1 if self.has_prompt else _LEAST_CHUNK_TOKENS))
        if tokens == wanted:
            self.prompt_seconds -= pacer.chunk_seconds(start, tokens)
        else:
            self.prompt_seconds = 0.0
        return self.grant(sequence, tokens)

    def grant(self, sequence: Sequence, tokens: int) -> int:
        self.grants[sequence] = tokens
        self.budget_tokens -= tokens
        self.has_prompt = True
        return tokens
