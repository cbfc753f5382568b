"""A node of the tree, the index of its children, and the leases and sessions on it."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, common_tokens


class Namespace(NamedTuple):
    """Entries match only within one namespace. A tenant has one for each salt and reuse mode."""

    tenant_id: str
    salt: str = ""
    blends: bool = False  # its KV may be approximate


class PrivateNamespace(Namespace):
    """Holds the KV of one request that stores nothing, for as long as that request is open."""

    __slots__ = ()

    @classmethod
    def numbered(cls, tenant_id: str, number: int) -> "PrivateNamespace":
        # No client's salt equals this one: salts arrive as UTF-8, which has no lone surrogates.
        return cls(tenant_id, f"\ud800{number}")


# Published prefixes live here. Every tenant's path may begin in it, and none can write to it.
OPERATOR = Namespace("")


class State(Enum):
    """A node's strongest protection. Each runs along a whole path, so no child's is stronger."""

    IDLE = auto()
    LEASED = auto()  # it goes after its tenant's idle pages
    PINNED = auto()
    HELD = auto()


class Node:
    """A run of pages. It starts on a page edge, and only a leaf may end inside a page."""

    __slots__ = (
        "children",
        "detached",
        "ends",
        "hashes",
        "holds",
        "is_stale",
        "leases",
        "namespace",
        "note",
        "pages",
        "parent",
        "pins",
        "rested_at",
        "rested_tick",
        "session",
        "state",
        "tokens",
    )

    def __init__(
        self,
        parent: "Node | None",
        namespace: Namespace,
        tokens: Tokens,
        pages: list[int],
        hashes: list[int],
    ) -> None:
        self.parent = parent  # None for the root
        self.namespace = namespace
        self.tokens = tokens
        self.pages = pages
        self.hashes = hashes  # one for each page
        self.children: dict[Namespace, Siblings] = {}
        # The handles, leases and pins whose path runs through all of this node. A tenant's entry
        # that continues a published prefix counts as a pin on it.
        self.holds = self.leases = self.pins = 0
        self.ends: dict[object, Lease] | None = None  # the leases and pins that end here
        self.state = State.HELD
        self.rested_at = 0.0  # when it last became idle or leased
        self.rested_tick = 0
        self.is_stale = False  # idle, and for too long to count as recently used
        self.session: Session | None = None  # the only one that has used it
        self.detached = False  # purged, and freed once nothing holds it
        self.note: Any = None  # the policy's own. A split copies it; a merge keeps the child's

    def continues_parent(self) -> bool:
        """Whether the edge to the parent marks nothing: no fork, no lease's end, no new owner."""
        parent = self.parent
        return (
            parent is not None
            and parent.parent is not None
            and not self.detached
            and (parent.holds, parent.leases, parent.pins) == (self.holds, self.leases, self.pins)
            and (parent.namespace, parent.session) == (self.namespace, self.session)
            and len(parent.children) == len(parent.children[self.namespace]) == 1
        )

    def path(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class Worth(IntEnum):
    """What an idle snapshot is expected to save. A tenant loses those of least worth first."""

    OPTIONAL = 0  # no request is known to need it, so it only uses room that nothing else wants
    MINOR = 1  # it is needed, but saves few tokens for its size
    MAJOR = 2  # it is evicted when the policy says so


class Snapshot(Node):
    """A leaf from which a model with state can resume, after `position` tokens.

    Its parent ends at the page edge before that, and its `tokens` are those since the edge. Its
    pages are a copy of the KV page with these tokens, if there are any, and then the state. Nothing
    ever holds it, and it is freed whole.
    """

    __slots__ = ("is_shared", "position", "reply", "was_resumed", "worth")

    def __init__(
        self,
        parent: Node,
        namespace: Namespace,
        tokens: Tokens,
        pages: list[int],
        hashes: list[int],
        position: int,
    ) -> None:
        super().__init__(parent, namespace, tokens, pages, hashes)
        self.position = position
        self.worth = Worth.OPTIONAL
        self.was_resumed = False
        self.is_shared = False  # prompts branch here, so none that passes makes it optional
        self.reply: Snapshot | None = None  # at the end of the reply to the prompt that ends here


class Siblings:
    """Children by the tokens of their first page, which may begin alike.

    In sorted order, the key that shares most with a query is one of the query's two neighbours.
    """

    __slots__ = ("_sorted_keys", "by_key", "snapshots")

    def __init__(self) -> None:
        self.by_key: dict[bytes, Node] = {}
        self.snapshots: dict[bytes, Snapshot] = {}  # by their tokens, and not among the others
        self._sorted_keys: list[bytes] = []

    def __len__(self) -> int:
        return len(self.by_key) + len(self.snapshots)

    def __iter__(self) -> Iterator[Node]:
        yield from self.by_key.values()
        yield from self.snapshots.values()

    def add(self, key: bytes, node: Node) -> None:
        if key in self.by_key:
            raise ValueError("a sibling already begins with this page")
        self.by_key[key] = node
        insort(self._sorted_keys, key)

    def remove(self, key: bytes) -> None:
        del self.by_key[key]
        del self._sorted_keys[bisect_left(self._sorted_keys, key)]

    def closest(self, key: bytes) -> Node | None:
        """The sibling whose first page shares the most tokens with `key`, if any shares one."""
        if key in self.by_key:
            return self.by_key[key]
        index = bisect_left(self._sorted_keys, key)
        neighbours = self._sorted_keys[max(index - 1, 0) : index + 1]
        first_token = key[:TOKEN_BYTES]
        neighbours = [other for other in neighbours if other[:TOKEN_BYTES] == first_token]
        if not neighbours:
            return None
        return self.by_key[max(neighbours, key=lambda other: common_tokens(key, other))]


@dataclass(slots=True, eq=False)
class Lease:
    """The protection of the path from the root to `node`. One that yields pages gets shorter."""

    node: Node
    pinned: bool = False  # a pin is not evicted
    # A lease is a session's branch, a named pin, a group's prompt, or only a deadline on a path.
    session: "Session | None" = None
    prompt_tokens: int = 0  # of the request that a branch stands for
    superseded: bool = False  # a later request of the session went on from this one's prompt
    group: "ChoiceGroup | None" = None
    # A branch also leases the snapshots that its prompt named. Those parts end when it does.
    parts: "list[Lease]" = field(default_factory=list)
    is_part: bool = False

    @property
    def key(self) -> object:
        """Its place among those that end at its node. Mere deadlines share one."""
        return self if self.pinned or self.session or self.group or self.is_part else None


@dataclass(slots=True, eq=False)
class Session:
    """A tenant's named conversation, whose latest branches are leased."""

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
class ChoiceGroup:
    """The choices of one prompt, which compute it once even if they may store nothing.

    A request with one choice is a group of its own, and has no id.
    """

    id: str
    namespace: PrivateNamespace
    open_requests: int = 0
    purges: int | None = None  # its account's count when its first choice got pages
    parents: dict[Node, None] = field(default_factory=dict)  # those that its private nodes continue
    prompt: Lease | None = None  # keeps the prompt for the choices that have yet to run
