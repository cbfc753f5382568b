"""What a tenant, a key or an end user is allowed, and what a tenant pays."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_PRIORITY = 1000

# The largest whole number that every JSON reader keeps exact.
Count = Annotated[int, Meta(ge=0, le=2**53 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Price = Annotated[float, Meta(ge=0, le=1_000_000)]


class Quota(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Rate, concurrency and budget limits. `None` is no limit, and 0 allows nothing."""

    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    max_concurrent_requests: Count | None = None
    monthly_token_budget: Count | None = None


class TenantConfig(Quota, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A tenant's settings in effect: its own values, else its plan's, else these defaults."""

    metadata: dict[str, object] = {}
    suspended: bool = False
    isolation: Literal["shared", "dedicated"] = "shared"  # dedicated is a worker of its own
    on_overflow: Literal["clamp", "refuse"] = "clamp"
    end_user_quota: Quota = Quota()  # for each `user` or `safety_identifier`
    # The share of a cached token that does not count against quotas.
    cached_token_discount: Annotated[float, Meta(ge=0, le=1)] = 0.0
    # For a million tokens, in whatever currency the operator bills.
    input_price: Price = 0.0
    cached_input_price: Price | None = None  # None is input_price less the discount
    output_price: Price = 0.0

    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0  # higher goes first
    cache_reserved_tokens: Count = 0
    cache_max_tokens: Count | None = None
    cache_max_pinned_tokens: Count | None = None
    cache_max_idle_seconds: Seconds | None = None  # for entries that nothing leases
    cache_max_tier_tokens: Count | None = None  # in host memory, and again on disk
    persist_cache: bool = False
    session_ttl_seconds: Seconds = 1200.0
    max_sessions: Annotated[int, Meta(ge=0, le=100_000)] = 1000
    # The longest that a client may ask for, by a cache marker or by extending a session.
    max_lease_seconds: Annotated[float, Meta(ge=0, le=366 * 86400)] = 86400.0

    canonical_tools: bool = False
    tool_response_reuse: Literal["exact", "blend"] = "exact"
    blend_recompute_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.15
    on_image: Literal["refuse", "placeholder"] = "refuse"
    max_stored_responses: Annotated[int, Meta(ge=0, le=1_000_000)] = 10_000
    max_stored_response_bytes: Count = 2**30  # all together, compressed and encrypted
    response_ttl_seconds: Seconds = 30 * 86400.0
