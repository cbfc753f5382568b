"""Removes published prefixes from the pool, with the tenants' entries that continue them."""

from collections.abc import Iterable, Iterator, Mapping

from kvgrove_radix.accounting.pool import PagePool
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.tree.node import OPERATOR, Node
from kvgrove_radix.tree.radix_tree import Match, RadixTree
from kvgrove_radix.tree.tokens import Tokens


def unpublish_all_but(cache: PrefixCache, prompts: Mapping[str, Tokens]) -> list[tuple[str, str]]:
    """Remove each published page that is not part of one of `prompts`, which are by name.

    A page that a request holds matches nothing from now on, and is freed when that request ends.
    Returns the tenant id and name of each pin that ended, and of each prompt that got shorter
    because its last page also held removed text.
    """
    pool, tree = cache.pool, cache.tree
    cached_tokens = {name: _match(tree, tokens).end_tokens for name, tokens in prompts.items()}
    ends = [_hold_pages_of(pool, tokens) for tokens in prompts.values()]
    kept = {node for end in ends for node in end.path()}
    for end, tokens in zip(ends, prompts.values(), strict=True):
        edge = sum(len(node.tokens) for node in end.path())
        kept.update(tree.snapshots_above(end, edge, (OPERATOR,), tokens, len(tokens)))
    removed = dict.fromkeys(_nodes_outside(tree, kept))
    ended_pins = [
        (tenant_id, name)
        for tenant_id, pins in cache.leases.pins.items()
        for name, pin in pins.items()
        if pin.node in removed
    ]
    for tenant_id, name in ended_pins:
        cache.leases.unpin(tenant_id, name)
    # An unpinned node may have been evicted at once, if its tenant was above its cap.
    pool.remove([node for node in removed if not node.detached], "purged")
    for end in ends:
        _add_holds(pool, end.path(), -1)
    shortened = [
        (OPERATOR.tenant_id, name)
        for name, tokens in prompts.items()
        if _match(tree, tokens).end_tokens < cached_tokens[name]
    ]
    return [*ended_pins, *shortened]


def _match(tree: RadixTree, tokens: Tokens) -> Match:
    return tree.match(OPERATOR, tokens, len(tokens), tree.root, 0)


def _hold_pages_of(pool: PagePool, tokens: Tokens) -> Node:
    """Hold the published pages that have only tokens of this prompt, and return the last node."""
    node, node_tokens, _ = _match(pool.tree, tokens)
    if node_tokens < len(node.tokens):
        node = pool.split(node, node_tokens // pool.tree.page_tokens)
    _add_holds(pool, node.path(), 1)
    return node


def _add_holds(pool: PagePool, nodes: Iterable[Node], change: int) -> None:
    for node in nodes:
        node.holds += change
        pool.settle(node)


def _nodes_outside(tree: RadixTree, kept: set[Node]) -> Iterator[Node]:
    """The published nodes that are not kept, and all their descendants. Parents come first."""
    stack = [node for node in tree.nodes(OPERATOR.tenant_id) if node not in kept]
    yield from stack
    while stack:
        for namespace, siblings in stack.pop().children.items():
            if namespace != OPERATOR:
                yield from siblings
                stack.extend(siblings.by_key.values())
