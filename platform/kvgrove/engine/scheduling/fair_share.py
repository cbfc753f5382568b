"""Shares tokens by weight: start-time fair queueing, with bounded credit and debt."""

from collections.abc import Collection

from kvgrove_radix.accounting.accounts import PageAccount

# Past this, a token of the greatest weight would soon be lost in rounding.
_RESTART_AT = 2.0**24


class FairShare:
    """A tenant's tag is the tokens that it has had, over its weight. The lowest goes first."""

    def __init__(self, credit_tokens: int, debt_tokens: int) -> None:
        """One that has been away starts `credit_tokens` behind the others, and so goes first.

        Decodes run whatever the tags are, and `debt_tokens` bounds what they can run up.
        """
        self._credit_tokens = credit_tokens
        self._debt_tokens = debt_tokens
        self._now = 0.0  # the highest tag that has been served
        self._lowest = 0.0
        self._tags: dict[PageAccount, float] = {}

    def __len__(self) -> int:
        return len(self._tags)

    def tag(self, account: PageAccount) -> float:
        """It stays as it is while the tenant waits, so every tenant comes to be first."""
        return self._tags.setdefault(account, self._lowest)

    def begin_service(self, account: PageAccount) -> None:
        tag = self.tag(account)
        self._now = max(self._now, tag)
        self._lowest = max(self._lowest, tag - self._credit_tokens / account.share.weight)

    def charge(self, account: PageAccount, tokens: int) -> None:
        weight = account.share.weight
        tag = max(self.tag(account), self._lowest) + tokens / weight
        self._tags[account] = min(tag, self._now + self._debt_tokens / weight)

    def keep_only(self, accounts: Collection[PageAccount]) -> None:
        self._tags = {account: tag for account, tag in self._tags.items() if account in accounts}

    def rebase(self) -> None:
        """Call it while no tag is held elsewhere."""
        if self._now > _RESTART_AT:
            self._tags = {account: tag - self._now for account, tag in self._tags.items()}
            self._now, self._lowest = 0.0, self._lowest - self._now
