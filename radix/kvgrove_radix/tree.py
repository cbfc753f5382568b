"""The shape of the radix tree: finding, splitting, growing and trimming nodes."""

from collections.abc import Iterator
from typing import NamedTuple

from kvgrove_radix.node import Namespace, Node, Siblings
from kvgrove_radix.tokens import Tokens, as_tokens, common_tokens


class Match(NamedTuple):
    """Where a token string leaves the tree.

    root .. parent | node
    |--------- end_tokens ---------|
                   |- node_tokens -|  rest of the node
    """

    node: Node
    node_tokens: int
    end_tokens: int


class RadixTree:
    """Nodes own whole pages and matches are exact to the token. Holds are the caller's concern."""

    def __init__(self, page_tokens: int) -> None:
        self.page_tokens = page_tokens
        self.root = Node(None, Namespace(""), as_tokens(), [])

    def match(
        self, namespace: Namespace, tokens: Tokens, stop: int, node: Node, start: int
    ) -> Match:
        """Follow tokens[start:stop] down from `node`, which ends at `start`. Changes nothing."""
        while start < stop and (siblings := node.children.get(namespace)):
            child = siblings.closest(tokens[start : min(start + self.page_tokens, stop)].tobytes())
            ahead = tokens[start : min(start + len(child.tokens), stop)]
            common = common_tokens(ahead.tobytes(), child.tokens.tobytes())
            if common == 0:
                break
            node, start = child, start + common
            if common < len(child.tokens):
                return Match(node, common, start)
        return Match(node, len(node.tokens), start)

    def split(self, node: Node, pages: int) -> Node:
        """Return the node that ends after the first `pages` of `node`, making it if needed.

        `node` keeps its tail and its children, so whoever points at it still points at its end.
        """
        if pages == len(node.pages):
            return node
        parent = _parent(node)
        if pages == 0:
            return parent
        cut = pages * self.page_tokens
        head = Node(parent, node.namespace, node.tokens[:cut], node.pages[:pages])
        head.holds = node.holds
        parent.children[node.namespace].by_key[self._key(head)] = head
        del node.tokens[:cut], node.pages[:pages]
        node.parent = head
        self._link(node)
        return head

    def absorb_parent(self, node: Node) -> None:
        """Undo a split: `node` takes over the pages of a parent that has no other child."""
        parent = _parent(node)
        node.tokens[:0], node.pages[:0] = parent.tokens, parent.pages
        node.parent = _parent(parent)
        node.parent.children[node.namespace].by_key[self._key(node)] = node

    def add_leaf(
        self, parent: Node, namespace: Namespace, tokens: Tokens, pages: list[int]
    ) -> Node:
        leaf = Node(parent, namespace, tokens, pages)
        self._link(leaf)
        return leaf

    def trim(self, leaf: Node, pages: int) -> list[int]:
        """Cut up to `pages` off the leaf's end and return them. An emptied leaf leaves the tree."""
        if leaf.children:
            raise ValueError("only a leaf can be trimmed")
        keep = max(len(leaf.pages) - pages, 0)
        if keep == 0:
            children = _parent(leaf).children
            children[leaf.namespace].remove(self._key(leaf))
            if not children[leaf.namespace].by_key:
                del children[leaf.namespace]
        cut = leaf.pages[keep:]
        del leaf.pages[keep:], leaf.tokens[keep * self.page_tokens :]
        return cut

    def nodes(self) -> Iterator[Node]:
        """Every node but the root, parents first."""
        stack = [self.root]
        while stack:
            for siblings in stack.pop().children.values():
                yield from siblings.by_key.values()
                stack.extend(siblings.by_key.values())

    def _key(self, node: Node) -> bytes:
        return node.tokens[: self.page_tokens].tobytes()

    def _link(self, node: Node) -> None:
        _parent(node).children.setdefault(node.namespace, Siblings()).add(self._key(node), node)


def _parent(node: Node) -> Node:
    if node.parent is None:
        raise ValueError("the root has no parent")
    return node.parent
