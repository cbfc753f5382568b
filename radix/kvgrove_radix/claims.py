"""Who has a claim on pages: requests, sessions and leases. Only the cache changes these."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from kvgrove_radix.node import Namespace, Node

if TYPE_CHECKING:
    from kvgrove_radix.accounts import Account


@dataclass(slots=True, eq=False)
class Lease:
    """Protects the path from the root to `node`. A lease that yields pages gets shorter."""

    node: Node
    pinned: bool = False  # a pin never yields
    # A lease is one of a session's branches, a named pin, or only a deadline on a path.
    session: "Session | None" = None
    prompt_tokens: int = 0  # of the request that a branch stands for
    superseded: bool = False  # a later request of the session went on from this one's prompt

    @property
    def key(self) -> object:
        """Its place among those that end at its node. Mere deadlines share one."""
        return self if self.pinned or self.session else None


@dataclass(slots=True, eq=False)
class Session:
    tenant_id: str
    id: str
    created_at: float
    used_at: float
    branches: list[Lease] = field(default_factory=list)  # least recently used first
    nodes: dict[Node, None] = field(default_factory=dict)  # those that only it has used
    requests: int = 0
    open_requests: int = 0
    extended_until: float = 0.0  # later branches last this long too
    closed: bool = False  # its open requests store nothing more
    listed: bool = True


@dataclass(slots=True, eq=False)
class Claim:
    """A request's standing from its arrival to its end, through any preemption."""

    namespace: Namespace
    account: "Account"
    session: Session | None
    # Its tenant's limit at arrival, or its own greatest length: a lower cap lets it finish.
    limit_pages: int
    wants_storing: bool
    purges: int  # the account's count at arrival

    @property
    def stores(self) -> bool:
        return (
            self.wants_storing
            and self.purges == self.account.purges
            and not (self.session and self.session.closed)
        )


class PageCopy(NamedTuple):
    """Start the page `target` with the first `tokens` of `source`.

    The source is not held, and may even be the target. So copies must run in the order they were
    issued, and before any KV that is written after they were issued.
    """

    source: int
    target: int
    tokens: int


@dataclass(slots=True, eq=False)
class Handle:
    """A running request's pages.

    pages:  |--- the path from the root to `node` ---|--- private ---|
    tokens: |------------ tree_tokens -----------|

    If the path ends inside a page, this handle alone holds that page and goes on filling it.
    Others copy the part that is published, which never changes.
    """

    claim: Claim
    node: Node
    tree_tokens: int
    pages: list[int]
    asked_tokens: int  # the length that it was acquired for
    matched_tokens: int  # reusable at acquisition, once `copy` has run
    copy: PageCopy | None = None
    note: Any = None  # the policy's own
