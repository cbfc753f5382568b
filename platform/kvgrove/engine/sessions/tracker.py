"""Follows every tenant's sessions through their requests and pauses."""

import math

from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.sessions.returns import LONGEST_PAUSE_SECONDS, ReplyEnd
from kvgrove.engine.sessions.tracking import UNSTABLE_TOKENS, TenantSessions, TrackedSession
from kvgrove_radix.accounting.accounts import PageAccount
from kvgrove_radix.accounting.clock import Deadlines
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.stateful import StatefulCache
from kvgrove_radix.tree.node import OPERATOR, Node, State

# Past the first bound a tenant forgets its oldest paused session for each new one. Past the second
# every tenant does, once it has a few.
_MOST_OF_A_TENANT = 4096
_MOST_OF_ALL = 65_536
_FEW_SESSIONS = 4
# A return is worth so many times more while requests are parked. An idle pool then costs little,
# since the queue keeps the device busy, and a wrong guess costs a whole context.
_WORTH_WHILE_PARKED = 4
_SPEED_WEIGHT = 1 / 16  # of each new estimate


class SessionTracker:
    """Knows which sessions are live, and has the cache evict their pages last."""

    def __init__(self, cache: PrefixCache, pacer: Pacer) -> None:
        self._cache = cache
        self._clock = cache.pool.clock
        self._pacer = pacer
        self.tenants: dict[PageAccount, TenantSessions] = {}
        self.by_sequence: dict[Sequence, TrackedSession] = {}  # the open ones
        self.page_seconds = 0.0  # to compute a page of a typical session
        # When each paused session stops being live, or after that is forgotten.
        self.deadlines = Deadlines[TrackedSession]()
        self.resident_sessions = 0
        self._known_sessions = 0
        self._newest: Sequence | None = None
        self._cheapest: tuple[float, Node] | None = None  # the last choice of `_victim`, and when
        cache.pool.choose_victim = self._victim

    def arrived(self, sequence: Sequence) -> None:
        """Find or begin its session, unless it leaves nothing that a later request could use."""
        cache, tokens = self._cache, sequence.tokens
        is_turn = sequence.max_output_tokens > 0 and sequence.namespace != OPERATOR
        if not (is_turn and sequence.stores and len(tokens) >= cache.page_tokens + UNSTABLE_TOKENS):
            return
        newest = self._newest
        if newest is not None and newest.cache_request.group is sequence.cache_request.group:
            session = self.by_sequence[newest]  # choices of one prompt
        else:
            session = self._session_for(sequence)
        session.open_sequences += 1
        self.by_sequence[sequence] = session
        self._newest = sequence

    def ended(self, sequence: Sequence, end: ReplyEnd) -> TrackedSession | None:
        """Call it after the cache has stored the sequence. Returns its session, if that pauses."""
        if sequence is self._newest:
            self._newest = None
        if (session := self.by_sequence.pop(sequence, None)) is None:
            return None
        session.open_sequences -= 1
        if session.open_sequences:
            return None
        tenant, now = session.tenant, self._clock.seconds
        if not (sequence.stores and sequence.output_tokens):
            self._forget(session)
            return None
        self._measure_speed(len(sequence.tokens))
        session.kind = (not session.kind, *end)
        session.paused_at = now
        tenant.returns.add_reply(session.kind)
        self._review(session)
        if session.is_live:
            session.due_at = now + tenant.returns.after(session.kind).quantile_seconds(1 / 2)
            hashes, fixed_pages = self._cache.page_hashes(sequence.namespace, sequence.tokens)
            tenant.resize(session, hashes[fixed_pages:], self._extra_pages(sequence))
        return session

    def add_resident(self, session: TrackedSession) -> None:
        if session not in session.tenant.residents:
            session.tenant.add_resident(session)
            self.resident_sessions += 1

    def remove_resident(self, session: TrackedSession) -> None:
        if session in session.tenant.residents:
            session.tenant.remove_resident(session)
            self.resident_sessions -= 1

    def advance(self) -> None:
        """Give up on the sessions that are late."""
        for session in self.deadlines.due(self._clock.seconds):
            if session.is_live:
                self._review(session)
            else:
                self._forget(session)

    def forget(self, tenant_id: str | None, header: str = "") -> None:
        """Drop what is known of all tenants, of one, or of its sessions with one id.

        Sessions with an open request go when that ends, since it stores nothing.
        """
        for account, tenant in list(self.tenants.items()):
            if tenant_id not in (None, account.tenant_id):
                continue
            if not header:
                tenant.returns.clear()
            for session in list(tenant.known):
                if not session.open_sequences and header in ("", session.header):
                    self._forget(session)
        self._cheapest = None

    def _session_for(self, sequence: Sequence) -> TrackedSession:
        account, tokens, header = sequence.account, sequence.tokens, sequence.caching.session_id
        if (tenant := self.tenants.get(account)) is None:
            tenant = self.tenants[account] = TenantSessions(account, self._cache.page_tokens)
        hashes, fixed_pages = self._cache.page_hashes(sequence.namespace, tokens)
        if (session := tenant.find(tokens, hashes, header)) is None:
            self._make_way(tenant)
            session = TrackedSession(tenant)
            self._known_sessions += 1
        elif not session.open_sequences:
            tenant.returns.add_return(session.kind, self._clock.seconds - session.paused_at)
            self.deadlines.cancel(session)
        session.is_live = True
        session.priority = sequence.urgency.priority
        tenant.remember(session, tokens, hashes, header)
        tenant.resize(session, hashes[fixed_pages:], self._extra_pages(sequence))
        return session

    def _make_way(self, tenant: TenantSessions) -> None:
        most = _MOST_OF_A_TENANT if self._known_sessions < _MOST_OF_ALL else _FEW_SESSIONS
        if len(tenant.known) >= most:
            oldest = next((each for each in tenant.known if not each.open_sequences), None)
            if oldest is not None:
                self._forget(oldest)

    def _review(self, session: TrackedSession) -> None:
        """Decide, by what is known now, how much longer a paused session is waited for.

        Pages that wait for a session cost as much as recomputing them once they have waited for
        the time that it takes to compute the whole pool.
        """
        tenant = session.tenant
        worth_seconds = self.page_seconds * self._cache.accounts.capacity_pages
        if tenant.parked:
            worth_seconds *= _WORTH_WHILE_PARKED
        until = session.paused_at + tenant.returns.after(session.kind).keep_seconds(worth_seconds)
        if until <= self._clock.seconds:
            self._give_up(session)
            until = session.paused_at + LONGEST_PAUSE_SECONDS
        self.deadlines.set(session, until)

    def _give_up(self, session: TrackedSession) -> None:
        self.remove_resident(session)
        session.tenant.resize(session, [], 0)
        session.is_live = False

    def _forget(self, session: TrackedSession) -> None:
        tenant = session.tenant
        self._give_up(session)
        self.deadlines.cancel(session)
        tenant.forget(session)
        self._known_sessions -= 1
        if not tenant.known:
            del self.tenants[tenant.account]

    def _measure_speed(self, tokens: int) -> None:
        seconds = self._pacer.chunk_seconds(0, tokens) * self._cache.page_tokens / tokens
        weight = _SPEED_WEIGHT if self.page_seconds else 1
        self.page_seconds += weight * (seconds - self.page_seconds)

    def _extra_pages(self, sequence: Sequence) -> int:
        """Its last page. With state, also the snapshots at the ends of its prompt and reply."""
        if not isinstance(self._cache, StatefulCache):
            return 1
        size, tokens = self._cache.size, len(sequence.tokens)
        running_pages = 0 if sequence.ended else size.running_pages(tokens, tokens)
        return 1 + 2 * size.snapshot_pages(tokens) + running_pages

    def _victim(self, leaf: Node) -> Node:
        """The leaf to evict in place of one that a live session needs.

        It has the same tenant and protection, so shares and leases hold.
        """
        account, now = self._cache.pool.account_of(leaf), self._clock.seconds
        if (tenant := self.tenants.get(account)) is None or tenant.owner_of(leaf) is None:
            return leaf
        queue = account.idle if leaf.state is State.IDLE else account.leased
        if self._cheapest is not None:
            chosen_at, chosen = self._cheapest
            if chosen_at == now and chosen in queue and not chosen.children:
                return chosen
        latest = (False, -math.inf)
        for each in queue:
            if each.children:
                continue
            if (owner := tenant.owner_of(each)) is None:
                leaf = each
                break
            if (absence := (owner not in tenant.residents, _absence_seconds(owner, now))) > latest:
                leaf, latest = each, absence
        self._cheapest = now, leaf
        return leaf


def _absence_seconds(session: TrackedSession, now: float) -> float:
    """A guess at the time until it needs its pages. The later it is, the later it will be."""
    return 0.0 if session.open_sequences else abs(session.due_at - now)
