"""What the cache keeps for each open request. Only the cache changes these."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.tree.node import OPERATOR, ChoiceGroup, Namespace, Node, Session


@dataclass(slots=True, eq=False)
class CacheRequest:
    """A request as the cache knows it from its arrival to its end, through any preemption."""

    namespace: Namespace
    account: PageAccount
    session: Session | None
    # Its tenant's limit at arrival, or its own greatest length: a lower cap lets it finish.
    limit_pages: int
    wants_storing: bool
    purges: int  # the account's count at arrival
    group: ChoiceGroup

    @property
    def stores(self) -> bool:
        return (
            self.wants_storing
            and self.purges == self.account.purges
            and not (self.session and self.session.closed)
        )

    @property
    def namespaces(self) -> tuple[Namespace, ...]:
        """The namespaces that its path may run through, in order. It writes to the last."""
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


class StateCopy(NamedTuple):
    """Copy whole pages, all at once: a page may be both a source and a target.

    It is ordered as a `PageCopy` is.
    """

    sources: list[int]
    targets: list[int]


@dataclass(slots=True, eq=False)
class Handle:
    """A running request's pages.

    pages:  |--- the path from the root to `node` ---|--- private ---|
    tokens: |------------ tree_tokens -----------|

    If the path ends inside a page, this handle alone holds that page and goes on filling it.
    Others copy the part that is published, which never changes.
    """

    request: CacheRequest
    node: Node
    tree_tokens: int
    pages: list[int]
    asked_tokens: int  # the length that it was acquired for
    matched_tokens: int  # reusable at acquisition, once `copy` has run
    copy: PageCopy | None = None
    note: Any = None  # the policy's own
