"""A worker's side of the protocol."""

from kvgrove.protocol import PagesQuery, Purge, Report
from kvgrove.worker.core import WorkerCore
from tests.engine.driving import Driver


def test_reports_keep_their_order_around_a_question_for_pages(tiny_model):
    driver = Driver(tiny_model)
    core = WorkerCore(driver.engine)
    core.handle([PagesQuery(0)])
    driver.one(list(range(3, 40)), max_tokens=1)
    first, second = (
        e for e in core.handle([PagesQuery(1), Purge(2, None)]) if isinstance(e, Report)
    )
    assert len(first.stored) == 3
    assert sorted(second.removed) == sorted(first.stored)
