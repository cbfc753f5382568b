"""The prefix cache: what a request may reuse, and the pages that it holds.

A request goes `open`, then `acquire`, `grow`, `publish` and `release` (again after a preemption),
then `close`. Every page is free, cached (in the tree, and not held) or held by a request, in the
tree or still private to it.
"""

from itertools import count

from kvgrove_radix.accounting.accounts import PageAccount, Shortage
from kvgrove_radix.accounting.leases import Leases
from kvgrove_radix.accounting.needs import Demand, Need, demand_of, shortage_of
from kvgrove_radix.accounting.pool import PagePool
from kvgrove_radix.accounting.requests import CacheRequest, Handle, PageCopy
from kvgrove_radix.policies import POLICIES
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.hashes import PageHasher
from kvgrove_radix.tree.misses import Misses
from kvgrove_radix.tree.node import OPERATOR, ChoiceGroup, Namespace, Node, PrivateNamespace, State
from kvgrove_radix.tree.radix_tree import Match
from kvgrove_radix.tree.removals import Loss
from kvgrove_radix.tree.segments import SegmentIndex
from kvgrove_radix.tree.tokens import Tokens


class PrefixCache:
    """The radix tree and its pages, as the scheduler uses them."""

    shares_prefixes = True
    # The last token is always computed: its logits are what the request came for.
    recomputed_tokens = 1

    def __init__(
        self, capacity_pages: int, page_tokens: int, rules: Rules, hash_key: bytes = b""
    ) -> None:
        self.page_tokens = page_tokens
        self.pool = pool = PagePool(capacity_pages, page_tokens)
        self.tree, self.accounts = pool.tree, pool.accounts
        self.leases = Leases(pool)
        self._hasher = PageHasher(hash_key, page_tokens)
        self.segments = SegmentIndex(pool, self._hasher)
        self._groups: dict[tuple[Namespace, str], ChoiceGroup] = {}  # those that have an id
        self._group_numbers = count()
        self.configure(rules)

    def configure(self, rules: Rules, policy: type[EvictionPolicy] | None = None) -> None:
        """Apply rules at once. `policy` stands in for the one that they name."""
        self.pool.configure(rules, policy or POLICIES[rules.policy])
        self.leases.enforce_pin_limits()
        for account in self.accounts.by_tenant.values():
            self.leases.enforce_cap(account)
            self.pool.trim_to_limit(account)
        self.pool.trim_remainder()

    def advance(self, now_seconds: float) -> None:
        """Let time pass, and end what has expired."""
        clock = self.pool.clock
        # An idle age counts from the end of a lease, however much later this call comes.
        while (deadline := self.pool.lease_deadlines.earliest) < now_seconds:
            clock.seconds = max(clock.seconds, deadline)
            self.leases.expire()
        clock.seconds = now_seconds
        self.leases.expire()
        self.pool.expire_idle()

    def purge(self, tenant_id: str | None) -> int:
        """Remove all that is not pinned, of one tenant or of all, and return its pages.

        Sessions end, and requests that are open store nothing more. They keep the private nodes
        that continue nothing else, which no other request can read.
        """
        pages = 0
        root = self.tree.root
        private = [each for each in root.children if isinstance(each, PrivateNamespace)]
        spared = {node for each in private for node in self.tree.nodes_below(root, each)}
        # A published prefix can go only after the entries that continue it.
        for each in (None, OPERATOR.tenant_id) if tenant_id is None else (tenant_id,):
            nodes = [node for node in self.tree.nodes(each) if not node.pins and node not in spared]
            pages += self.pool.remove(nodes, "purged")
        for each in self.accounts.by_tenant if tenant_id is None else (tenant_id,):
            if account := self.accounts.by_tenant.get(each):
                account.purges += 1
            for session in list(self.leases.sessions.get(each, {}).values()):
                self.leases.close(session, "purged")
        return pages

    def forget(self, tenant_id: str) -> int:
        """Purge a tenant that has been deleted, with its pins and its account."""
        for name in list(self.leases.pins.get(tenant_id, ())):
            self.leases.unpin(tenant_id, name)
        pages = self.purge(tenant_id)
        if account := self.accounts.by_tenant.get(tenant_id):
            account.forgotten = True
            self._drop_if_forgotten(account)
        return pages

    # Looking, which changes nothing

    def lookup(self, namespace: Namespace, tokens: Tokens) -> int:
        """How many tokens `acquire` would reuse."""
        return self._match(namespace, tokens).end_tokens

    def reusable_tokens(self, request: CacheRequest, tokens: Tokens) -> int:
        """As `lookup`, for a request that is open and so may have private nodes too."""
        return self._match_for(request, tokens).end_tokens

    def page_hashes(self, namespace: Namespace, tokens: Tokens) -> tuple[list[int], int]:
        """The hashes of the tokens' whole pages, and how many of them are pinned or published."""
        hashes: list[int] = []
        fixed_pages = 0
        match = self.tree.match(namespace, tokens, len(tokens), self.tree.root, 0)
        for node, pages in reversed(self._whole_pages(match)):
            hashes += node.hashes[:pages]
            if node.pins or node.namespace == OPERATOR:
                fixed_pages += pages
        start, stop = len(hashes) * self.page_tokens, len(tokens) - len(tokens) % self.page_tokens
        hashes += self._hasher.chain(namespace, tokens, start, stop, hashes[-1] if hashes else 0)
        return hashes, fixed_pages

    def shortage(self, request: CacheRequest, tokens: Tokens) -> Shortage | None:
        """What would keep `acquire` from them, if it had to leave room."""
        need = self._need(request, self._match_for(request, tokens), len(tokens))
        return shortage_of(self.pool, request, need, leaves_room=True)

    def demand(
        self, request: CacheRequest, tokens: Tokens, *, overrides_shares: bool
    ) -> Demand | None:
        """What other tenants' running requests would have to give up for `acquire`, if anything."""
        account, pool = request.account, self.pool
        if pool.has_room(account, self.request_pages(len(tokens)) + self.accounts.handles):
            return None
        need = self._need(request, self._match_for(request, tokens), len(tokens))
        return demand_of(pool, request, need, overrides_shares)

    def room_tokens(self, namespace: Namespace, tokens: Tokens, granted_pages: int = 0) -> int:
        """How long a request that begins with `tokens` could get, if no other were running."""
        account = self.accounts[namespace.tenant_id]
        free_of_charge = unpinned_published = 0
        for node, pages in self._whole_pages(self._match(namespace, tokens)):
            is_own = self.pool.account_of(node) is account
            if node.pins or not is_own:
                free_of_charge += pages
            if not (node.pins or is_own):
                unpinned_published += pages
        ceiling_pages = self.accounts.ceiling_pages(account, granted_pages, unpinned_published)
        charged_pages = self.request_pages(len(tokens)) - free_of_charge
        if ceiling_pages < charged_pages and self.pool.policy.keeps_shares:
            level = (account.pinned_pages + charged_pages) / account.share.weight
            taken_pages = unpinned_published - self.leases.lent_pinned_pages(account, level)
            ceiling_pages = self.accounts.ceiling_pages(account, granted_pages, taken_pages)
        return self._longest_tokens(ceiling_pages + free_of_charge)

    def filled_pages(self, tokens: int) -> float:
        """As `request_pages`, but the last KV page counts only as far as it is filled."""
        return self.request_pages(tokens) - (-tokens % self.page_tokens) / self.page_tokens

    def request_pages(self, tokens: int) -> int:
        """The most pages that a running request of this length holds."""
        return self._pages_for(tokens)

    def loss(self, handle: Handle, tokens: Tokens) -> Loss | None:
        """What a request that has just been acquired would have found, but for removals."""
        namespace, previous = handle.request.namespace, last_hash(handle.node)
        return self._misses(namespace, tokens).loss(handle.matched_tokens, previous)

    # A request's way

    def open(
        self,
        namespace: Namespace,
        longest_tokens: int = 0,
        session_id: str = "",
        *,
        stores: bool = True,
        group_id: str = "",
        snapshots: tuple[int, ...] = (),
        counts_in_session: bool = True,
    ) -> CacheRequest:
        """Open a request, which the caller has found to be within its tenant's limit.

        The choices of one prompt each open a request, with the same `group_id`. `snapshots` are the
        positions, rising, at which a model with state is to keep one. Without `counts_in_session`,
        it keeps its pages with the session's, but is not one of the session's requests.
        """
        account = self.accounts[namespace.tenant_id]
        account.open_requests += 1
        session = self.leases.join(account, session_id) if session_id else None
        if session is not None and counts_in_session:
            session.requests += 1
        limit_pages = max(account.limit_pages, self.request_pages(longest_tokens))
        stores = stores and self.shares_prefixes and not account.forgotten
        if (group := self._groups.get((namespace, group_id))) is None:
            private = PrivateNamespace.numbered(namespace.tenant_id, next(self._group_numbers))
            group = ChoiceGroup(group_id, private)
            if group_id:
                self._groups[namespace, group_id] = group
        group.open_requests += 1
        return CacheRequest(
            namespace, account, session, limit_pages, stores, account.purges, group, snapshots
        )

    def acquire(
        self,
        request: CacheRequest,
        tokens: Tokens,
        *,
        leaves_room: bool = False,
        borrows: bool = True,
        overrides_shares: bool = False,
    ) -> Handle | Shortage:
        """Hold the longest cached prefix, and take private pages for the rest of `tokens`.

        A shortage changes nothing, except that pins over their share may have become shorter.
        With `leaves_room`, running requests keep a page each to grow. Without `borrows`, the
        tenant's running requests must stay inside its reserve. With `overrides_shares`, there is
        no `Shortage.SHARE`.
        """
        account = request.account
        match = self._match_for(request, tokens)
        need = self._need(request, match, len(tokens))
        fixed_pages = account.fixed_pages + need.own_path_pages + need.new_pages
        if not borrows and fixed_pages > account.floor_pages:
            return Shortage.POOL
        if not self.pool.has_room(account, need.new_pages):
            self.leases.yield_pins(account, fixed_pages, need.new_pages)
        if shortage := shortage_of(self.pool, request, need, leaves_room, overrides_shares):
            return shortage
        if request.group.purges is None:
            request.group.purges = account.purges
        return self._start(request, match, tokens)

    def grow(
        self, handle: Handle, total_tokens: int, *, overrides_shares: bool = False
    ) -> Shortage | None:
        """Give the handle room for `total_tokens`."""
        if (new_pages := self._pages_for(total_tokens) - len(handle.pages)) <= 0:
            return None
        pages = self._more_pages(handle.request, new_pages, overrides_shares)
        if isinstance(pages, Shortage):
            return pages
        handle.pages += pages
        return None

    def publish(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        """Offer the KV of tokens[:computed_tokens] for reuse.

        A request that stores nothing offers it to the other choices of its prompt alone.
        Where the tree has an equal page already, `handle.pages` is pointed at it and the handle's
        own is freed, so no step in flight may name the handle's pages.
        """
        if handle.request.stores or handle.request.group.id:
            self._store(handle, tokens, computed_tokens)

    def seal(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        """As `publish`, when the request has ended. It can only lease and release afterwards."""
        self.publish(handle, tokens, computed_tokens)

    def set_aside(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        """As `seal`, before a preemption: also a request that stores nothing finds it again."""
        self._store(handle, tokens, computed_tokens)

    def _store(self, handle: Handle, tokens: Tokens, computed_tokens: int) -> None:
        request, namespaces = handle.request, handle.request.namespaces
        if computed_tokens <= handle.tree_tokens or handle.node.detached:
            return
        self._take_back_open_page(handle)
        if not handle.node.children:
            self._append(handle, tokens, computed_tokens)
            return
        first = handle.tree_tokens // self.page_tokens
        match = self.tree.match_through(
            namespaces, tokens, computed_tokens, handle.node, handle.tree_tokens
        )
        equal_pages = self._descend(handle, match)
        own = slice(first, first + len(equal_pages))
        self.pool.free(request.account, handle.pages[own])
        handle.pages[own] = equal_pages

        # What is left of the match lies inside the first page of a node off the handle's path.
        last = match.node
        last_page_is_idle = (
            last.state is State.IDLE and len(last.pages) == 1 and last.namespace == namespaces[-1]
        )
        if match.end_tokens == computed_tokens:
            if last_page_is_idle:
                self.pool.mark_user(last, request.session)
                self.pool.touch(last)
            return
        if last_page_is_idle and len(last.tokens) == match.end_tokens - handle.tree_tokens:
            self.pool.cut(last, 1, None)  # the handle's page says the same and more
        self._append(handle, tokens, computed_tokens)

    def release(self, handle: Handle) -> None:
        """Let go of the path and free the private pages. The handle is empty afterwards."""
        self.pool.policy.on_release(handle)
        pool, account = self.pool, handle.request.account
        self._let_go(handle)
        for node in handle.node.path():
            # Otherwise a path that grows turn by turn would get slower to match with each.
            while node.continues_parent():
                assert node.parent is not None
                pool.mark_user(node.parent, None)
                self.tree.absorb_parent(node)
            node.holds -= 1
            if node.detached and not node.holds:
                pool.cut(node, len(node.pages), None)
            else:
                pool.settle(node)
        handle.node, handle.tree_tokens, handle.pages = self.tree.root, 0, []
        account.handles -= 1
        self.accounts.handles -= 1
        pool.trim_to_limit(account)
        if not pool.policy.lends:
            pool.trim_remainder()

    def close(self, request: CacheRequest) -> None:
        """End a request, once it has released its handle."""
        request.account.open_requests -= 1
        request.group.open_requests -= 1
        if not request.group.open_requests:
            self._dissolve(request.group, request.namespace)
        if request.session is not None:
            self.leases.leave(request.session)
        self._drop_if_forgotten(request.account)

    def _dissolve(self, group: ChoiceGroup, namespace: Namespace) -> None:
        self._groups.pop((namespace, group.id), None)
        self.leases.drop_prompt(group)
        for parent in group.parents:
            self.pool.remove(self.tree.nodes_below(parent, group.namespace), None)

    def _drop_if_forgotten(self, account: PageAccount) -> None:
        if account.forgotten and not account.open_requests:
            self.accounts.refresh()
            del self.accounts.by_tenant[account.tenant_id]
            self.leases.sessions.pop(account.tenant_id, None)
            self.leases.pins.pop(account.tenant_id, None)
            self.leases.shortened_pins.pop(account.tenant_id, None)

    def _match(self, namespace: Namespace, tokens: Tokens) -> Match:
        return self._match_through((OPERATOR, namespace), tokens)

    def _match_for(self, request: CacheRequest, tokens: Tokens) -> Match:
        return self._match_through(request.namespaces, tokens)

    def _match_through(self, namespaces: tuple[Namespace, ...], tokens: Tokens) -> Match:
        """What a request can start from."""
        stop = len(tokens) - self.recomputed_tokens
        return self.tree.match_through(namespaces, tokens, stop, self.tree.root, 0)

    def _need(self, request: CacheRequest, match: Match, tokens: int) -> Need:
        new_pages = self._pages_for(tokens) - match.end_tokens // self.page_tokens
        own_path_pages = published_path_pages = 0
        for node, pages in self._whole_pages(match):
            if node.holds or node.pins:
                break
            if node.namespace.tenant_id == request.account.tenant_id:
                own_path_pages += pages
            else:
                published_path_pages += pages
        return Need(new_pages, own_path_pages, published_path_pages)

    def _start(self, request: CacheRequest, match: Match, tokens: Tokens) -> Handle:
        """Hold a match and allocate the rest. The caller has found no shortage."""
        shared_pages, copied_tokens = divmod(match.end_tokens, self.page_tokens)
        source = match.node.pages[match.node_tokens // self.page_tokens] if copied_tokens else None
        handle = self._hold(request, match, tokens)
        new_pages = self._pages_for(len(tokens)) - shared_pages
        handle.pages += self.pool.allocate(request.account, new_pages, request.limit_pages)
        if source is not None:
            handle.copy = PageCopy(source, handle.pages[shared_pages], copied_tokens)
        return handle

    def _more_pages(
        self, request: CacheRequest, count: int, overrides_shares: bool
    ) -> list[int] | Shortage:
        """Pages that a running request needs to go on."""
        account = request.account
        if not self.pool.has_room(account, count):
            self.leases.yield_pins(account, account.fixed_pages + count, count)
            # A tenant's only request must be able to finish, however small the tenant's share.
            overrides_shares = overrides_shares or account.handles == 1
            if shortage := shortage_of(self.pool, request, Need(count), False, overrides_shares):
                return shortage
        return self.pool.allocate(account, count, request.limit_pages)

    def _let_go(self, handle: Handle) -> None:
        """Free what is private to a handle, which still holds its path."""
        self.pool.free(handle.request.account, handle.pages[self._pages_for(handle.tree_tokens) :])

    def _hold(self, request: CacheRequest, match: Match, tokens: Tokens) -> Handle:
        self.pool.clock.ticks += self._pages_for(len(tokens))
        handle = Handle(request, self.tree.root, 0, [], len(tokens), match.end_tokens)
        request.account.handles += 1
        self.accounts.handles += 1
        handle.pages = self._descend(handle, match)
        missed_hashes = self._hasher.chain(
            request.namespace, tokens, handle.tree_tokens, len(tokens), last_hash(handle.node)
        )
        self.pool.policy.on_acquire(handle, missed_hashes)
        return handle

    def _whole_pages(self, match: Match) -> list[tuple[Node, int]]:
        """The nodes of a match from its end up, each with how many of its pages are shared."""
        last_pages = match.node_tokens // self.page_tokens
        return [
            (node, last_pages if node is match.node else len(node.pages))
            for node in match.node.path()
        ]

    def _descend(self, handle: Handle, match: Match) -> list[int]:
        """Extend the handle's path over the whole pages of a match below it, and return them."""
        end = self.pool.split(match.node, match.node_tokens // self.page_tokens)
        runs = []
        for node in end.path():
            if node is handle.node:
                break
            node.holds += 1
            self.pool.settle(node)
            self.pool.mark_user(node, handle.request.session)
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
                self.pool.after_detaching(leaf)
                handle.node = leaf.parent

    def _append(self, handle: Handle, tokens: Tokens, stop: int) -> None:
        node, start, namespace = handle.node, handle.tree_tokens, handle.request.namespaces[-1]
        session = handle.request.session
        user = session if session is not None and session.listed else None
        pages = handle.pages[start // self.page_tokens : self._pages_for(stop)]
        hashes = list(self._hasher.chain(namespace, tokens, start, stop, last_hash(node)))
        for page, page_hash in zip(pages, hashes, strict=True):
            self.pool.page_hashes[page] = page_hash
        is_alone = node.holds == 1 and not (node.children or node.leases or node.pins)
        if is_alone and (node.namespace, node.session) == (namespace, user):
            node.tokens += tokens[start:stop]
            node.pages += pages
            node.hashes += hashes
        else:
            leaf = self.tree.add_leaf(node, namespace, tokens[start:stop], pages, hashes)
            leaf.holds, handle.node = 1, leaf
            self._adopt(handle.request, node, leaf)
        handle.tree_tokens = stop

    def _adopt(self, request: CacheRequest, parent: Node, leaf: Node) -> None:
        """Record whose a new leaf is, and that it continues another namespace if it does."""
        if request.session is not None and request.session.listed:
            leaf.session = request.session
            request.session.nodes[leaf] = None
        if parent.namespace == OPERATOR != leaf.namespace:
            self.pool.add_pins(parent, 1)
        if parent.namespace != leaf.namespace == request.group.namespace:
            request.group.parents[parent] = None

    def _misses(self, namespace: Namespace, tokens: Tokens) -> Misses:
        stop = len(tokens) - self.recomputed_tokens
        return Misses(self.pool.removals, self._hasher, self.page_tokens, namespace, tokens, stop)

    def _longest_tokens(self, pages: int) -> int:
        return pages * self.page_tokens

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


class NoPrefixCache(PrefixCache):
    """Caching turned off: no request stores anything, so none matches another's KV."""

    shares_prefixes = False


def last_hash(node: Node) -> int:
    return node.hashes[-1] if node.hashes else 0
