"""Least recently used, with no regard to tenants: the baseline."""

from collections import OrderedDict

from kvgrove_radix.accounting.accounts import Accounts
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.tree.node import Node


class LruPolicy(EvictionPolicy):
    name = "lru"

    def __init__(self, accounts: Accounts, clock: Clock) -> None:
        super().__init__(accounts, clock)
        # Descendants go idle before their ancestors, so the front is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def victim(self) -> Node | None:
        return next(iter(self._idle), None)

    def on_idle(self, node: Node) -> None:
        self._idle[node] = None

    def on_split(self, head: Node, tail: Node) -> None:
        self._idle[head] = None

    def on_wake(self, node: Node) -> None:
        del self._idle[node]
