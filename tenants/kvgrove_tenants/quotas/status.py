"""What is left of each limit."""

from msgspec import Struct


class Allowance(Struct, frozen=True):
    limit: int
    remaining: int
    # Until all of it is available again, if nothing more is used. Concurrency has no such time.
    reset_seconds: float | None = None
    resets_at: int | None = None  # the same moment in Unix seconds


class Allowances(Struct, frozen=True):
    """What is left of one scope's limits. `None` is no limit."""

    requests_per_minute: Allowance | None
    tokens_per_minute: Allowance | None
    max_concurrent_requests: Allowance | None
    monthly_token_budget: Allowance | None


class QuotaStatus(Struct, frozen=True):
    tenant: Allowances
    key: Allowances


class Rates(Struct, frozen=True):
    """Of a request's tenant, key and end user, the per-minute limits with the least left."""

    requests: Allowance | None = None
    tokens: Allowance | None = None
