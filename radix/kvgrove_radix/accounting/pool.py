"""The tree's pages and their accounts, kept in step: states, eviction, expiry and removal."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain

from kvgrove_radix.accounting.accounts import Accounts, PageAccount
from kvgrove_radix.accounting.allocator import PageAllocator
from kvgrove_radix.accounting.clock import Clock, Deadlines
from kvgrove_radix.accounting.shares import Shares
from kvgrove_radix.policies.base import EvictionPolicy
from kvgrove_radix.policies.lru import LruPolicy
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import (
    OPERATOR,
    Lease,
    Node,
    PrivateNamespace,
    Session,
    Snapshot,
    State,
    Worth,
)
from kvgrove_radix.tree.radix_tree import RadixTree
from kvgrove_radix.tree.removals import Cause, Removals

_FEWEST_REMEMBERED_PAGES = 2**15
_MOST_REMEMBERED_PAGES = 2**18
# An idle page counts as recently used for this long.
RECENT_SECONDS = 300.0


class PagePool:
    """The KV pool's page numbers: the tree, the free list, and whom each page is charged to."""

    def __init__(self, capacity_pages: int, page_tokens: int) -> None:
        self.tree = RadixTree(page_tokens)
        self.needs_snapshots = False  # whether pages are of use only on the way to a snapshot
        self.allocator = PageAllocator(capacity_pages)
        self.page_hashes = [0] * capacity_pages  # 0 for a page that no match can find
        self.accounts = Accounts(capacity_pages, page_tokens, self._tell_policies)
        self.clock = Clock()
        self.policy: EvictionPolicy = LruPolicy(self.accounts, self.clock)
        self.shares = Shares(self.accounts, self.clock, self.policy)
        self.lease_deadlines = Deadlines[Lease]()
        remembered_pages = max(2 * capacity_pages, _FEWEST_REMEMBERED_PAGES)
        self.removals = Removals(min(remembered_pages, _MOST_REMEMBERED_PAGES))
        # Given the leaf that is next to go, it names the one that goes: same tenant, same state.
        self.choose_victim: Callable[[Node], Node] = lambda leaf: leaf
        self._eviction_subscribers: list[Callable[[Node, int], None]] = []
        self._recent: OrderedDict[Node, None] = OrderedDict()  # idle and not stale, oldest first
        self._idle_deadlines = Deadlines[PageAccount]()

    def configure(self, rules: Rules, policy: type[EvictionPolicy]) -> None:
        """Apply rules and a policy. The caller then trims each account to its cap or partition."""
        self.accounts.configure(rules, keeps_reserves=policy.keeps_reserves, lends=policy.lends)
        accounts = self.accounts.by_tenant.values()
        if type(self.policy) is not policy:
            self.policy = policy(self.accounts, self.clock)
            self.shares = Shares(self.accounts, self.clock, self.policy)
            for node in self.tree.nodes():
                node.note = None
            idle = [node for account in accounts for node in account.idle]
            for node in sorted(idle, key=lambda node: node.rested_tick):
                self.policy.on_idle(node)
        for account in accounts:
            self._watch_idle_age(account)

    def subscribe_to_evictions(self, subscriber: Callable[[Node, int], None]) -> None:
        """It gets a leaf that is about to lose its last pages, and how many. It changes nothing."""
        self._eviction_subscribers.append(subscriber)

    def account_of(self, node: Node) -> PageAccount:
        return self.accounts.by_tenant[node.namespace.tenant_id]

    # Pages

    def has_room(self, account: PageAccount, count: int) -> bool:
        """Whether it plainly may take free pages. If not, it takes the totals to tell."""
        return (
            count <= self.allocator.free_pages
            and account.used_pages + count <= account.limit_pages
            and not (account.in_remainder or account is self.accounts.operator)
        )

    def free_pages_for(self, account: PageAccount) -> int:
        """The free pages outside other tenants' partitions. It needs `Accounts.refresh` first."""
        if not account.in_remainder:
            return self.allocator.free_pages
        unused_pages = self.accounts.remainder_limit_pages - self.accounts.totals.remainder_pages
        return min(self.allocator.free_pages, unused_pages)

    def allocate(self, account: PageAccount, count: int, granted_pages: int) -> list[int]:
        """Make room and charge it. The caller has found no `shortage`."""
        if not self.has_room(account, count):
            self._make_room(account, count, granted_pages)
        account.used_pages += count
        self.accounts.changed[account] = None
        return self.allocator.allocate(count)

    def _make_room(self, account: PageAccount, count: int, granted_pages: int) -> None:
        accounts = self.accounts
        account.wanted_pages = count
        accounts.changed[account] = None
        limit_pages = accounts.limit_pages(account, granted_pages)
        while (excess := account.used_pages + count - limit_pages) > 0:
            self._evict_own(account, excess)
        self.trim_to_limit(account)
        if account.in_remainder:
            self.trim_remainder(account)
        while (missing := count - self.allocator.free_pages) > 0:
            if not self._evict_borrowed(account, missing):
                self._evict_own(account, missing)
        account.wanted_pages = 0

    def make_idle_room(self, account: PageAccount, count: int) -> bool:
        """Whether it can have `count` pages at no cost but its own optional and stale ones."""
        self.accounts.refresh()
        limit_pages = self.accounts.limit_pages(account)
        while min(self.free_pages_for(account), limit_pages - account.used_pages) < count:
            leaf = next(iter(account.idle), None)
            if leaf is None or not leaf.is_stale:
                leaf = next(iter(account.expendable[Worth.OPTIONAL]), None)
            if leaf is None:
                return False
            self._evict(leaf, count, account)
            self.accounts.refresh()
        return True

    def free(self, account: PageAccount, pages: list[int]) -> None:
        self.allocator.free(pages)
        for page in pages:
            self.page_hashes[page] = 0
        account.used_pages -= len(pages)
        self.accounts.changed[account] = None

    def trim_to_limit(self, account: PageAccount) -> None:
        """Evict what is above its limit, where running requests may have kept it."""
        while account.evictable_pages and (
            (excess := account.used_pages + account.wanted_pages - account.limit_pages) > 0
        ):
            self._evict_own(account, excess)

    def trim_remainder(self, requester: PageAccount | None = None) -> None:
        """Evict until the tenants without a partition fit. Trim the partitions first."""
        accounts = self.accounts
        room_pages = accounts.remainder_limit_pages - (requester.wanted_pages if requester else 0)
        accounts.refresh()
        while (excess := accounts.totals.remainder_pages - room_pages) > 0:
            if not self._evict_borrowed(requester, excess):
                break
            accounts.refresh()

    def expire_idle(self) -> None:
        """Mark the idle nodes that have become stale, and free those past their tenant's limit."""
        stale_at = self.clock.seconds - RECENT_SECONDS
        while self._recent and (node := next(iter(self._recent))).rested_at <= stale_at:
            del self._recent[node]
            node.is_stale = True
            account = self.account_of(node)
            account.stale_pages += len(node.pages)
            self.accounts.changed[account] = None
        for account in self._idle_deadlines.due(self.clock.seconds):
            while account.idle and self._idle_deadline(account) <= self.clock.seconds:
                leaf = next(iter(account.idle))
                self.cut(leaf, len(leaf.pages), "expired")
            self._watch_idle_age(account)

    def _evict_borrowed(self, evictor: PageAccount | None, pages: int) -> bool:
        self.accounts.refresh()
        if (victim := self.shares.victim(evictor, pages)) is None:
            return False
        leaf, pages = victim
        owner = self.account_of(leaf)
        if not owner.spare_pages:
            raise ValueError("the policy named a page inside a reserve")
        self._evict(leaf, min(pages, owner.spare_pages), evictor or owner)
        return True

    def _evict_own(self, account: PageAccount, pages: int) -> None:
        self._evict(self.shares.own_victim(account), pages, account)

    def _evict(self, leaf: Node, pages: int, evictor: PageAccount) -> None:
        if leaf.state not in (State.IDLE, State.LEASED):
            raise ValueError("a held or pinned node cannot be evicted")
        if not leaf.is_stale:
            leaf = next(chain(*self.account_of(leaf).expendable), None) or self.choose_victim(leaf)
        if isinstance(leaf, Snapshot):
            pages = len(leaf.pages)
        else:
            idle = leaf.state is State.IDLE
            pages = min(pages, self.policy.cut_pages(leaf) if idle else len(leaf.pages))
        self.account_of(leaf).count_eviction(evictor.tenant_id, pages)
        if not isinstance(leaf.namespace, PrivateNamespace):
            for subscriber in self._eviction_subscribers:
                subscriber(leaf, pages)
        self.cut(leaf, pages, "evicted")

    def cut(self, leaf: Node, pages: int, cause: Cause | None) -> None:
        """Free the last pages of a leaf that nothing holds. With no cause, nothing is reported."""
        account, was_attached = self.account_of(leaf), not leaf.detached
        if leaf.state is State.IDLE:
            self.policy.on_cut(leaf, pages, cause == "evicted")
        self._report_removal(leaf, pages, cause)
        self._count(account, leaf, -pages)
        if isinstance(leaf, Snapshot):
            account.snapshots -= 1
            account.snapshot_pages -= pages
        self.free(account, self.tree.trim(leaf, pages))
        if not leaf.pages:
            self._leave_state(account, leaf)
            if was_attached:
                self.after_detaching(leaf)

    def remove(self, nodes: Iterable[Node], cause: Cause | None) -> int:
        """Take out unpinned nodes, given with all their descendants. Returns their pages.

        A held one matches nothing from now on, and is freed when it is released.
        """
        wanted = dict.fromkeys(nodes)
        pages = 0
        for start in list(wanted):
            for node in start.path():
                if node not in wanted or node.children:
                    break
                del wanted[node]
                pages += len(node.pages)
                if node.holds:
                    self._report_removal(node, len(node.pages), cause)
                    for page in node.pages:
                        self.page_hashes[page] = 0
                    self.tree.detach(node)
                    self.after_detaching(node)
                else:
                    self.cut(node, len(node.pages), cause)
        return pages

    def _report_removal(self, leaf: Node, pages: int, cause: Cause | None) -> None:
        if cause is not None and not isinstance(leaf.namespace, PrivateNamespace):
            hashes = leaf.hashes[:2] if isinstance(leaf, Snapshot) else leaf.hashes[-pages:]
            self.removals.add(hashes, cause)
            self.account_of(leaf).removed_pages[cause] += pages

    def after_detaching(self, node: Node) -> None:
        parent = node.parent
        assert parent is not None
        self.mark_user(node, None)
        ends = node.ends or {}
        node.ends = None
        node.leases = 0
        for lease in ends.values():
            self.end_at(lease, parent)
        if parent.namespace == OPERATOR != node.namespace:
            self.add_pins(parent, -1)
        self._note_if_expendable(parent)

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Put it in the tree, below a node that is held. Its pages are charged already."""
        self.tree.add_snapshot(snapshot)
        account = self.account_of(snapshot)
        account.snapshots += 1
        account.snapshot_pages += len(snapshot.pages)
        self.page_hashes[snapshot.pages[0]] = snapshot.hashes[0]
        self.settle(snapshot)

    def set_worth(self, snapshot: Snapshot, worth: Worth) -> None:
        if worth is not snapshot.worth:
            for queue in self.account_of(snapshot).expendable:
                queue.pop(snapshot, None)
            snapshot.worth = worth
            self._note_if_expendable(snapshot)

    def _note_if_expendable(self, node: Node) -> None:
        if not self.needs_snapshots or node.state is not State.IDLE or node.children:
            return
        queues = self.account_of(node).expendable
        if not isinstance(node, Snapshot):
            queues[Worth.OPTIONAL][node] = None
            queues[Worth.OPTIONAL].move_to_end(node, last=False)
        elif node.worth is not Worth.MAJOR:
            queues[node.worth][node] = None

    # States

    def settle(self, node: Node) -> None:
        """Update a node's state from its holds, pins and leases. It joins that queue's end."""
        if node.holds:
            state = State.HELD
        elif node.pins:
            state = State.PINNED
        else:
            state = State.LEASED if node.leases else State.IDLE
        if state is node.state:
            return
        account = self.account_of(node)
        self._leave_state(account, node)
        node.state = state
        node.rested_at = self.clock.seconds
        node.rested_tick = self.clock.ticks
        node.is_stale = False
        self._count(account, node, len(node.pages))
        if state is State.LEASED:
            account.leased[node] = None
        elif state is State.IDLE:
            account.idle[node] = None
            self._recent[node] = None
            self.policy.on_idle(node)
            self._note_if_expendable(node)
            if account not in self._idle_deadlines.by_item:
                self._watch_idle_age(account)

    def touch(self, node: Node) -> None:
        """Count an idle leaf as just used."""
        node.holds = 1
        self.settle(node)
        node.holds = 0
        self.settle(node)

    def add_pins(self, end: Node, change: int) -> None:
        for node in end.path():
            was_pinned = node.pins > 0
            node.pins += change
            if was_pinned != (node.pins > 0):
                self.accounts.count_pinned(self.account_of(node), change * len(node.pages))
                self.settle(node)

    def add_leases(self, end: Node, change: int) -> None:
        for node in end.path():
            node.leases += change
            if change > 0 and node.state is State.LEASED:
                account = self.account_of(node)
                account.leased.move_to_end(node)  # behind the descendant that has just joined
                node.rested_tick = self.clock.ticks
                self.accounts.changed[account] = None
            self.settle(node)

    def end_at(self, lease: Lease, node: Node) -> None:
        """Note where a lease ends, whose path is counted. Two mere deadlines become the later."""
        lease.node = node
        ends = node.ends = node.ends or {}
        if (other := ends.setdefault(lease.key, lease)) is not lease:
            deadlines = self.lease_deadlines
            deadlines.set(other, max(deadlines.by_item[other], deadlines.by_item[lease]))
            deadlines.cancel(lease)
            self.add_leases(node, -1)

    def split(self, node: Node, pages: int) -> Node:
        """The node that ends after the first `pages` of `node`. The caller must then hold it."""
        is_new = 0 < pages < len(node.pages)
        head = self.tree.split(node, pages)
        if is_new:
            if head.session is not None:
                head.session.nodes[head] = None
            if head.state is State.LEASED:
                self.account_of(head).leased[head] = None
            elif head.state is State.IDLE:
                self.account_of(head).idle[head] = None
                if not head.is_stale:
                    self._recent[head] = None
                self.policy.on_split(head, node)
        return head

    def mark_user(self, node: Node, session: Session | None) -> None:
        """A node that two have used belongs to no session."""
        if node.session is not None and node.session is not session:
            del node.session.nodes[node]
            node.session = None

    def _leave_state(self, account: PageAccount, node: Node) -> None:
        self._count(account, node, -len(node.pages))
        if node.state is State.LEASED:
            del account.leased[node]
        elif node.state is State.IDLE:
            del account.idle[node]
            self._recent.pop(node, None)
            for queue in account.expendable:
                queue.pop(node, None)
            self.policy.on_wake(node)

    def _count(self, account: PageAccount, node: Node, change: int) -> None:
        state = node.state
        if state is State.IDLE:
            account.idle_pages += change
            if node.is_stale:
                account.stale_pages += change
        elif state is State.LEASED:
            account.leased_pages += change
        elif state is State.PINNED:
            account.resting_pinned_pages += change
        self.accounts.changed[account] = None

    def _tell_policies(self, account: PageAccount) -> None:
        self.policy.on_account(account)
        self.shares.on_account(account)

    def _idle_deadline(self, account: PageAccount) -> float:
        max_idle_seconds = account.share.max_idle_seconds
        assert max_idle_seconds is not None
        return next(iter(account.idle)).rested_at + max_idle_seconds

    def _watch_idle_age(self, account: PageAccount) -> None:
        if account.idle and account.share.max_idle_seconds is not None:
            self._idle_deadlines.set(account, self._idle_deadline(account))
        else:
            self._idle_deadlines.cancel(account)
