"""The prefix cache: who holds which pages, and what a request may reuse.

Every page is in one of three states, which add up to the pool: free, idle (in the tree and
evictable) or held (by a request, in the tree or still private to it).
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from kvgrove_radix.allocator import PageAllocator
from kvgrove_radix.node import Namespace, Node
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.tokens import Tokens
from kvgrove_radix.tree import Match, RadixTree


class PageCopy(NamedTuple):
    """Start the page `target` with the first `tokens` of `source`.

    The source is not held, and may even be the target. So copies must run in the order they were
    issued, and before any KV that is written after they were issued.
    """

    source: int
    target: int
    tokens: int


@dataclass(slots=True, eq=False)
class Handle:
    """A request's pages. Only the cache changes it.

    pages:  |--- the path from the root to `node` ---|--- private ---|
    tokens: |------------ tree_tokens -----------|

    If the path ends inside a page, this handle alone holds that page and goes on filling it.
    Others copy the part that is published, which never changes.
    """

    namespace: Namespace
    node: Node
    tree_tokens: int
    pages: list[int]
    matched_tokens: int  # reusable at acquisition, once `copy` has run
    copy: PageCopy | None = None


class PrefixCache:
    shares_prefixes = True

    def __init__(self, capacity_pages: int, page_tokens: int, policy: EvictionPolicy) -> None:
        self.page_tokens = page_tokens
        self.policy = policy
        self.tree = RadixTree(page_tokens)
        self.allocator = PageAllocator(capacity_pages)
        self.idle_pages = 0
        self.idle_pages_by_tenant: Counter[str] = Counter()

    @property
    def available_pages(self) -> int:
        return self.allocator.free_pages + self.idle_pages

    @property
    def held_pages(self) -> int:
        return self.allocator.capacity_pages - self.available_pages

    def lookup(self, namespace: Namespace, tokens: Tokens) -> int:
        """How many tokens `acquire` would reuse. Changes nothing."""
        return self._match(namespace, tokens).end_tokens

    def acquire(self, namespace: Namespace, tokens: Tokens, spare_pages: int = 0) -> Handle | None:
        """Hold the longest cached prefix, and take private pages for the rest of `tokens`.

        Returns None, having changed nothing, unless `spare_pages` would still be available.
        """
        match = self._match(namespace, tokens)
        shared_pages, copied_tokens = divmod(match.end_tokens, self.page_tokens)
        pages_in_node = match.node_tokens // self.page_tokens
        new_pages = self._pages_for(len(tokens)) - shared_pages
        idle_on_path = sum(
            pages_in_node if node is match.node else len(node.pages)
            for node in match.node.path()
            if not node.holds
        )
        if new_pages + idle_on_path + spare_pages > self.available_pages:
            return None

        source = match.node.pages[pages_in_node] if copied_tokens else None
        handle = Handle(namespace, self.tree.root, 0, [], match.end_tokens)
        handle.pages = self._descend(handle, match)
        handle.pages += self._allocate(namespace, new_pages)
        if source is not None:
            handle.copy = PageCopy(source, handle.pages[shared_pages], copied_tokens)
        return handle

    def grow(self, handle: Handle, total_tokens: int) -> bool:
        """Give the handle room for `total_tokens`. Returns False if the pool is all held."""
        new_pages = self._pages_for(total_tokens) - len(handle.pages)
        if new_pages > self.available_pages:
            return False
        if new_pages > 0:
            handle.pages += self._allocate(handle.namespace, new_pages)
        return True

    def publish(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        """Offer the KV of tokens[:computed_tokens] for reuse.

        Where the tree has an equal page already, `handle.pages` is pointed at it and the handle's
        own is freed, so no step in flight may name the handle's pages.
        """
        if computed_tokens <= handle.tree_tokens:
            return
        self._take_back_open_page(handle)
        first = handle.tree_tokens // self.page_tokens
        match = self.tree.match(
            handle.namespace, tokens, computed_tokens, handle.node, handle.tree_tokens
        )
        equal_pages = self._descend(handle, match)
        own = slice(first, first + len(equal_pages))
        self.allocator.free(handle.pages[own])
        handle.pages[own] = equal_pages

        # What is left of the match lies inside the first page of a node off the handle's path.
        last_page_is_idle = not match.node.holds and len(match.node.pages) == 1
        if match.end_tokens == computed_tokens:
            if last_page_is_idle:
                self.policy.on_hit(match.node)
                self.policy.on_idle(match.node)
            return
        if last_page_is_idle and len(match.node.tokens) == match.end_tokens - handle.tree_tokens:
            self._evict(match.node, 1)  # the handle's page says the same and more
        self._append(handle, tokens, computed_tokens)

    def release(self, handle: Handle) -> None:
        """Let go of the path and free the private pages. The handle is empty afterwards."""
        self.allocator.free(handle.pages[self._pages_for(handle.tree_tokens) :])
        for node in handle.node.path():
            # Otherwise a path that grows turn by turn would get slower to match with each.
            while node.continues_parent():
                self.tree.absorb_parent(node)
            node.holds -= 1
            if not node.holds:
                self._count_idle(node, len(node.pages))
                self.policy.on_idle(node)
        handle.node, handle.tree_tokens, handle.pages = self.tree.root, 0, []

    def _match(self, namespace: Namespace, tokens: Tokens) -> Match:
        # The last token is always computed: its logits are what the request came for.
        return self.tree.match(namespace, tokens, len(tokens) - 1, self.tree.root, 0)

    def _descend(self, handle: Handle, match: Match) -> list[int]:
        """Extend the handle's path over the whole pages of a match below it, and return them."""
        pages_in_node = match.node_tokens // self.page_tokens
        splits_idle_node = not match.node.holds and 0 < pages_in_node < len(match.node.pages)
        end = self.tree.split(match.node, pages_in_node)
        if splits_idle_node:
            self.policy.on_split(end, match.node)
        runs = []
        for node in end.path():
            if node is handle.node:
                break
            if not node.holds:
                self._count_idle(node, -len(node.pages))
                self.policy.on_hit(node)
            node.holds += 1
            runs.append(node.pages)
        pages = [page for run in reversed(runs) for page in run]
        handle.node = end
        handle.tree_tokens += len(pages) * self.page_tokens
        return pages

    def _take_back_open_page(self, handle: Handle) -> None:
        """Make a partly published page private again, so that the path ends on a page edge."""
        if open_tokens := handle.tree_tokens % self.page_tokens:
            leaf = handle.node
            self.tree.trim(leaf, 1)
            handle.tree_tokens -= open_tokens
            if not leaf.pages and leaf.parent is not None:
                handle.node = leaf.parent

    def _append(self, handle: Handle, tokens: Tokens, stop: int) -> None:
        node, start = handle.node, handle.tree_tokens
        pages = handle.pages[start // self.page_tokens : self._pages_for(stop)]
        if node.holds == 1 and not node.children:
            node.tokens += tokens[start:stop]
            node.pages += pages
        else:
            handle.node = self.tree.add_leaf(node, handle.namespace, tokens[start:stop], pages)
            handle.node.holds = 1
        handle.tree_tokens = stop

    def _allocate(self, namespace: Namespace, count: int) -> list[int]:
        while (missing := count - self.allocator.free_pages) > 0:
            self._evict(self.policy.victim(namespace), missing)
        return self.allocator.allocate(namespace.tenant_id, count)

    def _evict(self, leaf: Node, pages: int) -> None:
        if leaf.holds:
            raise ValueError("a held node cannot be evicted")
        cut = self.tree.trim(leaf, pages)
        self._count_idle(leaf, -len(cut))
        self.allocator.free(cut)
        if not leaf.pages:
            self.policy.on_remove(leaf)

    def _count_idle(self, node: Node, change: int) -> None:
        tenant_id = node.namespace.tenant_id
        self.idle_pages += change
        self.idle_pages_by_tenant[tenant_id] += change
        if not self.idle_pages_by_tenant[tenant_id]:
            del self.idle_pages_by_tenant[tenant_id]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


class NoPrefixCache(PrefixCache):
    """Caching turned off: nothing is published, so nothing ever matches."""

    shares_prefixes = False

    def publish(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        pass
