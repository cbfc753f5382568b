import pytest

from kvgrove.gateway.admission.queue import Queue, QueueEntry
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Refusal
from kvgrove.protocol import Urgency


class Line:
    def __init__(self, **limits):
        self.queue, self.shed = Queue(Limits(**limits)), []

    def enter(self, name, tenant_priority=0, priority=0, tokens=1):
        """A name's first letter is its tenant."""
        urgency = Urgency(tenant_priority, priority)
        shed = self.queue.enter(QueueEntry(name, name[0], urgency, 1, tokens))
        self.shed += [each.request_id for each in shed]


def test_the_lowest_tenant_loses_places_first_and_then_the_longest_queue():
    line = Line(queued_requests=6)
    for name, tenant_priority in [
        ("a1", 0),
        ("a2", 0),
        ("a3", 0),
        ("b1", 0),
        ("c1", -1),
        ("d1", 0),
    ]:
        line.enter(name, tenant_priority)
    for name in ("x", "y", "z"):
        line.enter(name, 1)
    assert line.shed == ["c1", "a3", "a2"]


def test_a_requests_priority_takes_nothing_from_another_tenant():
    line = Line(queued_requests=1)
    line.enter("a", priority=-5)
    with pytest.raises(Refusal, match="full"):
        line.enter("b", priority=5)
    line.enter("c", tenant_priority=1, priority=-9)
    assert line.shed == ["a"]


def test_nothing_is_shed_in_vain():
    line = Line(queued_tokens=100)
    line.enter("a", tokens=10)
    line.enter("b", tenant_priority=1, tokens=60)
    with pytest.raises(Refusal, match="full"):
        line.enter("c", tenant_priority=1, tokens=50)
    assert line.shed == []
    line.enter("c", tenant_priority=1, tokens=40)
    assert line.shed == ["a"]
