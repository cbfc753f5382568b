"""Counts an admitted request's tokens against its quota, and makes its bill."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.insight import records
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.gateway.refusal import CANCELLING_CAUSES, Cause, Refusal
from kvgrove.protocol import Finish, Output
from kvgrove_radix.tree.tokens import Tokens, as_tokens
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.quotas.lease import LeaseDemand
from kvgrove_tenants.quotas.limiter import Quotas
from kvgrove_tenants.quotas.reservation import Reservation, discounted
from kvgrove_tenants.quotas.status import Rates
from kvgrove_tenants.usage.entry import Outcome, UsageEntry
from kvgrove_tenants.usage.ledger import Ledger
from kvgrove_tenants.usage.recorder import JournalRecord

# If nothing ran, such a request does not count against the requests a minute either.
_TURNED_AWAY = (Cause.QUEUE_FULL, Cause.DEADLINE)


@dataclass(slots=True)
class _Choice:
    prompt_tokens: int
    cached_tokens: int = 0
    sampled_tokens: int = 0
    taken_tokens: int = 0  # from its quota: the most that any of its runs has sampled
    finish: Finish | None = None
    output: Tokens = field(default_factory=as_tokens)

    def known_finish(self) -> Finish:
        """What the tokens that arrived prove, for a worker that will never report its end."""
        computed_tokens = self.prompt_tokens - self.cached_tokens if self.sampled_tokens else 0
        return Finish(
            reason="error",
            cached_tokens=self.cached_tokens,
            computed_tokens=computed_tokens,
            output_tokens=self.sampled_tokens,
            forward_tokens=computed_tokens + max(self.sampled_tokens - 1, 0),
            queue_ms=0.0,
            prefill_ms=0.0,
            output_ms=0.0,
        )


class UsageCounter:
    """One request's token counts, and the quota reservation that pays for them."""

    def __init__(
        self,
        request_id: str,
        ref: CallerRef,
        caller: Caller,
        prepared: PreparedRequest,
        cached_tokens: list[int],
        reservation: Reservation,
        quotas: Quotas,
        ledger: Ledger,
    ) -> None:
        """`cached_tokens` are those of each prompt that the reservation took for cached."""
        self.caller = caller  # as admitted, which fixes the prices
        self.reservation = reservation
        self.is_settled = False
        self._request_id = request_id
        self._ref = ref
        self._prepared = prepared
        self._expected_cached_tokens = cached_tokens
        self._quotas = quotas
        self._ledger = ledger
        self._limited_as = caller
        self._choices = [
            _Choice(len(prompt.token_ids)) for prompt in prepared.prompts for _ in prompt.choices
        ]
        self.unstarted_choices = len(self._choices)  # without a first token
        self.unfinished_choices = len(self._choices)
        self._unpriced_prompts = set(range(len(prepared.prompts)))
        self._withheld_tokens = 0  # past a budget
        # Output tokens on their way to the client of a stream.
        self._allowed_tokens = self._sending_tokens = self._sent_tokens = 0

    @property
    def finishes(self) -> list[Finish]:
        """How each choice ended. They are final once the request is settled."""
        return [choice.finish or choice.known_finish() for choice in self._choices]

    @property
    def outputs(self) -> list[Tokens]:
        return [choice.output for choice in self._choices]

    @property
    def is_cut_by_budget(self) -> bool:
        return self._withheld_tokens > 0

    def rates(self) -> Rates:
        return self._quotas.rates(self.caller, self._prepared.end_user)

    def shortfall(self, index: int, output: Output) -> LeaseDemand | None:
        """What must be leased before `count` can judge this output. Call it before each `count`."""
        if not output.token_ids or self._withheld_tokens or self.is_settled:
            return None
        self._follow_limits()
        choice = self._choices[index]
        new_tokens = choice.sampled_tokens + len(output.token_ids) - choice.taken_tokens
        return self.reservation.shortfall(max(new_tokens, 0))

    async def lease(self, shortfall: LeaseDemand) -> None:
        await self._quotas.extend(self.reservation, shortfall)

    def count(self, index: int, output: Output) -> bool:
        """Take note of an output. False if it is past a budget: then it must not be delivered."""
        choice, tokens = self._choices[index], len(output.token_ids)
        allowed = True
        if tokens:
            if not choice.sampled_tokens:
                self._start(index, output.cached_tokens or 0)
            choice.sampled_tokens += tokens
            choice.output.extend(output.token_ids)
            new_tokens = max(choice.sampled_tokens - choice.taken_tokens, 0)
            choice.taken_tokens += new_tokens
            allowed = not self._withheld_tokens and self.reservation.take(new_tokens)
            if allowed:
                self._allowed_tokens += tokens
            else:
                self._withheld_tokens += tokens
        if (finish := output.finish) is not None:
            lost = finish.reason == "error" and not finish.forward_tokens
            choice.finish = choice.known_finish() if lost else finish
            self.unfinished_choices -= 1
        return allowed

    def note_sending(self) -> None:
        """The stream has taken all output so far, to send it."""
        self._sending_tokens = self._allowed_tokens

    def note_sent(self) -> None:
        """The stream has sent what it took. That much is billed even if the gateway is killed."""
        if self._sent_tokens != self._sending_tokens and not self.is_settled:
            self._sent_tokens = self._sending_tokens
            self.journal()

    def journal(self) -> None:
        """Have the ledger write down what to bill if the gateway is killed."""
        self._ledger.note_progress(self._request_id, self._checkpoint)

    def restart(self, index: int) -> None:
        """A choice starts again. Only the new run is billed, and it reuses the quota taken."""
        lost = self._choices[index]
        self._choices[index] = _Choice(lost.prompt_tokens, taken_tokens=lost.taken_tokens)
        self._unpriced_prompts.add(index // self._prepared.choices_per_prompt)

    def settle(self, failure: Refusal | None) -> UsageEntry:
        """Release the reservation, and record the bill in the ledger. Call it once."""
        self.is_settled = True
        entry = self._entry(self.finishes, _outcome(failure), self._withheld_tokens)
        if failure and failure.cause in _TURNED_AWAY and not entry.quota_tokens:
            self.reservation.withdraw()
        else:
            self.reservation.settle(entry.quota_tokens)
        self._ledger.record(entry, self.reservation.levels())
        return entry

    def _checkpoint(self) -> JournalRecord:
        """What to bill if the gateway ends now: nothing, until the client has been sent a token."""
        if self._sent_tokens:
            finishes = self.finishes
        else:
            finishes = [_Choice(choice.prompt_tokens).known_finish() for choice in self._choices]
        unsent_tokens = sum(finish.output_tokens for finish in finishes) - self._sent_tokens
        entry = self._entry(finishes, "failed", unsent_tokens)
        return JournalRecord(entry, self.reservation.levels())

    def _follow_limits(self) -> None:
        caller = self._ref.limits(self._limited_as)
        if caller is not self._limited_as:
            self._limited_as = caller
            self._quotas.apply(caller, self._prepared.end_user)
            self.reservation.fit_budgets()

    def _start(self, index: int, cached_tokens: int) -> None:
        self._choices[index].cached_tokens = cached_tokens
        if not self._choices[index].taken_tokens:
            self.unstarted_choices -= 1
        # A prompt's first choice to answer is the one that computed it.
        if (prompt := index // self._prepared.choices_per_prompt) in self._unpriced_prompts:
            self._unpriced_prompts.remove(prompt)
            self._expected_cached_tokens[prompt] = cached_tokens
            all_cached = sum(self._expected_cached_tokens)
            discount = self.caller.config.cached_token_discount
            self.reservation.reprice(discounted(self._prepared.prompt_tokens, all_cached, discount))

    def _entry(
        self, finishes: Sequence[Finish], outcome: Outcome, unbilled_tokens: int
    ) -> UsageEntry:
        """The bill. `unbilled_tokens` of the output count as overhead."""
        caller, config = self.caller, self.caller.config
        use = records.cache_use(finishes, self._prepared.choices_per_prompt)
        output_tokens = sum(finish.output_tokens for finish in finishes) - unbilled_tokens
        sampled_choices = sum(finish.output_tokens > 0 for finish in finishes)
        forward_tokens = sum(finish.forward_tokens for finish in finishes)
        overhead_tokens = forward_tokens + sampled_choices - use.computed_tokens - output_tokens
        # A preempted prompt may resume past tokens that another request computed meanwhile.
        found_tokens = min(max(-overhead_tokens, 0), use.computed_tokens)
        discount = config.cached_token_discount
        if discount:
            # A prefix can be evicted after a request was admitted at its discount. What a budget
            # cannot pay for is then billed as the cached tokens that it was admitted as.
            prompt_tokens = use.cached_tokens + use.computed_tokens
            excess = prompt_tokens + output_tokens - self.reservation.max_quota_tokens()
            if excess > 0:
                needed_tokens = math.ceil(round(excess / discount, 6)) - use.cached_tokens
                found_tokens = max(found_tokens, min(needed_tokens, use.computed_tokens))
        cached_tokens = use.cached_tokens + found_tokens
        computed_tokens = use.computed_tokens - found_tokens
        prompt_cost = discounted(cached_tokens + computed_tokens, cached_tokens, discount)
        cached_price = config.cached_input_price
        if cached_price is None:
            cached_price = config.input_price * (1 - discount)
        return UsageEntry(
            request_id=self._request_id,
            ended_at=time.time(),
            tenant_id=caller.tenant_id,
            tenant_name=caller.tenant_name,
            key_id=caller.key_id,
            end_user=self._prepared.end_user,
            outcome=outcome,
            prompt_tokens=self._prepared.prompt_tokens,
            cached_tokens=cached_tokens,
            computed_tokens=computed_tokens,
            output_tokens=output_tokens,
            overhead_tokens=overhead_tokens + found_tokens,
            sampled_choices=sampled_choices,
            quota_tokens=prompt_cost + output_tokens,
            input_price=config.input_price,
            cached_input_price=cached_price,
            output_price=config.output_price,
        )


def _outcome(failure: Refusal | None) -> Outcome:
    if failure is None:
        return "completed"
    if failure.cause is Cause.DEADLINE:
        return "deadline"
    return "cancelled" if failure.cause in CANCELLING_CAUSES else "failed"
