"""A node of the tree, and the index of its children."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple

from kvgrove_radix.tokens import Tokens, common_tokens


class Namespace(NamedTuple):
    """Entries match only within one namespace. A tenant has one for each salt it uses."""

    tenant_id: str
    salt: str = ""


class Node:
    """A run of pages. It starts on a page edge, and only a leaf may end inside a page."""

    __slots__ = ("children", "holds", "namespace", "pages", "parent", "tokens")

    def __init__(
        self, parent: "Node | None", namespace: Namespace, tokens: Tokens, pages: list[int]
    ) -> None:
        self.parent = parent  # None for the root
        self.namespace = namespace
        self.tokens = tokens
        self.pages = pages
        self.children: dict[Namespace, Siblings] = {}
        self.holds = 0  # handles whose path runs through all of this node

    def continues_parent(self) -> bool:
        """Whether the edge to the parent marks nothing: no fork, no change of owner, no handle."""
        parent = self.parent
        return (
            parent is not None
            and parent.parent is not None
            and (parent.namespace, parent.holds) == (self.namespace, self.holds)
            and len(parent.children) == len(parent.children[self.namespace].by_key) == 1
        )

    def path(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class Siblings:
    """Children by the tokens of their first page, which may begin alike.

    In sorted order, the key that shares most with a query is one of the query's two neighbours.
    """

    __slots__ = ("_sorted_keys", "by_key")

    def __init__(self) -> None:
        self.by_key: dict[bytes, Node] = {}
        self._sorted_keys: list[bytes] = []

    def add(self, key: bytes, node: Node) -> None:
        if key in self.by_key:
            raise ValueError("a sibling already begins with this page")
        self.by_key[key] = node
        insort(self._sorted_keys, key)

    def remove(self, key: bytes) -> None:
        del self.by_key[key]
        del self._sorted_keys[bisect_left(self._sorted_keys, key)]

    def closest(self, key: bytes) -> Node:
        if key in self.by_key:
            return self.by_key[key]
        index = bisect_left(self._sorted_keys, key)
        neighbours = self._sorted_keys[max(index - 1, 0) : index + 1]
        return self.by_key[max(neighbours, key=lambda other: common_tokens(key, other))]
