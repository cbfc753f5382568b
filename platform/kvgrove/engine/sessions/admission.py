"""Parks a session's request while its tenant's share of the pool is taken by other sessions."""

import math
from bisect import insort

from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.sessions.prefetch import Prefetcher
from kvgrove.engine.sessions.returns import ReplyEnd
from kvgrove.engine.sessions.tracker import SessionTracker
from kvgrove.engine.sessions.tracking import TenantSessions, TrackedSession
from kvgrove.engine.tiers.interface import NoTiers
from kvgrove_radix.accounting.clock import Deadlines
from kvgrove_radix.cache import PrefixCache

# A parked session is let in once this much of the room would be left for the residents' growth.
_HEADROOM_FRACTION = 1 / 20
# Requests are parked only if the pages that do not fit take this much of a pause to compute.
_COSTLY_FRACTION = 1 / 4
# A request that adds less than this much of a mean resident is not parked.
_SMALL_FRACTION = 1 / 8
# Nor is one whose deadline is this near. Any other waits for at most a part of its deadline.
_NEAR_DEADLINE_SECONDS = 300
_DEADLINE_FRACTION = 1 / 10
# A wait may end, at the cost of a resident, once such swaps would take only this much of the time.
_ROTATION_FRACTION = 1 / 20


class SessionAdmission:
    """Decides which sessions are resident. All its decisions are within one tenant.

    The scheduler calls `arrived` and `ended` for each sequence, `admits` before it gives one
    pages, and `release` before each plan.
    """

    def __init__(
        self, cache: PrefixCache, pacer: Pacer, tiers: NoTiers, wait_seconds: float
    ) -> None:
        """A request is parked for `wait_seconds` at most. With 0, no session is followed at all."""
        self._cache = cache
        self._clock = cache.pool.clock
        self.tracker = SessionTracker(cache, pacer)
        self.prefetcher = Prefetcher(cache, pacer, tiers)
        self._tiers = tiers
        self._wait_seconds = wait_seconds
        self._unchecked: dict[Sequence, float] = {}  # with when each must be let in
        self._parked_since: dict[Sequence, float] = {}
        self._deadlines = Deadlines[Sequence]()
        self._parking: dict[TenantSessions, None] = {}
        self._has_changed = False  # since the last `release`

    @property
    def parked_sequences(self) -> int:
        return len(self._parked_since)

    @property
    def resident_sessions(self) -> int:
        return self.tracker.resident_sessions

    @property
    def wakes_at(self) -> float:
        """If no request comes, no parked one is let in and no prefetch begins before this time."""
        if not self._parked_since:
            return self.prefetcher.deadlines.earliest
        if self._has_changed:
            return self._clock.seconds
        return min(self._deadlines.earliest, self.tracker.deadlines.earliest)

    def is_parked(self, sequence: Sequence) -> bool:
        return sequence in self._parked_since

    def arrived(self, sequence: Sequence) -> None:
        if self._wait_seconds:
            self.tracker.arrived(sequence)
        if sequence in self.tracker.by_sequence:
            seconds = min(
                self._wait_seconds, _DEADLINE_FRACTION * sequence.urgency.deadline_seconds
            )
            self._unchecked[sequence] = self._clock.seconds + seconds

    def ended(self, sequence: Sequence, end: ReplyEnd) -> None:
        self._has_changed = True
        self._unchecked.pop(sequence, None)
        if sequence in self._parked_since:
            self._unpark(sequence)
        if (session := self.tracker.ended(sequence, end)) is not None:
            self.prefetcher.paused(session, sequence)

    def forget(self, tenant_id: str | None, session_id: str = "") -> None:
        """Follow a purge of all tenants, of one, or of one of its sessions."""
        self.prefetcher.stop()
        self.tracker.forget(tenant_id, session_id)

    def admits(self, sequence: Sequence) -> bool:
        """Whether it may get pages. If not, it is parked until `release` returns it."""
        if (latest := self._unchecked.pop(sequence, None)) is None:
            return True
        session = self.tracker.by_sequence[sequence]
        if latest > self._clock.seconds and self._must_wait(sequence, session):
            insort(session.tenant.parked, sequence, key=self._place)
            self._parked_since[sequence] = self._clock.seconds
            swap_seconds = session.tenant.outside_pages * self.tracker.page_seconds
            rotates_at = self._clock.seconds + swap_seconds / _ROTATION_FRACTION
            self._deadlines.set(sequence, min(latest, rotates_at))
            self._parking[session.tenant] = None
            return False
        self._let_in(session)
        return True

    def release(self) -> list[Sequence]:
        """The parked sequences that have room now, or have waited for as long as they may."""
        self._has_changed = False
        self.tracker.advance()
        released = []
        for sequence in self._deadlines.due(self._clock.seconds):
            self._unpark(sequence)
            self._let_in(self.tracker.by_sequence[sequence])
            released.append(sequence)
        for tenant in list(self._parking):
            while tenant.parked:
                session = self.tracker.by_sequence[sequence := tenant.parked[0]]
                if self._lacks_room(sequence, session, _HEADROOM_FRACTION):
                    break
                self._unpark(sequence)
                self._let_in(session)
                released.append(sequence)
        return released

    def _must_wait(self, sequence: Sequence, session: TrackedSession) -> bool:
        tenant = session.tenant
        if sequence.urgency.deadline_seconds < _NEAR_DEADLINE_SECONDS:
            return False
        if session in tenant.residents or tenant.returns.after((not session.kind,)).is_one_off:
            return False
        mean_pages = tenant.resident_pages / max(len(tenant.residents), 1)
        if tenant.added_pages(session) < _SMALL_FRACTION * mean_pages:
            return False
        if tenant.parked and self._place(tenant.parked[0]) < self._place(sequence):
            return True
        return self._lacks_room(sequence, session, 0.0)

    def _lacks_room(self, sequence: Sequence, session: TrackedSession, headroom: float) -> bool:
        """Whether it does not fit beside the residents, and letting it in would cost much."""
        tenant = session.tenant
        if session in tenant.residents or not tenant.residents:
            return False
        pages = tenant.resident_pages + tenant.added_pages(session)
        if self._fits(tenant, math.ceil(pages / (1 - headroom))) or not self._is_costly(tenant):
            return False
        return all(each.priority >= sequence.urgency.priority for each in tenant.residents)

    def _let_in(self, session: TrackedSession) -> None:
        """Make it resident, and displace others until the residents fit."""
        tenant = session.tenant
        self.tracker.add_resident(session)
        while not self._fits(tenant, tenant.resident_pages) and self._is_costly(tenant):
            others = (
                each
                for each in tenant.residents
                if each is not session and each.priority <= session.priority
            )
            if (victim := min(others, key=lambda each: each.priority, default=None)) is None:
                break
            self.tracker.remove_resident(victim)

    def _is_costly(self, tenant: TenantSessions) -> bool:
        """Whether the live sessions exceed their room by enough to keep the device recomputing."""
        pauses, page_seconds = tenant.returns.all, self.tracker.page_seconds
        if pauses.is_one_off or not page_seconds:
            return False
        tolerated_pages = int(_COSTLY_FRACTION * pauses.quantile_seconds(1 / 2) / page_seconds)
        return not self._fits(
            tenant, tenant.resident_pages + tenant.outside_pages - tolerated_pages
        )

    def _fits(self, tenant: TenantSessions, pages: int) -> bool:
        """Whether the tenant could keep so many unpinned pages, in the pool or in a tier."""
        account, pool = tenant.account, self._cache.pool
        pages += account.pinned_pages
        if pages <= account.floor_pages or pool.has_room(
            account, max(pages - account.used_pages, 0)
        ):
            return pages <= account.limit_pages
        if pages <= self._tiers.room_pages(account):
            return True
        if pages > account.limit_pages:
            return False
        pool.accounts.refresh()
        level = pages / account.share.weight
        missing_pages = pages - account.used_pages - pool.free_pages_for(account)
        if missing_pages <= 0:
            return True
        if not pool.policy.protects_recent:  # the cache would give it others' residents
            missing_pages += sum(
                min(other.resident_pages, each.pages_at(level), pool.shares.unprotected_pages(each))
                for each, other in self.tracker.tenants.items()
                if other is not tenant
            )
        takeable_pages = pool.shares.takeable_pages(account, level, missing_pages, running=True)
        return missing_pages <= takeable_pages

    def _place(self, sequence: Sequence) -> tuple[int, bool, int]:
        """Sessions that have run go before new ones, since some of their pages are still cached."""
        is_new = not self.tracker.by_sequence[sequence].kind
        return -sequence.urgency.priority, is_new, sequence.arrival or 0

    def _unpark(self, sequence: Sequence) -> None:
        tenant = self.tracker.by_sequence[sequence].tenant
        tenant.parked.remove(sequence)
        if not tenant.parked:
            del self._parking[tenant]
        self._deadlines.cancel(sequence)
        sequence.parked_seconds = self._clock.seconds - self._parked_since.pop(sequence)
