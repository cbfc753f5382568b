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
        self._borrowed_tokens: dict[PageAccount, float] = {}  # negative for those that have lent

    def __len__(self) -> int:
        return len(self._tags)

    def tag(self, account: PageAccount) -> float:
        """It stays as it is while the tenant waits, so every tenant comes to be first."""
        return self._tags.setdefault(account, self._lowest)

    def finish_tag(self, account: PageAccount, tokens: int) -> float:
        """The tag at which fair sharing would end a prompt that has so many tokens left."""
        tokens_due = tokens + self._borrowed_tokens.get(account, 0)
        return max(self.tag(account), self._lowest) + tokens_due / account.share.weight

    def has_credit(self, account: PageAccount, tokens: int, other: PageAccount | None) -> bool:
        """Whether so many tokens leave it behind another tenant, or the last that was served."""
        weight = account.share.weight
        borrowed_tokens = max(self._borrowed_tokens.get(account, 0), 0)
        tag = max(self.tag(account) + borrowed_tokens / weight, self._lowest) + tokens / weight
        return tag <= (self._now if other is None else self.tag(other))

    def has_borrowed(self, account: PageAccount) -> bool:
        return self._borrowed_tokens.get(account, 0) > 0

    def lend(self, lender: PageAccount, borrower: PageAccount, tokens: int) -> None:
        """Note that tokens which were charged to one tenant went to another's prompt."""
        self._borrowed_tokens[lender] = self._borrowed_tokens.get(lender, 0) - tokens
        self._borrowed_tokens[borrower] = self._borrowed_tokens.get(borrower, 0) + tokens

    def leave(self, account: PageAccount, is_last: bool) -> None:
        """A tenant has no request left, and is owed nothing. After the last one, none owes any."""
        if is_last:
            self._borrowed_tokens.clear()
        elif self._borrowed_tokens.get(account, 0) < 0:
            del self._borrowed_tokens[account]

    def begin_service(self, account: PageAccount) -> None:
        tag = self.tag(account)
        self._now = max(self._now, tag)
        self._lowest = max(self._lowest, tag - self._credit_tokens / account.share.weight)

    def charge(self, account: PageAccount, tokens: int) -> None:
        weight = account.share.weight
        unused_tokens = (self._lowest - self.tag(account)) * weight
        if unused_tokens > 0 and (borrowed_tokens := self._borrowed_tokens.get(account, 0)) > 0:
            self._borrowed_tokens[account] = max(borrowed_tokens - unused_tokens, 0)
        tag = max(self.tag(account), self._lowest) + tokens / weight
        self._tags[account] = min(tag, self._now + self._debt_tokens / weight)

    def keep_only(self, accounts: Collection[PageAccount]) -> None:
        self._tags = {account: tag for account, tag in self._tags.items() if account in accounts}
        self._borrowed_tokens = {
            account: tokens
            for account, tokens in self._borrowed_tokens.items()
            if account in accounts
        }

    def rebase(self) -> None:
        """Call it while no tag is held elsewhere."""
        if self._now > _RESTART_AT:
            self._tags = {account: tag - self._now for account, tag in self._tags.items()}
            self._now, self._lowest = 0.0, self._lowest - self._now
