"""Restores a paused session's pages from the tiers, shortly before it is expected back."""

from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.sessions.tracking import TrackedSession
from kvgrove.engine.tiers.interface import NoTiers
from kvgrove_radix.accounting.clock import Deadlines
from kvgrove_radix.accounting.requests import Handle
from kvgrove_radix.cache import PrefixCache

# The restore begins once this many of such pauses have ended.
_EARLY_FRACTION = 1 / 8
# One that could not begin for this long is dropped.
_LATEST_SECONDS = 30


class Prefetcher:
    """Runs one restore at a time, for a sequence that stands in for the session's next request.

    That sequence is never scheduled or billed. Call `stop` whenever a request needs pages.
    """

    def __init__(self, cache: PrefixCache, pacer: Pacer, tiers: NoTiers) -> None:
        self._cache = cache
        self._clock = cache.pool.clock
        self._pacer = pacer
        self._tiers = tiers
        self.deadlines = Deadlines[TrackedSession]()
        self._stand_in: Sequence | None = None

    def paused(self, session: TrackedSession, last: Sequence) -> None:
        """Plan a restore. It would count as a use, so a tenant with an idle limit gets none."""
        tenant, account = session.tenant, last.account
        room_tokens = self._tiers.room_pages(account) * self._cache.page_tokens
        if len(last.tokens) > room_tokens or account.share.max_idle_seconds is not None:
            return
        pauses = tenant.returns.after(session.kind)
        if not pauses.is_one_off and (seconds := pauses.quantile_seconds(_EARLY_FRACTION)):
            tenant.keep_context(session, (last.namespace, last.tokens), room_tokens)
            self.deadlines.set(session, session.paused_at + seconds)

    def work(self, has_waiting: bool) -> None:
        """End the restore that is done, and begin the next, unless requests wait for pages."""
        if (stand_in := self._stand_in) is not None:
            is_over = not stand_in.restoring or stand_in.has_failed_restore
            if has_waiting or is_over:
                self.stop()
        for session in self.deadlines.due(self._clock.seconds - _LATEST_SECONDS):
            session.tenant.take_context(session)
        if has_waiting or self._stand_in is not None:
            return
        for session in self.deadlines.due(self._clock.seconds):
            if self._begin(session):
                return

    def stop(self) -> bool:
        """Let go of its pages, and leave what has arrived cached. False if there was no restore."""
        if (stand_in := self._stand_in) is None:
            return False
        if stand_in.handle is not None and not stand_in.restoring:
            self._cache.seal(stand_in.handle, stand_in.tokens, stand_in.computed_tokens)
        self._close(stand_in)
        self._stand_in = None
        return True

    def _begin(self, session: TrackedSession) -> bool:
        if (context := session.tenant.take_context(session)) is None:
            return False
        cache = self._cache
        namespace, tokens = context
        stand_in = Sequence(-1, namespace, tokens, 0, counts_hits=False)
        request = stand_in.cache_request = cache.open(namespace, len(tokens))
        stand_in.account = request.account
        # What is restored stays the named session's own, with no request counted for that.
        request.session = cache.leases.find(namespace.tenant_id, session.header)
        is_missed = self._tiers.could_restore(stand_in)
        if is_missed and cache.demand(request, tokens, overrides_shares=False) is None:
            self._tiers.protect(stand_in)
            if isinstance(handle := cache.acquire(request, tokens, leaves_room=True), Handle):
                stand_in.handle = handle
                if self._tiers.begin_restore(stand_in, self._pacer.chunk_seconds):
                    self._stand_in = stand_in
                    return True
        self._close(stand_in)
        return False

    def _close(self, stand_in: Sequence) -> None:
        if stand_in.handle is not None:
            self._cache.release(stand_in.handle)
            stand_in.handle = None
        stand_in.cache_request.session = None
        self._cache.close(stand_in.cache_request)
