"""What the cache tells an eviction policy, and what it asks."""

from abc import ABC, abstractmethod

from kvgrove_radix.node import Namespace, Node


class EvictionPolicy(ABC):
    """Keeps its own structure over the idle nodes: those that no request holds.

    A node goes idle after all its descendants have. While idle it may lose pages at either end,
    but keeps its identity. A policy never changes a node.
    """

    name: str

    @abstractmethod
    def on_idle(self, node: Node) -> None:
        """The last request that used the node has let go."""

    @abstractmethod
    def on_split(self, head: Node, tail: Node) -> None:
        """The first pages of the idle node `tail` have become its new parent, about to be hit."""

    @abstractmethod
    def on_hit(self, node: Node) -> None:
        """An idle node is in use again."""

    @abstractmethod
    def on_remove(self, node: Node) -> None:
        """An idle node has lost its last page."""

    @abstractmethod
    def victim(self, requester: Namespace) -> Node:
        """The idle leaf whose tail makes room for `requester`. Asked only when there is one."""
