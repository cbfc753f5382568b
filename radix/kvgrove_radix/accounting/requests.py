"""What the cache keeps for each open request. Only the cache changes these."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.tree.node import OPERATOR, ChoiceGroup, Namespace, Node, Session, Snapshot, Worth
from kvgrove_radix.tree.removals import Loss, SnapshotMiss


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
    named_positions: tuple[int, ...] = ()  # where its prompt wants snapshots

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


class Planned(NamedTuple):
    """A snapshot that a request means to take."""

    worth: Worth
    is_shared: bool = False


class Taken(NamedTuple):
    """A snapshot that a scheduled step writes, and that is not in the tree yet."""

    position: int
    planned: Planned
    pages: list[int]


@dataclass(slots=True, eq=False)
class RunningState:
    """A running request's own state (`StateSize`), and the snapshots that it takes of it."""

    position: int  # the tokens that it has seen, once all scheduled steps have run
    first_block: int
    recurrent: "array[int]" = field(default_factory=lambda: array("i"))
    window: "array[int]" = field(default_factory=lambda: array("i"))  # [blocks, block_pages]
    load: StateCopy | None = None  # fills it from the snapshot that it resumes from
    is_filled: bool = True  # false during a restore
    loss: Loss | None = None
    miss: SnapshotMiss | None = None
    planned: dict[int, Planned] = field(default_factory=dict)  # by position
    taken: list[Taken] = field(default_factory=list)
    named: list[Snapshot] = field(default_factory=list)  # in the tree, at its named positions
    last_position: int = 0  # of the last snapshot that it has resumed from or tried to take
    major_position: int = 0  # of the last one of major worth that is on its path or planned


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
    state: RunningState | None = None  # for a model that has state
    note: Any = None  # the policy's own
