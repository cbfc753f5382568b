"""Recounts a cache from its tree and handles, and compares with its running totals."""

from collections import Counter


def check_cache(cache, handles):
    size = cache.page_tokens
    holds = Counter(node for handle in handles for node in handle.node.path())
    owners, idle = {}, Counter()
    for node in cache.tree.nodes():
        assert node.pages
        assert len(node.pages) == -(-len(node.tokens) // size)
        assert node.holds == holds[node]
        assert node.parent.children[node.namespace].by_key[node.tokens[:size].tobytes()] is node
        if len(node.tokens) % size:
            assert not node.children, "only a leaf may end inside a page"
            assert node.holds <= 1, "only its writer may hold an open page"
        if not node.holds:
            idle[node.namespace.tenant_id] += len(node.pages)
        for page in node.pages:
            assert page not in owners
            owners[page] = node.namespace.tenant_id

    for handle in handles:
        path = list(handle.node.path())[::-1]
        path_pages = [page for node in path for page in node.pages]
        assert handle.pages[: len(path_pages)] == path_pages
        assert handle.tree_tokens == sum(len(node.tokens) for node in path)
        assert all(node.namespace == handle.namespace for node in path)
        for page in handle.pages[len(path_pages) :]:
            assert page not in owners
            owners[page] = handle.namespace.tenant_id

    assert cache.allocator.free_pages == cache.allocator.capacity_pages - len(owners)
    assert dict(cache.allocator.pages_by_tenant) == Counter(owners.values())
    assert dict(cache.idle_pages_by_tenant) == idle
    assert cache.idle_pages == idle.total()
