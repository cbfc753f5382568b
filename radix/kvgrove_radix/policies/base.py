"""What the cache tells an eviction policy, and what it asks."""

# ruff: noqa: B027 (a policy overrides only the events that it needs)

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from kvgrove_radix.accounting.accounts import Accounts, PageAccount
from kvgrove_radix.accounting.clock import Clock
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.tree.node import Node


class EvictionPolicy(ABC):
    """Ranks the idle nodes: those that nothing holds, leases or pins.

    The cache enforces shares, reserves, caps and leases, so no ranking can break them. A policy
    keeps its own structure, and changes nothing but the `note` of a node or a handle.

    A node goes idle after all its descendants have. While idle it may lose pages at either end,
    but keeps its identity. A policy that takes over a filled cache hears `on_idle` for each idle
    node, oldest first, and may meet handles that it did not see acquired. All notes are then None.
    """

    name: ClassVar[str]
    keeps_reserves: ClassVar[bool] = False
    lends: ClassVar[bool] = True  # whether a tenant may use more than its reserve
    # Whether a tenant's leases protect its pages only within its weighted share.
    keeps_shares: ClassVar[bool] = False
    # Whether its recently used pages are protected within that share too, with no lease.
    protects_recent: ClassVar[bool] = False

    def __init__(self, accounts: Accounts, clock: Clock) -> None:
        self.accounts = accounts
        self.clock = clock

    @abstractmethod
    def victim(self) -> Node | None:
        """An idle leaf of an account that has `spare_pages`. None only if there is none."""

    def own_victim(self, account: PageAccount) -> Node:
        """The idle leaf that a tenant gives up when it must pay for itself. It has one."""
        return next(iter(account.idle))

    def cut_pages(self, leaf: Node) -> int:
        """How much of a victim's tail may go before the policy is asked again."""
        return len(leaf.pages)

    def on_account(self, account: PageAccount) -> None:
        """Its pages, nodes or share have changed. It is told before the next `victim`."""

    def on_acquire(self, handle: Handle, missed_hashes: Iterator[int]) -> None:
        """A request holds its match, and has yet to make room for the rest.

        `missed_hashes` are those of its pages after `handle.node`, valid during this call.
        """

    def on_release(self, handle: Handle) -> None:
        """A request still holds all that it stored, and is about to let go."""

    def on_idle(self, node: Node) -> None:
        """The node's last hold, lease or pin has ended."""

    def on_split(self, head: Node, tail: Node) -> None:
        """The first pages of the idle node `tail` have become its idle parent, soon to be woken."""

    def on_wake(self, node: Node) -> None:
        """The node is no longer idle: it is held, leased or pinned, or has no pages left."""

    def on_cut(self, leaf: Node, pages: int, evicted: bool) -> None:
        """An idle leaf is about to lose its last `pages`, to an eviction or for another cause."""
