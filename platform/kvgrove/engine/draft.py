"""A step's plan in the making."""

from dataclasses import dataclass, field

from kvgrove.engine.sequence import Sequence
from kvgrove_radix.accounts import Account, Shortage
from kvgrove_radix.claims import PageCopy


@dataclass
class Draft:
    budget_tokens: int
    grants: dict[Sequence, int] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    admitted: set[Sequence] = field(default_factory=set)
    # Smaller requests must not take the pages that an older one is waiting for.
    blocked: set[Account] = field(default_factory=set)
    shortages: set[Shortage] = field(default_factory=set)

    def may_admit(self, account: Account) -> bool:
        if account in self.blocked or (
            account.in_remainder and Shortage.REMAINDER in self.shortages
        ):
            return False
        return self.may_borrow or account.fixed_pages < account.floor_pages

    @property
    def may_borrow(self) -> bool:
        return Shortage.POOL not in self.shortages and Shortage.OWED not in self.shortages

    def grant(self, sequence: Sequence, most_tokens: int) -> None:
        granted = self.grants.get(sequence, 0)
        if (tokens := min(most_tokens, sequence.pending_tokens - granted)) > 0:
            self.grants[sequence] = granted + tokens
            self.budget_tokens -= tokens
