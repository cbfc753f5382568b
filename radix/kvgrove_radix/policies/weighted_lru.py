"""The leaf with the greatest idle time ÷ its tenant's weight goes first."""

from kvgrove_radix.accounting.accounts import Accounts, PageAccount
from kvgrove_radix.accounting.age_race import AgeRace
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.tree.node import Node


class WeightedLruPolicy(EvictionPolicy):
    """A tenant's oldest leaf is its only candidate, so the race is among tenants."""

    name = "weighted_lru"
    keeps_shares = True

    def __init__(self, accounts: Accounts, clock: Clock) -> None:
        super().__init__(accounts, clock)
        self._race = AgeRace[PageAccount]()

    def victim(self) -> Node | None:
        account = self._race.oldest(self.clock.ticks)
        return None if account is None else next(iter(account.idle))

    def on_account(self, account: PageAccount) -> None:
        if account.idle and account.spare_pages:
            self._race.enter(account, next(iter(account.idle)).rested_tick, account.share.weight)
        else:
            self._race.withdraw(account)
