"""The shape of the radix tree: finding, splitting, growing and trimming nodes."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from kvgrove_radix.tree.node import OPERATOR, Namespace, Node, Siblings, Snapshot
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, as_tokens, common_tokens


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
        self.root = Node(None, OPERATOR, as_tokens(), [], [])

    def match(
        self, namespace: Namespace, tokens: Tokens, stop: int, node: Node, start: int
    ) -> Match:
        """Follow tokens[start:stop] down from `node`, which ends at `start`. Changes nothing.

        The path may begin in a published prefix, and go on in `namespace`.
        """
        return self.match_through((OPERATOR, namespace), tokens, stop, node, start)

    def match_through(
        self, namespaces: tuple[Namespace, ...], tokens: Tokens, stop: int, node: Node, start: int
    ) -> Match:
        """As `match`, for a path that may leave each namespace for a later one after any node.

        The longest match wins, and among equals the one that stays longest in the earlier ones.
        """
        first, later = namespaces[0], namespaces[1:]
        if later and first not in node.children:  # the usual case: nothing is published
            first, later = later[0], later[1:]
        if not later:
            return self._follow(first, tokens, stop, node, start)
        best = self.match_through(later, tokens, stop, node, start)
        while step := self._step(first, tokens, stop, node, start):
            node, common, start = step
            if common < len(node.tokens):
                return step if start >= best.end_tokens else best
            further = self.match_through(later, tokens, stop, node, start)
            if further.end_tokens >= best.end_tokens:
                best = further
        return best

    def _follow(
        self, namespace: Namespace, tokens: Tokens, stop: int, node: Node, start: int
    ) -> Match:
        match = Match(node, len(node.tokens), start)
        while step := self._step(namespace, tokens, stop, match.node, match.end_tokens):
            match = step
            if match.node_tokens < len(match.node.tokens):
                break
        return match

    def _step(
        self, namespace: Namespace, tokens: Tokens, stop: int, node: Node, start: int
    ) -> Match | None:
        """The match in the child of `node` that shares most with what follows, if any shares."""
        if start >= stop or (siblings := node.children.get(namespace)) is None:
            return None
        child = siblings.closest(tokens[start : min(start + self.page_tokens, stop)].tobytes())
        if child is None:
            return None
        ahead = tokens[start : min(start + len(child.tokens), stop)]
        common = common_tokens(ahead.tobytes(), child.tokens.tobytes())
        return Match(child, common, start + common)

    def last_snapshot(
        self, namespaces: tuple[Namespace, ...], tokens: Tokens, stop: int
    ) -> Snapshot | None:
        """The snapshot furthest into tokens[:stop]."""
        routes = [namespaces]
        if OPERATOR in self.root.children and namespaces[0] == OPERATOR:
            # The longest match may lead away from a snapshot that a shorter one has.
            routes += [namespaces[:1], namespaces[1:]]
        found: list[Snapshot] = []
        for route in filter(None, routes):
            node, node_tokens, end_tokens = self.match_through(route, tokens, stop, self.root, 0)
            if node_tokens < len(node.tokens):
                node, end_tokens = _parent(node), end_tokens - node_tokens
            found += islice(self.snapshots_above(node, end_tokens, namespaces, tokens, stop), 1)
        return max(found, key=lambda snapshot: snapshot.position, default=None)

    def snapshots_above(
        self, end: Node, edge: int, namespaces: tuple[Namespace, ...], tokens: Tokens, stop: int
    ) -> Iterator[Snapshot]:
        """The snapshots of tokens[:stop] on the path to `end`, which ends at `edge`. Last first."""
        for node in (*end.path(), self.root):
            siblings = (node.children.get(namespace) for namespace in dict.fromkeys(namespaces))
            if indexes := [each.snapshots for each in siblings if each and each.snapshots]:
                ahead = tokens[edge : min(edge + self.page_tokens - 1, stop)].tobytes()
                for size in range(len(ahead), -1, -TOKEN_BYTES):
                    yield from (each[ahead[:size]] for each in indexes if ahead[:size] in each)
            edge -= len(node.tokens)

    def add_snapshot(self, snapshot: Snapshot) -> None:
        siblings = _parent(snapshot).children.setdefault(snapshot.namespace, Siblings())
        siblings.snapshots[snapshot.tokens.tobytes()] = snapshot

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
        head = Node(
            parent, node.namespace, node.tokens[:cut], node.pages[:pages], node.hashes[:pages]
        )
        head.holds, head.leases, head.pins = node.holds, node.leases, node.pins
        head.state, head.session, head.note = node.state, node.session, node.note
        head.rested_at, head.rested_tick = node.rested_at, node.rested_tick
        head.is_stale = node.is_stale
        parent.children[node.namespace].by_key[self._key(head)] = head
        del node.tokens[:cut], node.pages[:pages], node.hashes[:pages]
        node.parent = head
        self._link(node)
        return head

    def absorb_parent(self, node: Node) -> None:
        """Undo a split: `node` takes over the pages of a parent that has no other child."""
        parent = _parent(node)
        node.tokens[:0], node.pages[:0] = parent.tokens, parent.pages
        node.hashes[:0] = parent.hashes
        node.parent = _parent(parent)
        node.parent.children[node.namespace].by_key[self._key(node)] = node

    def add_leaf(
        self,
        parent: Node,
        namespace: Namespace,
        tokens: Tokens,
        pages: list[int],
        hashes: list[int],
    ) -> Node:
        leaf = Node(parent, namespace, tokens, pages, hashes)
        self._link(leaf)
        return leaf

    def trim(self, leaf: Node, pages: int) -> list[int]:
        """Cut up to `pages` off the leaf's end and return them. An emptied leaf leaves the tree."""
        if leaf.children:
            raise ValueError("only a leaf can be trimmed")
        keep = max(len(leaf.pages) - pages, 0)
        if keep == 0 and not leaf.detached:
            self.detach(leaf)
        cut = leaf.pages[keep:]
        del leaf.pages[keep:], leaf.hashes[keep:], leaf.tokens[keep * self.page_tokens :]
        return cut

    def detach(self, leaf: Node) -> None:
        """Hide a leaf from every match. It still knows its parent."""
        children = _parent(leaf).children
        if isinstance(leaf, Snapshot):
            del children[leaf.namespace].snapshots[leaf.tokens.tobytes()]
        else:
            children[leaf.namespace].remove(self._key(leaf))
        if not children[leaf.namespace]:
            del children[leaf.namespace]
        leaf.detached = True

    def nodes(self, tenant_id: str | None = None) -> Iterator[Node]:
        """Every node but the root, or all of one tenant's, parents first."""
        stack = [self.root]
        while stack:
            for namespace, siblings in stack.pop().children.items():
                wanted = tenant_id is None or tenant_id == namespace.tenant_id
                if wanted:
                    yield from siblings
                if wanted or namespace == OPERATOR:
                    stack.extend(siblings.by_key.values())

    def nodes_below(self, parent: Node, namespace: Namespace) -> Iterator[Node]:
        """The nodes of `namespace` that continue `parent`, parents first."""
        stack = [parent]
        while stack:
            if siblings := stack.pop().children.get(namespace):
                yield from siblings
                stack.extend(siblings.by_key.values())

    def _key(self, node: Node) -> bytes:
        return node.tokens[: self.page_tokens].tobytes()

    def _link(self, node: Node) -> None:
        _parent(node).children.setdefault(node.namespace, Siblings()).add(self._key(node), node)


def _parent(node: Node) -> Node:
    if node.parent is None:
        raise ValueError("the root has no parent")
    return node.parent
