"""A step's plan in the making."""

import math
from dataclasses import dataclass, field

from kvgrove.engine.pacing import Pacer
from kvgrove.engine.sequence import Sequence
from kvgrove.engine.slots import FullSlots
from kvgrove_radix.accounts import Account, Shortage
from kvgrove_radix.claims import PageCopy

# However slow the device, a step moves a prompt by this much.
_LEAST_CHUNK_TOKENS = 16


@dataclass
class Worksheet:
    budget_tokens: int
    prompt_seconds: float = math.inf  # what prompts may still add to the step
    has_prompt: bool = False
    grants: dict[Sequence, int] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    admitted: set[Sequence] = field(default_factory=set)
    full_slots: FullSlots | None = None  # dropped whenever a sequence starts or stops running
    # Later turns must not take the pages that an earlier one is waiting for.
    blocked: set[Account] = field(default_factory=set)
    shortages: set[Shortage] = field(default_factory=set)

    @property
    def is_full(self) -> bool:
        return self.budget_tokens <= 0 or (self.has_prompt and self.prompt_seconds <= 0)

    def may_admit(self, account: Account) -> bool:
        if account in self.blocked or (
            account.in_remainder and Shortage.REMAINDER in self.shortages
        ):
            return False
        return self.may_borrow or account.fixed_pages < account.floor_pages

    @property
    def may_borrow(self) -> bool:
        return Shortage.POOL not in self.shortages and Shortage.OWED not in self.shortages

    def grant_chunk(self, sequence: Sequence, pacer: Pacer) -> int:
        """As much of its prompt as tokens and time allow. Returns the tokens."""
        wanted = min(sequence.pending_tokens, self.budget_tokens)
        start = sequence.scheduled_tokens
        tokens = pacer.tokens_within(self.prompt_seconds, start, wanted)
        tokens = max(tokens, min(wanted, 1 if self.has_prompt else _LEAST_CHUNK_TOKENS))
        self.prompt_seconds -= pacer.chunk_seconds(start, tokens) if tokens == wanted else math.inf
        return self.grant(sequence, tokens)

    def grant(self, sequence: Sequence, tokens: int) -> int:
        self.grants[sequence] = tokens
        self.budget_tokens -= tokens
        self.has_prompt = True
        return tokens
