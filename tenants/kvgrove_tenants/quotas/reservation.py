"""What one admitted request holds of its tenant's, key's and end user's quotas."""

from collections.abc import Callable, Sequence

from kvgrove_tenants.quotas.meter import Meter

# The most output that is reserved ahead, at first and at each top-up.
OUTPUT_STEP_TOKENS = 256


class Reservation:
    """Ends with one call of `settle` or `withdraw`. Tokens are counted after the discount."""

    def __init__(
        self,
        meters: Sequence[Meter],
        prompt_tokens: int,
        estimated_output_tokens: int,
        max_output_tokens: int,
        clock: Callable[[], float],
        unix_clock: Callable[[], float],
    ) -> None:
        self._meters = meters
        self._clock = clock
        self._unix_clock = unix_clock
        self._prompt_tokens = prompt_tokens
        self._max_output_tokens = max_output_tokens
        self._granted_output_tokens = estimated_output_tokens
        self._output_tokens = 0
        self._running = True
        self._added_at = now = clock()
        for meter in meters:
            meter.drain(now)
            meter.requests.add(1)
            meter.tokens.add(prompt_tokens + estimated_output_tokens)
            meter.reserved_tokens += prompt_tokens + estimated_output_tokens
            meter.running_requests += 1
            meter.unsettled_requests += 1

    def reprice(self, prompt_tokens: int) -> None:
        """Correct the prompt's cost, now that it has run and its cached part is known."""
        self._adjust(prompt_tokens - self._prompt_tokens)
        self._prompt_tokens = prompt_tokens

    def take(self, output_tokens: int) -> bool:
        """Count output, topping up if need be. False if a budget has no room for it.

        A per-minute limit never refuses: it goes into debt, which delays later requests.
        """
        total_tokens = self._output_tokens + output_tokens
        if (short_tokens := total_tokens - self._granted_output_tokens) > 0:
            free_tokens = self._free_budget_tokens()
            if free_tokens < short_tokens:
                return False
            possible_tokens = self._max_output_tokens - self._granted_output_tokens
            more = max(short_tokens, int(min(OUTPUT_STEP_TOKENS, possible_tokens, free_tokens)))
            self._granted_output_tokens += more
            self._adjust(more)
        self._output_tokens = total_tokens
        return True

    def fit_budgets(self) -> None:
        """Give up the unused output that a lowered budget no longer covers."""
        unused_tokens = self._granted_output_tokens - self._output_tokens
        if (excess_tokens := min(unused_tokens, -self._free_budget_tokens())) > 0:
            self._granted_output_tokens -= int(excess_tokens)
            self._adjust(-int(excess_tokens))

    def stop(self) -> None:
        """Free the request's place among the concurrent ones, ahead of its account."""
        if self._running:
            self._running = False
            for meter in self._meters:
                meter.running_requests -= 1

    def settle(self, quota_tokens: int) -> None:
        """Keep what really ran. The caller adds it to the totals, with no await in between."""
        self.stop()
        self._adjust(quota_tokens - self._prompt_tokens - self._granted_output_tokens)
        for meter in self._meters:
            meter.reserved_tokens -= quota_tokens
            meter.unsettled_requests -= 1

    def withdraw(self) -> None:
        """The request was refused after all, and costs nothing."""
        for meter in self._meters:
            meter.requests.give_back(1, self._added_at)
        self.settle(0)

    def _free_budget_tokens(self) -> float:
        unix_now = self._unix_clock()
        return min(meter.free_budget_tokens(unix_now) for meter in self._meters)

    def _adjust(self, tokens: int) -> None:
        now = self._clock()
        if tokens > 0:
            self._added_at = now
        for meter in self._meters:
            meter.drain(now)
            meter.reserved_tokens += tokens
            if tokens < 0:
                meter.tokens.give_back(-tokens, self._added_at)
            else:
                meter.tokens.add(tokens)
