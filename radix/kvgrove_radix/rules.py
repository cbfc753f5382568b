"""What an operator decides about the cache. Token counts are rounded down to whole pages."""

from dataclasses import dataclass, field

# A `max_pinned_tokens` that lifts the default limit. Only the shared pin budget then applies.
NO_PIN_LIMIT = 2**53 - 1


@dataclass(frozen=True, slots=True)
class Share:
    """One tenant's part. `None` is no limit."""

    weight: float = 1.0
    reserved_tokens: int = 0
    max_tokens: int | None = None
    max_pinned_tokens: int | None = None  # None is a default part of the pin budget
    max_idle_seconds: float | None = None  # for pages that nothing leases
    session_ttl_seconds: float = 1200.0
    max_sessions: int = 1000

    @property
    def reserves_above_cap(self) -> bool:
        return self.max_tokens is not None and self.reserved_tokens > self.max_tokens


@dataclass(frozen=True, slots=True)
class Rules:
    policy: str = "elastic"
    # For the tenants that `shares` does not name. It reserves nothing.
    default: Share = field(default_factory=Share)
    shares: dict[str, Share] = field(default_factory=dict)  # by tenant id
    # How much of the pool pins and published prefixes may take together.
    max_pinned_fraction: float = 0.5
    session_branches: int = 16

    def share_of(self, tenant_id: str) -> Share:
        return self.shares.get(tenant_id, self.default)
