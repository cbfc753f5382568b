"""Which sequence is preempted when all --max-num-seqs slots are taken."""

from collections import defaultdict
from collections.abc import Iterable

from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove_radix.accounting.accounts import PageAccount

# Each lane's minimum is one in this many of its tenant's slots, and at least one.
_SLOTS_PER_LANE_SLOT = 8


def first_to_preempt(sequences: list[Sequence]) -> Sequence | None:
    """The sequence with the lowest priority, and then the youngest. They are given oldest first.

    A request's own priority ranks it within its tenant alone, so it shields from no other.
    """
    if not sequences:
        return None
    account = min(reversed(sequences), key=lambda each: each.urgency.tenant_priority).account
    own = (each for each in reversed(sequences) if each.account is account)
    return min(own, key=lambda each: each.urgency.priority)


class _TenantSlots:
    """One tenant's running sequences."""

    def __init__(self, sequences: list[Sequence], spared: set[Sequence]) -> None:
        self.slots = len(sequences)
        self.priority = sequences[-1].urgency.tenant_priority
        self.weight = sequences[-1].account.share.weight
        self.victim = first_to_preempt([each for each in sequences if each not in spared])
        self._least_slots = max(self.slots // _SLOTS_PER_LANE_SLOT, 1)
        self._lane_slots, self._lane_victims = {}, {}
        for is_long in (False, True):
            lane = [each for each in sequences if each.is_long == is_long]
            self._lane_slots[is_long] = len(lane)
            self._lane_victims[is_long] = first_to_preempt([s for s in lane if s not in spared])

    def own_victim(self, newcomer: Sequence) -> Sequence | None:
        """One of lower priority, or one of the other lane if the newcomer's lacks its minimum."""
        priority, lane = newcomer.urgency.priority, newcomer.is_long
        if self.victim is not None and self.victim.urgency.priority < priority:
            return self.victim
        if self._lane_slots[lane] < self._least_slots < self._lane_slots[not lane]:
            victim = self._lane_victims[not lane]
            if victim is not None and victim.urgency.priority == priority:
                return victim
        return None


class FullSlots:
    """A snapshot of the running sequences, when they take every slot.

    No rule undoes another, so slots never go back and forth. A tenant never loses its last.
    """

    def __init__(self, running: Iterable[Sequence], spared: set[Sequence]) -> None:
        by_tenant: defaultdict[PageAccount, list[Sequence]] = defaultdict(list)
        for sequence in running:
            by_tenant[sequence.account].append(sequence)
        self._by_tenant = {account: _TenantSlots(own, spared) for account, own in by_tenant.items()}
        self._largest = max(
            (each for each in self._by_tenant.values() if each.slots > 1 and each.victim),
            key=lambda each: (-each.priority, (each.slots - 1) / each.weight),
            default=None,
        )

    def victim_for(self, newcomer: Sequence, is_starved: bool) -> Sequence | None:
        """The running sequence whose slot a waiting one may take."""
        account, largest = newcomer.account, self._largest
        own = self._by_tenant.get(account)
        if largest is not None and largest is not own:
            lead = (own.priority if own else newcomer.urgency.tenant_priority) - largest.priority
            if own is None:
                is_owed = lead >= 0 or is_starved
            else:
                is_behind = (own.slots + 1) / own.weight <= (largest.slots - 1) / largest.weight
                is_owed = lead > 0 or (lead == 0 and is_behind)
            if is_owed:
                return largest.victim
        return own.own_victim(newcomer) if own else None
