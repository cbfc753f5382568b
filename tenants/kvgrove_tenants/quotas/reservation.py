"""What one admitted request holds of its tenant's, key's and end user's quotas."""

import math
from collections.abc import Sequence

from kvgrove_tenants.quotas.lease import LeaseDemand, QuotaLease
from kvgrove_tenants.quotas.meter import Meter
from kvgrove_tenants.quotas.meter_table import MeterTable

# The most output that is reserved ahead, at first and at each top-up.
OUTPUT_STEP_TOKENS = 256


class Reservation:
    """The quota that one admitted request holds.

    Ends with one call of `settle` or `withdraw`. Tokens are counted after the discount.
    """

    def __init__(
        self,
        table: MeterTable,
        meters: Sequence[Meter],
        prompt_tokens: int,
        estimated_output_tokens: int,
        max_output_tokens: int,
    ) -> None:
        self.meters = meters
        self._table = table
        self._prompt_tokens = prompt_tokens
        self._max_output_tokens = max_output_tokens
        self._granted_output_tokens = estimated_output_tokens
        self._output_tokens = 0
        self._running = True
        self._added_at = table.advance(meters)
        for meter in meters:
            meter.requests.add(1)
            meter.tokens.add(prompt_tokens + estimated_output_tokens)
            meter.reserved_tokens += prompt_tokens + estimated_output_tokens
            meter.running_requests += 1
            meter.unsettled_requests += 1
            meter.note_use()

    def reprice(self, prompt_tokens: int) -> None:
        """Correct the prompt's cost, now that it has run, as far as the budgets have room."""
        change = prompt_tokens - self._prompt_tokens
        if change > 0:
            change = int(min(change, max(self._spendable_tokens(), 0)))
        if change:
            self._adjust(change)
            self._prompt_tokens += change

    def shortfall(self, output_tokens: int) -> LeaseDemand | None:
        """What must be leased before `take` can say whether the budgets have room for these."""
        short_tokens = self._output_tokens + output_tokens - self._granted_output_tokens
        if short_tokens <= 0 or self._spendable_tokens() >= short_tokens:
            return None
        demand = LeaseDemand(0, max(short_tokens, OUTPUT_STEP_TOKENS), short_tokens)
        is_spent = any(meter.is_sole and not meter.fits(demand) for meter in self.meters)
        return None if is_spent else demand

    def take(self, output_tokens: int) -> bool:
        """Count output, topping up if need be. False if a budget's lease has no room for it.

        A per-minute limit never refuses: it goes into debt, which delays later requests.
        """
        total_tokens = self._output_tokens + output_tokens
        if (short_tokens := total_tokens - self._granted_output_tokens) > 0:
            free_tokens = self._spendable_tokens()
            if free_tokens < short_tokens:
                return False
            possible_tokens = self._max_output_tokens - self._granted_output_tokens
            more = max(short_tokens, int(min(OUTPUT_STEP_TOKENS, possible_tokens, free_tokens)))
            self._granted_output_tokens += more
            self._adjust(more)
        self._output_tokens = total_tokens
        return True

    def max_quota_tokens(self) -> float:
        """The most that it can be settled at without passing a budget."""
        reserved_tokens = self._prompt_tokens + self._granted_output_tokens
        return reserved_tokens + max(self._spendable_tokens(), 0)

    def fit_budgets(self) -> None:
        """Give up the unused output that a lowered budget no longer covers."""
        unused_tokens = self._granted_output_tokens - self._output_tokens
        if (excess_tokens := min(unused_tokens, -self._spendable_tokens())) > 0:
            self._granted_output_tokens -= int(excess_tokens)
            self._adjust(-int(excess_tokens))

    def levels(self) -> dict[str, QuotaLease]:
        """By scope, the state of its per-minute limits, for the journal."""
        self._table.advance(self.meters)
        return {meter.scope: lease for meter in self.meters if (lease := meter.levels())}

    def stop(self) -> None:
        """Stop counting as a concurrent request, ahead of its account."""
        if self._running:
            self._running = False
            for meter in self.meters:
                meter.running_requests -= 1

    def settle(self, quota_tokens: int) -> None:
        """Keep what really ran. The caller adds it to the totals, with no await in between."""
        self.stop()
        self._adjust(quota_tokens - self._prompt_tokens - self._granted_output_tokens)
        for meter in self.meters:
            meter.reserved_tokens -= quota_tokens
            meter.unsettled_requests -= 1
            meter.schedule_renewal()

    def withdraw(self) -> None:
        """Return all that was reserved, for a request that was refused after all."""
        for meter in self.meters:
            meter.requests.give_back(1, self._added_at)
        self.settle(0)

    def _spendable_tokens(self) -> float:
        self._table.advance(self.meters)
        return min(meter.spendable_tokens() for meter in self.meters)

    def _adjust(self, tokens: int) -> None:
        now = self._table.advance(self.meters)
        if tokens > 0:
            self._added_at = now
        for meter in self.meters:
            meter.reserved_tokens += tokens
            if tokens < 0:
                meter.tokens.give_back(-tokens, self._added_at)
            else:
                meter.tokens.add(tokens)
                meter.note_use()


def discounted(prompt_tokens: int, cached_tokens: int, discount: float) -> int:
    """The tokens that a prompt counts as after the cache discount, rounded up."""
    # Without the inner rounding, 100 tokens at a discount of 0.29 would save only 28.
    return prompt_tokens - math.floor(round(cached_tokens * discount, 6))
