"""An outline of the tree for people: sizes, owners and states, and nothing that a prompt said.

It is made between two steps, so it visits a bounded number of nodes however large the tree is.
Owners' totals come from their accounts, and so are exact even where the walk stops early.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import chain
from typing import Literal

from msgspec import Struct, structs

from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.node import OPERATOR, Node, Snapshot, State

MOST_OWNERS = 48
MOST_VISITS = 4096

StateName = Literal["idle", "leased", "pinned", "held"]
_NAMES: dict[State, StateName] = {
    State.IDLE: "idle",
    State.LEASED: "leased",
    State.PINNED: "pinned",
    State.HELD: "held",
}


class OutlineNode(Struct, frozen=True, gc=False):
    parent: int | None  # an earlier place in the owner's list
    tokens: int
    total_tokens: int  # with the descendants that were visited, listed or not
    state: StateName
    holds: int
    leases: int
    pins: int
    idle_seconds: float
    # For a snapshot, how many tokens it comes after. Its `tokens` are what its pages could hold.
    snapshot_position: int | None = None


@dataclass(frozen=True, slots=True)
class OutlineOwner:
    tenant: str
    total_tokens: int  # the sum of the next four
    idle_tokens: int
    leased_tokens: int
    pinned_tokens: int
    held_tokens: int
    complete: bool  # all its nodes were visited
    snapshots: int
    snapshot_tokens: int  # a part of `total_tokens`
    nodes: list[OutlineNode]


@dataclass(frozen=True, slots=True)
class Outline:
    capacity_tokens: int
    free_tokens: int
    owners: list[OutlineOwner]  # the largest first
    other_tokens: int  # of the owners that are not listed


@dataclass(slots=True)
class _Walk:
    """Lists by visit. An object for each would bring on full collections, which stall steps."""

    nodes: list[Node] = field(default_factory=list)
    parents: list[int | None] = field(default_factory=list)
    total_pages: list[int] = field(default_factory=list)
    complete: bool = False


def outline(cache: PrefixCache, tenant_id: str | None, most_nodes: int) -> Outline:
    """The `most_nodes` largest subtrees of the largest owners, or of one. Changes nothing."""
    users = (each for each in cache.accounts.by_tenant.values() if each.used_pages)
    wanted = (each for each in users if tenant_id in (None, each.tenant_id))
    accounts = nlargest(MOST_OWNERS, wanted, key=lambda account: account.used_pages)
    walks = _walks(cache.pool.tree.root, accounts, MOST_VISITS if most_nodes else 0)
    sizes = [pages for walk in walks for pages in walk.total_pages]
    # No subtree is larger than its parent's, which comes first, so a kept node's parent is kept.
    kept = set(sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)[:most_nodes])
    owners, start = [], 0
    for account, walk in zip(accounts, walks, strict=True):
        visits = [visit for visit in range(len(walk.nodes)) if start + visit in kept]
        owners.append(_owner(cache, account, walk, visits))
        start += len(walk.nodes)
    size, allocator = cache.page_tokens, cache.pool.allocator
    used_tokens = (allocator.capacity_pages - allocator.free_pages) * size
    return Outline(
        capacity_tokens=allocator.capacity_pages * size,
        free_tokens=allocator.free_pages * size,
        owners=owners,
        other_tokens=used_tokens - sum(owner.total_tokens for owner in owners),
    )


def side_by_side(parts: Sequence[Outline]) -> Outline:
    """Several replicas' outlines as one, in which an owner's trees follow each other."""
    owners: dict[str, OutlineOwner] = {}
    for part in parts:
        for owner in part.owners:
            earlier = owners.get(owner.tenant)
            owners[owner.tenant] = owner if earlier is None else _joined(earlier, owner)
    return Outline(
        capacity_tokens=sum(part.capacity_tokens for part in parts),
        free_tokens=sum(part.free_tokens for part in parts),
        owners=sorted(owners.values(), key=lambda owner: -owner.total_tokens),
        other_tokens=sum(part.other_tokens for part in parts),
    )


def _joined(first: OutlineOwner, second: OutlineOwner) -> OutlineOwner:
    moved = [
        node
        if node.parent is None
        else structs.replace(node, parent=node.parent + len(first.nodes))
        for node in second.nodes
    ]
    return OutlineOwner(
        tenant=first.tenant,
        total_tokens=first.total_tokens + second.total_tokens,
        idle_tokens=first.idle_tokens + second.idle_tokens,
        leased_tokens=first.leased_tokens + second.leased_tokens,
        pinned_tokens=first.pinned_tokens + second.pinned_tokens,
        held_tokens=first.held_tokens + second.held_tokens,
        complete=first.complete and second.complete,
        snapshots=first.snapshots + second.snapshots,
        snapshot_tokens=first.snapshot_tokens + second.snapshot_tokens,
        nodes=[*first.nodes, *moved],
    )


def _walks(root: Node, accounts: list[PageAccount], visits_left: int) -> list[_Walk]:
    """Visits are shared by size. The smallest owner goes first, and passes on what it leaves."""
    tops = _tops(root, accounts)
    pages_left = sum(account.used_pages for account in accounts)
    walks = []
    for account in reversed(accounts):
        most_visits = visits_left * account.used_pages // pages_left
        walks.append(walk := _walk(tops[account.tenant_id], most_visits))
        visits_left -= len(walk.nodes)
        pages_left -= account.used_pages
    return walks[::-1]


def _tops(root: Node, accounts: list[PageAccount]) -> dict[str, list[Iterator[Node]]]:
    """Where each owner's nodes begin: at the root, or at the end of a published prefix."""
    tops: dict[str, list[Iterator[Node]]] = {account.tenant_id: [] for account in accounts}
    published = [root]
    while published:
        node = published.pop()
        for namespace, siblings in node.children.items():
            if namespace == OPERATOR:
                published.extend(siblings.by_key.values())
            found = tops.get(namespace.tenant_id)
            if found is not None and (node is root or namespace != OPERATOR):
                found.append(iter(siblings))
    return tops


def _walk(tops: list[Iterator[Node]], most_visits: int) -> _Walk:
    """Depth first, so that a walk that is cut short leaves only one path's totals short."""
    walk = _Walk()
    stack: list[tuple[int | None, Iterator[Node]]] = [(None, chain.from_iterable(tops))]
    while stack:
        parent, children = stack[-1]
        if (node := next(children, None)) is None:
            stack.pop()
            continue
        if len(walk.nodes) == most_visits:
            break
        if own_children := node.children.get(node.namespace):
            stack.append((len(walk.nodes), iter(own_children)))
        walk.nodes.append(node)
        walk.parents.append(parent)
        walk.total_pages.append(len(node.pages))
    walk.complete = not stack
    for visit in reversed(range(len(walk.nodes))):
        if (parent := walk.parents[visit]) is not None:
            walk.total_pages[parent] += walk.total_pages[visit]
    return walk


def _owner(cache: PrefixCache, account: PageAccount, walk: _Walk, kept: list[int]) -> OutlineOwner:
    size, now = cache.page_tokens, cache.pool.clock.seconds
    places = {visit: place for place, visit in enumerate(kept)}
    nodes = []
    for visit in kept:
        node, parent = walk.nodes[visit], walk.parents[visit]
        nodes.append(
            OutlineNode(
                parent=None if parent is None else places[parent],
                tokens=len(node.pages) * size,
                total_tokens=walk.total_pages[visit] * size,
                state=_NAMES[node.state],
                holds=node.holds,
                leases=node.leases,
                pins=node.pins,
                idle_seconds=0.0 if node.holds else round(now - node.rested_at, 1),
                snapshot_position=node.position if isinstance(node, Snapshot) else None,
            )
        )
    return OutlineOwner(
        tenant=account.tenant_id,
        total_tokens=account.used_pages * size,
        idle_tokens=account.idle_pages * size,
        leased_tokens=account.leased_pages * size,
        pinned_tokens=account.resting_pinned_pages * size,
        held_tokens=(account.used_pages - account.cached_pages) * size,
        complete=walk.complete,
        snapshots=account.snapshots,
        snapshot_tokens=account.snapshot_pages * size,
        nodes=nodes,
    )
