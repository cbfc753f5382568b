"""The limits on running a tenant's stored script again, which the tenant is not billed for."""

import asyncio
from contextlib import suppress

from msgspec import structs

from kvgrove.cluster.replica import Replica
from kvgrove.gateway.jobs.warmup.runner import Run, Runner
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.quotas.limiter import Quotas
from kvgrove_tenants.quotas.status import Allowances


class TenantRerun:
    """One pass over a tenant's own prompts, one at a time. Its methods raise `Refusal`.

    The engine gives each prompt its tenant's share, like any request of that tenant's.
    """

    def __init__(
        self, quotas: Quotas, runner: Runner, slots: asyncio.Semaphore, replica: Replica | None
    ) -> None:
        """All tenants share `slots`. Without a `replica`, each of the tenant's is warmed."""
        self._quotas = quotas
        self._runner = runner
        self._slots = slots
        self._replica = replica
        self._computed_tokens = 0

    async def compute(self, run: Run) -> None:
        async with self._slots:
            caller = self._runner.active_caller(run.caller.tenant_id)
            if not run.state.pin:
                self._check_cache_size(caller)
            with suppress(StoreError):  # the bound on its size holds without the database
                _check_quotas((await self._quotas.status(caller)).tenant, run.state.tokens)
            if self._replica is None:
                await self._runner.compute(run, None)
                self._computed_tokens += run.state.computed_tokens
            else:
                self._computed_tokens += await self._runner.copy(run, self._replica)

    def _check_cache_size(self, caller: Caller) -> None:
        """More than fits in the tenant's cache would only evict what was just computed."""
        most_tokens = self._runner.state.fleet.info.capacity_tokens
        if caller.config.cache_max_tokens is not None:
            most_tokens = min(most_tokens, caller.config.cache_max_tokens)
        if self._computed_tokens >= most_tokens:
            raise Refusal(
                Cause.CONFLICT,
                f"It was not run again, because the tenant's earlier prompts have filled the "
                f"{most_tokens} tokens that it can cache. Send the script again to run it.",
            )


def _check_quotas(allowances: Allowances, prompt_tokens: int) -> None:
    """Refuse a prompt that the tenant could not send as a request, however long it waited."""
    rate, budget = allowances.tokens_per_minute, allowances.monthly_token_budget
    obstacles = [
        f"its `{name}` is 0"
        for name, allowance in structs.asdict(allowances).items()
        if allowance is not None and allowance.limit == 0
    ]
    if rate is not None and rate.limit < prompt_tokens:
        obstacles.append(f"its `tokens_per_minute` is {rate.limit}")
    if budget is not None and budget.remaining < prompt_tokens:
        obstacles.append(f"{budget.remaining} tokens are left of its `monthly_token_budget`")
    if obstacles:
        problem = f"The tenant could not send these {prompt_tokens} tokens: {obstacles[0]}."
        raise Refusal(Cause.BUDGET_SPENT, problem)
