"""Protection that outlasts a request: deadlines on paths, pins, and sessions."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.accounting.clock import Deadlines
from kvgrove_radix.accounting.pool import PagePool
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.tree.node import ChoiceGroup, Lease, Node, Session, State
from kvgrove_radix.tree.removals import Cause
from kvgrove_radix.tree.tokens import Tokens


class PinRefusal(NamedTuple):
    wanted_tokens: int
    left_tokens: int


class Leases:
    """Leases, pins and sessions. A request leases the path it holds, after its last `publish`."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._clock = pool.clock
        self._deadlines = pool.lease_deadlines
        self._session_deadlines = Deadlines[Session]()
        self.sessions: dict[str, OrderedDict[str, Session]] = {}  # by tenant, least recent first
        self.pins: dict[str, dict[str, Lease]] = {}  # by tenant, then name
        # By tenant, the names of the pins that have lost some or all of their pages.
        self.shortened_pins: dict[str, set[str]] = {}

    def expire(self) -> None:
        for lease in self._deadlines.due(self._clock.seconds):
            session = lease.session
            self._end(lease)
            if session is not None:
                self._free_branch(session, lease.node)
        for session in self._session_deadlines.due(self._clock.seconds):
            if not session.open_requests:  # otherwise it gets a new deadline when they end
                idle = [node for node in session.nodes if node.state is State.IDLE]
                self._pool.remove(idle, "expired")
                self._unlist(session)

    def protect(self, handle: Handle, tokens: Tokens, stop: int, seconds: float) -> None:
        """Lease tokens[:stop]. At the deadline the pages only lose their protection."""
        if handle.request.stores:
            self._begin(Lease(self._path_to(handle, tokens, stop)), self._clock.seconds + seconds)

    def keep_prompt(self, handle: Handle, tokens: Tokens, stop: int) -> None:
        """Lease tokens[:stop] for the choices of the handle's group that have yet to end."""
        group = handle.request.group
        if group.open_requests > 1 and group.prompt is None:
            group.prompt = Lease(self._path_to(handle, tokens, stop), group=group)
            self._begin(group.prompt, None)

    def drop_prompt(self, group: ChoiceGroup) -> None:
        if group.prompt is not None:
            self._end(group.prompt)
            group.prompt = None

    # Pins

    def pin(self, handle: Handle, tokens: Tokens, stop: int, name: str) -> PinRefusal | None:
        """Pin tokens[:stop] in place of what had this name. A refusal leaves the old pin."""
        pool, account = self._pool, handle.request.account
        end = self._path_to(handle, tokens, stop)
        pins = self.pins.setdefault(account.tenant_id, {})
        if old := pins.get(name):
            self._end(old)  # its pages count toward what is left
        own = [node for node in end.path() if pool.account_of(node) is account]
        wanted_pages = sum(len(node.pages) for node in own if not node.pins)
        left_pages = self._pinnable_pages(account, wanted_pages)
        missing_pages = wanted_pages - pool.accounts.pin_room_pages(account)
        new = Lease(end, pinned=True)
        self._begin(new, None)  # even if refused: a split node rejoins its queue by being pinned
        if wanted_pages <= left_pages:
            pins[name] = new
            self.shortened_pins.get(account.tenant_id, set()).discard(name)
            if wanted_pages:
                self._take_pin_budget(account, missing_pages)
            return None
        if old:
            self._begin(old, None)
        self._end(new)
        return PinRefusal(wanted_pages * pool.tree.page_tokens, left_pages * pool.tree.page_tokens)

    def unpin(self, tenant_id: str, name: str) -> None:
        """The pages stay cached. An unknown name is ignored."""
        self.shortened_pins.get(tenant_id, set()).discard(name)
        if lease := self.pins.get(tenant_id, {}).pop(name, None):
            self._end(lease)
            self._pool.trim_to_limit(self._pool.accounts[tenant_id])
            self._pool.trim_remainder()

    def enforce_pin_limits(self) -> None:
        """Shorten tenants' pins to what the rules allow."""
        accounts = self._pool.accounts
        for account in list(accounts.pinners):
            self._shorten_pins(account, accounts.pin_limit_pages(account))
        # Each keeps at most its weighted share of what those with fewer pins leave of the budget.
        pinners = sorted(accounts.pinners, key=lambda each: each.pinned_pages / each.share.weight)
        left_pages = accounts.tenants_pin_budget_pages
        if sum(each.pinned_pages for each in pinners) <= left_pages:
            return
        left_weight = sum(each.share.weight for each in pinners)
        for account in pinners:
            weight = account.share.weight
            self._shorten_pins(account, int(left_pages * weight / max(left_weight, weight)))
            left_pages -= account.pinned_pages
            left_weight -= weight

    def lent_pinned_pages(self, taker: PageAccount, level: float) -> int:
        """The pinned pages that would yield to a tenant at `level`."""
        return sum(pages for _, pages in self._lenders(taker, level))

    def yield_pins(self, taker: PageAccount, fixed_pages: int, new_pages: int) -> None:
        """Shorten pins that are over their share, where they keep `new_pages` from a tenant.

        With those, its requests and pins have `fixed_pages`. A pin yields only if the pages are
        not to be had from tenants that are even further over their shares.
        """
        pool = self._pool
        if not pool.policy.keeps_shares or not pool.accounts.pinners:
            return
        new_pages = min(new_pages, taker.limit_pages - taker.used_pages)
        while lender := next(self._lenders(taker, fixed_pages / taker.share.weight), None):
            pinner, lent_pages = lender
            level = pinner.pinned_pages / pinner.share.weight
            kept_pages = max(fixed_pages, taker.pages_at(level))
            own_pages = taker.used_pages + new_pages - kept_pages
            own_pages = max(own_pages, pool.shares.unprotected_pages(taker))
            missing_pages = new_pages - pool.free_pages_for(taker) - own_pages
            missing_pages -= pool.shares.takeable_pages(taker, level, missing_pages, running=True)
            if missing_pages <= 0:
                return
            self._shorten_pins(pinner, pinner.pinned_pages - min(missing_pages, lent_pages))

    def _pinnable_pages(self, account: PageAccount, wanted_pages: int) -> int:
        """How many more it may pin, counting the pins that would yield to `wanted_pages`."""
        accounts = self._pool.accounts
        pages = accounts.pin_room_pages(account)
        if account is not accounts.operator:
            level = (account.pinned_pages + wanted_pages) / account.share.weight
            pages += self.lent_pinned_pages(account, level)
            pages = min(pages, accounts.pin_limit_pages(account) - account.pinned_pages)
        return max(pages, 0)

    def _take_pin_budget(self, taker: PageAccount, missing_pages: int) -> None:
        level = taker.pinned_pages / taker.share.weight
        for pinner, lent_pages in list(self._lenders(taker, level)):
            if missing_pages <= 0:
                break
            self._shorten_pins(pinner, pinner.pinned_pages - min(missing_pages, lent_pages))
            missing_pages -= lent_pages

    def _lenders(self, taker: PageAccount, level: float) -> Iterator[tuple[PageAccount, int]]:
        """The other tenants whose pins may yield, highest first, with their pages over `level`."""
        self._pool.accounts.refresh()
        for pinned_level, pinner in self._pool.shares.pinners:
            if pinned_level <= level:
                break
            pages = pinner.pinned_pages - max(pinner.pages_at(level), pinner.floor_pages)
            if pages > 0 and pinner is not taker and pinner.in_remainder == taker.in_remainder:
                yield pinner, pages

    def _shorten_pins(self, account: PageAccount, kept_pages: int) -> None:
        """Its newest pin goes first, from the end. The pages stay cached."""
        pool, pins = self._pool, self.pins.get(account.tenant_id, {})
        while (excess_pages := account.pinned_pages - kept_pages) > 0:
            name, old = next(reversed(pins.items()))
            self.shortened_pins.setdefault(account.tenant_id, set()).add(name)
            node = old.node
            end = None
            # Without its snapshot, the rest of a pin would be of no use.
            if node.pins == 1 and pool.account_of(node) is account and not pool.needs_snapshots:
                end = pool.split(node, max(len(node.pages) - excess_pages, 0))
            if end is not None and pool.account_of(end) is account:
                pins[name] = Lease(end, pinned=True)
                self._begin(pins[name], None)
            else:
                del pins[name]
            self._end(old)

    # Sessions

    def find(self, tenant_id: str, session_id: str) -> Session | None:
        return self.sessions.get(tenant_id, OrderedDict()).get(session_id)

    def join(self, account: PageAccount, session_id: str) -> Session:
        """Keep a session open until `leave`. Past the cap, the least recent one is dropped."""
        now = self._clock.seconds
        sessions = self.sessions.setdefault(account.tenant_id, OrderedDict())
        session = sessions.pop(session_id, None) or Session(account.tenant_id, session_id, now, now)
        sessions[session_id] = session
        session.open_requests += 1
        self.enforce_cap(account)
        self._renew(session, account.share.session_ttl_seconds)
        return session

    def leave(self, session: Session) -> None:
        session.open_requests -= 1
        self._renew(session, self._ttl_seconds(session))

    def revive(self, account: PageAccount, session_id: str, seconds: float) -> None:
        """List a session of an earlier run, which has no pages here, for `seconds` from now."""
        session = self.join(account, session_id)
        session.requests = session.open_requests = 0
        if session.listed:
            self._session_deadlines.set(session, self._clock.seconds + seconds)

    def enforce_cap(self, account: PageAccount) -> None:
        """A session that is dropped loses its leases, and its pages stay as any others."""
        sessions = self.sessions.get(account.tenant_id, OrderedDict())
        while len(sessions) > account.share.max_sessions:
            self._unlist(next(iter(sessions.values())))

    def add_branch(self, handle: Handle, tokens: Tokens, stop: int, prompt_tokens: int) -> None:
        """Lease tokens[:stop] for the request's session, in place of the branches it extends."""
        session = handle.request.session
        if session is None or not session.listed or not handle.request.stores:
            return
        branch = Lease(self._path_to(handle, tokens, stop), False, session, prompt_tokens)
        deadline = self._clock.seconds + self._ttl_seconds(session)
        self._begin(branch, max(deadline, session.extended_until))
        for snapshot in handle.state.named if handle.state else ():
            if not snapshot.detached:
                branch.parts.append(Lease(snapshot, is_part=True))
                self._begin(branch.parts[-1], None)
        reach = _tokens_up_to(branch.node)
        for old in list(session.branches):
            fork = next((node for node in old.node.path() if node in reach), self._pool.tree.root)
            if fork is old.node:
                self._end(old)
            # A reply often comes back as other tokens, and the prompt's last few with it.
            elif reach.get(fork, 0) + 2 * self._pool.tree.page_tokens > old.prompt_tokens:
                old.superseded = fork is not self._pool.tree.root
                if old.superseded and handle.state and prompt_tokens > old.prompt_tokens:
                    self._end(old)  # its snapshots are too large to keep on that chance
        while len(session.branches) >= self._pool.accounts.rules.session_branches:
            self._end(max(session.branches, key=lambda old: old.superseded))
        session.branches.append(branch)

    def extend(self, session: Session, seconds: float | None) -> None:
        """Let every branch last `seconds` from now, or the tenant's TTL."""
        seconds = self._ttl_seconds(session) if seconds is None else seconds
        session.extended_until = deadline = self._clock.seconds + seconds
        for branch in session.branches:
            self._deadlines.set(branch, deadline)
        self._session_deadlines.set(session, deadline)

    def expires_at(self, session: Session) -> float:
        return self._session_deadlines.by_item.get(session, self._clock.seconds)

    def close(self, session: Session, cause: Cause) -> int:
        """Remove what only it has used, and return those pages. Its open requests store no more."""
        session.closed = True
        pages = self._pool.remove([node for node in session.nodes if not node.pins], cause)
        self._unlist(session)
        return pages

    def _renew(self, session: Session, seconds: float) -> None:
        session.used_at = self._clock.seconds
        if session.listed:
            deadline = max(self.expires_at(session), session.used_at + seconds)
            self._session_deadlines.set(session, deadline)

    def _ttl_seconds(self, session: Session) -> float:
        return self._pool.accounts.rules.share_of(session.tenant_id).session_ttl_seconds

    def _free_branch(self, session: Session, end: Node) -> None:
        for node in end.path():
            if node.session is not session or node.state is not State.IDLE or node.children:
                break
            self._pool.cut(node, len(node.pages), "expired")

    def _unlist(self, session: Session) -> None:
        session.listed = False
        for branch in list(session.branches):
            self._end(branch)
        for node in list(session.nodes):
            self._pool.mark_user(node, None)
        self._session_deadlines.cancel(session)
        del self.sessions[session.tenant_id][session.id]

    # Paths

    def _path_to(self, handle: Handle, tokens: Tokens, stop: int) -> Node:
        """The last snapshot of tokens[:stop], or the node that ends with its last cached page."""
        pool, tree, namespaces = self._pool, self._pool.tree, handle.request.namespaces
        if pool.needs_snapshots:
            end = tree.last_snapshot(namespaces, tokens, stop) or tree.root
        else:
            node, node_tokens, _ = tree.match_through(namespaces, tokens, stop, tree.root, 0)
            pages = -(-node_tokens // tree.page_tokens)
            is_open = pages * tree.page_tokens > len(node.tokens)
            if is_open and node.holds and node is not handle.node:
                pages -= 1  # another request is still filling that page
            end = pool.split(node, pages)
        for each in end.path():
            pool.mark_user(each, handle.request.session)
        return end

    def _begin(self, lease: Lease, deadline: float | None) -> None:
        self._count(lease, 1)
        if deadline is not None:
            self._deadlines.set(lease, deadline)
        self._pool.end_at(lease, lease.node)

    def _end(self, lease: Lease) -> None:
        for part in lease.parts:
            self._end(part)
        node = lease.node
        assert node.ends is not None
        del node.ends[lease.key]
        self._deadlines.cancel(lease)
        if lease.session is not None:
            lease.session.branches.remove(lease)
        self._count(lease, -1)

    def _count(self, lease: Lease, change: int) -> None:
        if lease.pinned:
            self._pool.add_pins(lease.node, change)
        else:
            self._pool.add_leases(lease.node, change)


def _tokens_up_to(end: Node) -> dict[Node, int]:
    """For each node of a path, the tokens from the root to its end."""
    reach, tokens = {}, 0
    for node in reversed(list(end.path())):
        reach[node] = tokens = tokens + len(node.tokens)
    return reach
