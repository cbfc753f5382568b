"""Recounts a cache from its tree, handles and leases, and compares with its running totals."""

from collections import Counter

from kvgrove_radix.tree.node import OPERATOR, PrivateNamespace, Snapshot, State, Worth


def check_cache(cache, handles):
    size, pool = cache.page_tokens, cache.pool
    attached = list(cache.tree.nodes())
    holds = Counter(node for handle in handles for node in handle.node.path())
    nodes = [*attached, *(node for node in holds if node.detached)]
    leases, pins = _claims(cache, attached)
    owners, by_state, pinned = {}, Counter(), Counter()
    for node in attached:
        assert not node.detached
        siblings = node.parent.children[node.namespace]
        index = siblings.snapshots if isinstance(node, Snapshot) else siblings.by_key
        assert index[node.tokens[:size].tobytes()] is node
        if isinstance(node.namespace, PrivateNamespace):
            assert node.parent.namespace.tenant_id in (node.namespace.tenant_id, OPERATOR.tenant_id)
        else:
            assert node.parent.namespace in (node.namespace, OPERATOR)
        if isinstance(node, Snapshot):
            assert node.position == sum(len(each.tokens) for each in node.path())
            assert len(node.tokens) == node.position % size
            assert len(node.pages) == cache.size.snapshot_pages(node.position)
            assert (node.children, node.holds) == ({}, 0)
            continue
        previous = node.parent.hashes[-1] if node.parent.hashes else 0
        hashes = cache._hasher.chain(node.namespace, node.tokens, 0, len(node.tokens), previous)
        assert node.hashes == list(hashes)
    for node in nodes:
        tenant_id = node.namespace.tenant_id
        assert node.pages
        assert isinstance(node, Snapshot) or len(node.pages) == -(-len(node.tokens) // size)
        assert (node.holds, node.leases, node.pins) == (holds[node], leases[node], pins[node])
        claims = [(node.holds, State.HELD), (node.pins, State.PINNED), (node.leases, State.LEASED)]
        assert node.state is next((state for count, state in claims if count), State.IDLE)
        if len(node.tokens) % size:
            assert not node.children, "only a leaf may end inside a page"
            assert node.holds <= 1, "only its writer may hold an open page"
        assert node.session is None or (node.session.listed and node in node.session.nodes)
        by_state[tenant_id, node.state] += len(node.pages)
        pinned[tenant_id] += len(node.pages) if node.pins else 0
        for page in node.pages:
            assert page not in owners
            owners[page] = tenant_id

    for handle in handles:
        path = list(handle.node.path())[::-1]
        path_pages = [page for node in path for page in node.pages]
        assert handle.pages[: len(path_pages)] == path_pages
        assert handle.tree_tokens == sum(len(node.tokens) for node in path)
        readable = (OPERATOR, handle.request.namespace, handle.request.group.namespace)
        assert all(node.namespace in readable for node in path)
        for page in [*handle.pages[len(path_pages) :], *_state_pages(handle.state)]:
            assert page not in owners
            owners[page] = handle.request.namespace.tenant_id

    used = Counter(owners.values())
    assert pool.allocator.free_pages == pool.allocator.capacity_pages - len(owners)
    assert set(used) <= set(cache.accounts.by_tenant)
    assert cache.accounts.handles == len(handles)
    for tenant_id, account in cache.accounts.by_tenant.items():
        assert (account.used_pages, account.pinned_pages) == (used[tenant_id], pinned[tenant_id])
        assert account.idle_pages == by_state[tenant_id, State.IDLE]
        assert account.stale_pages == sum(len(node.pages) for node in account.idle if node.is_stale)
        assert account.leased_pages == by_state[tenant_id, State.LEASED]
        assert account.resting_pinned_pages == by_state[tenant_id, State.PINNED]
        _check_snapshots(cache, account, attached)
        for queue, pages in (
            (account.idle, account.idle_pages),
            (account.leased, account.leased_pages),
        ):
            assert sum(len(node.pages) for node in queue) == pages
            places = {node: place for place, node in enumerate(queue)}
            assert all(places.get(node.parent, place) >= place for node, place in places.items())
    cache.accounts.refresh()
    spare_pages = sum(account.spare_pages for account in cache.accounts.by_tenant.values())
    assert cache.accounts.totals.spare_pages == spare_pages


def _state_pages(state):
    if state is None:
        return []
    return [*state.recurrent, *state.window, *(page for each in state.taken for page in each.pages)]


def _check_snapshots(cache, account, attached):
    own = [node for node in attached if node.namespace.tenant_id == account.tenant_id]
    snapshots = [node for node in own if isinstance(node, Snapshot)]
    assert account.snapshots == len(snapshots)
    assert account.snapshot_pages == sum(len(each.pages) for each in snapshots)
    leaves = [node for node in account.idle if not node.children and cache.pool.needs_snapshots]
    for worth, queue in enumerate(account.expendable):
        assert set(queue) == {n for n in leaves if getattr(n, "worth", Worth.OPTIONAL) == worth}


def _claims(cache, attached):
    leases, pins, ends, parts = Counter(), Counter(), set(), set()
    for node in [cache.tree.root, *attached]:
        for lease in (node.ends or {}).values():
            assert lease.node is node
            if lease.is_part:
                parts.add(lease)
            elif lease.group is None:
                ends.add(lease)
            else:
                assert lease.group.open_requests
            (pins if lease.pinned else leases).update(node.path())
        if node.parent is not None and node.parent.namespace == OPERATOR != node.namespace:
            pins.update(node.parent.path())
    named = {lease for pins in cache.leases.pins.values() for lease in pins.values()}
    assert ends == named | set(cache.pool.lease_deadlines.by_item)
    assert parts == {part for lease in ends for part in lease.parts}
    for sessions in cache.leases.sessions.values():
        for session in sessions.values():
            assert ends.issuperset(session.branches)
            assert all(node.session is session and not node.detached for node in session.nodes)
    return leases, pins
