"""Who has a claim on pages: requests, sessions and leases. Only the cache changes these."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from kvgrove_radix.tree.node import OPERATOR, Namespace, Node, PrivateNamespace

if TYPE_CHECKING:
    from kvgrove_radix.accounting.accounts import Account


@dataclass(slots=True, eq=False)
class Lease:
    """Protects the path from the root to `node`. A lease that yields pages gets shorter."""

    node: Node
    pinned: bool = False  # a pin is not evicted
    # A lease is a session's branch, a named pin, a group's prompt, or only a deadline on a path.
    session: "Session | None" = None
    prompt_tokens: int = 0  # of the request that a branch stands for
    superseded: bool = False  # a later request of the session went on from this one's prompt
    group: "Group | None" = None

    @property
    def key(self) -> object:
        """Its place among those that end at its node. Mere deadlines share one."""
        return self if self.pinned or self.session or self.group else None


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
class Group:
    """The choices of one prompt, which compute it once even if they may store nothing.

    A request with one choice is a group of its own, and has no id.
    """

    id: str
    namespace: PrivateNamespace
    claims: int = 0
    purges: int | None = None  # its account's count when its first choice got pages
    parents: dict[Node, None] = field(default_factory=dict)  # those that its private nodes continue
    prompt: Lease | None = None  # keeps the prompt for the choices that have yet to run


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
    group: Group

    @property
    def stores(self) -> bool:
        return (
            self.wants_storing
            and self.purges == self.account.purges
            and not (self.session and self.session.closed)
        )

    @property
    def namespaces(self) -> tuple[Namespace, ...]:
        """Those that its path may run through, in order. It writes to the last."""
        if self.stores:
            return OPERATOR, self.namespace
        if self.group.purges in (None, self.account.purges):
            return OPERATOR, self.namespace, self.group.namespace
        # Its KV must continue nothing that a purge removes, or each would cost the prompt again.
        return (self.group.namespace,)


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
