"""Least recently used, with no regard to tenants: the baseline."""

from collections import OrderedDict

from kvgrove_radix.node import Namespace, Node
from kvgrove_radix.policies.base import EvictionPolicy


class LruPolicy(EvictionPolicy):
    name = "lru"

    def __init__(self) -> None:
        # Descendants go idle before their ancestors, so the front is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def on_idle(self, node: Node) -> None:
        self._idle[node] = None

    def on_split(self, head: Node, tail: Node) -> None:
        self._idle[head] = None

    def on_hit(self, node: Node) -> None:
        del self._idle[node]

    def on_remove(self, node: Node) -> None:
        del self._idle[node]

    def victim(self, requester: Namespace) -> Node:
        return next(iter(self._idle))
