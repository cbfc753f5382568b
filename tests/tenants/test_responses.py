import asyncio
import os
import random

import pytest
from sqlalchemy import func, select, update

from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.stored.responses import store as store_module
from kvgrove_tenants.stored.responses.parts import seal_part
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.responses.sweeping import sweep, sweeping
from kvgrove_tenants.stored.responses.tables import ResponseRow, ResponseTotalsRow

PARTS = ("reply", "output", "input")


class Shelf:
    """A response store, its tenants, and a direct view of its rows."""

    def __init__(self, run, gateway, clock):
        self.run = run
        self.tenants, self.database = gateway[0].tenants, gateway[0].database
        self.directory = gateway[1].directory
        self.store = ResponseStore(self.database, lambda: clock.now)

    def tenant(self, name, **config):
        return self.directory.keyless_caller(self.run(self.tenants.create(ROOT, name, config)).id)

    def add(self, caller, response_id, text=b"the code word is heliotrope"):
        parts = [seal_part(caller, response_id, name, text) for name in PARTS]
        return self.run(self.store.add(caller, parts))

    def find(self, caller, response_id, name="input"):
        found = self.run(self.store.find(caller.tenant_id, name, [response_id]))
        return found[response_id].open(caller) if found else None

    def sql(self, statement):
        async def execute():
            async with self.database.writing() as session:
                result = await session.execute(statement)
                return result.all() if statement.is_select else None

        return self.run(execute())

    def ids(self):
        """Of all rows, expired or not, oldest first. It checks the totals too."""
        sums = select(ResponseRow.tenant_id, func.count(), func.sum(ResponseRow.stored_bytes))
        assert {*self.run(self.store.totals())} == {*self.sql(sums.group_by("tenant_id"))}
        return [row[0] for row in self.sql(select(ResponseRow.id).order_by("position"))]


@pytest.fixture
def shelf(run, gateway, clock, monkeypatch):
    monkeypatch.setattr(store_module, "BATCH_ROWS", 2)
    return Shelf(run, gateway, clock)


def test_a_response_is_sealed_for_its_tenant_and_its_place(shelf, run):
    ours, theirs = shelf.tenant("ours"), shelf.tenant("theirs")
    secret = os.urandom(40)  # compression leaves it as it is
    assert shelf.add(ours, "a", secret)
    assert shelf.add(ours, "b")
    assert shelf.find(ours, "a") == secret
    assert shelf.find(theirs, "a") is None
    assert not run(shelf.store.delete(theirs.tenant_id, "a"))

    columns = [getattr(ResponseRow, f"sealed_{name}") for name in PARTS]
    (sealed,) = shelf.sql(select(*columns).filter_by(id="a"))
    assert all(secret[:8] not in part for part in sealed)
    for damage in [
        {"sealed_input": sealed[2]},  # another response's
        {"sealed_input": ResponseRow.sealed_reply},
        {"sealed_input": b""},
    ]:
        shelf.sql(update(ResponseRow).filter_by(id="b").values(damage))
        with pytest.raises(StoreError, match="input of the stored b is damaged"):
            shelf.find(ours, "b")
    shelf.sql(update(ResponseRow).filter_by(id="a").values(tenant_id=theirs.tenant_id))
    with pytest.raises(StoreError, match="damaged"):
        shelf.find(theirs, "a")


def test_a_reader_hears_the_opened_size_first(shelf, run):
    caller, sizes = shelf.tenant("ours"), []
    shelf.add(caller, "a", b"x" * 50_000)
    shelf.add(caller, "b", b"x" * 7)
    found = run(shelf.store.find(caller.tenant_id, "output", ["a", "b", "c"], sizes.append))
    assert (sorted(found), sizes) == (["a", "b"], [50_007])


def test_caps_remove_the_tenants_own_oldest(shelf, run):
    counted = shelf.tenant("counted", max_stored_responses=2)
    weighed = shelf.tenant("weighed", max_stored_response_bytes=4000)
    noise = random.Random(0).randbytes
    for number in range(4):
        assert shelf.add(weighed, f"w{number}", noise(200))
        assert shelf.add(counted, f"c{number}")
    assert shelf.ids() == ["w0", "w1", "w2", "c2", "w3", "c3"]

    assert not shelf.add(weighed, "too large", noise(1400))
    assert shelf.add(weighed, "large", noise(1000))
    assert shelf.ids() == ["c2", "w3", "c3", "large"]

    assert run(shelf.store.delete(counted.tenant_id, "c3"))
    assert shelf.add(counted, "c4")
    assert not shelf.add(shelf.tenant("none", max_stored_responses=0), "n")
    assert shelf.ids() == ["c2", "w3", "large", "c4"]


def test_a_sweep_removes_what_has_expired_or_passes_a_lowered_cap(shelf, run, clock):
    brief, lasting = shelf.tenant("brief", response_ttl_seconds=60), shelf.tenant("lasting")
    for number in range(5):
        shelf.add(brief, f"b{number}")
        shelf.add(lasting, f"l{number}")
    clock.now += 59
    run(sweep(shelf.store, shelf.directory))
    assert len(shelf.ids()) == 10
    assert shelf.find(brief, "b0")

    clock.now += 1
    assert shelf.find(brief, "b0") is None
    run(shelf.tenants.update(ROOT, "lasting", {"max_stored_responses": 1}))
    run(sweep(shelf.store, shelf.directory))
    assert shelf.ids() == ["l4"]


def test_sweeping_begins_at_once_and_ends_with_its_block(shelf, run, clock):
    shelf.add(shelf.tenant("brief", response_ttl_seconds=60), "a")
    clock.now += 60

    async def until_swept():
        async with sweeping(shelf.store, shelf.directory):
            while await shelf.store.totals():
                await asyncio.sleep(0.01)

    run(until_swept())
    assert shelf.ids() == []


def test_responses_go_with_their_tenant(shelf, run):
    leaving, staying = shelf.tenant("leaving"), shelf.tenant("staying")
    shelf.add(leaving, "a")
    shelf.add(staying, "b")
    run(shelf.tenants.delete(ROOT, "leaving"))
    assert not shelf.add(leaving, "late")
    assert shelf.ids() == ["b"]
    assert shelf.sql(select(ResponseTotalsRow.tenant_id)) == [(staying.tenant_id,)]


@pytest.mark.timeout(30)
def test_sweeping_ends_though_the_driver_turns_its_cancellation_into_an_error(shelf, run):
    async def scenario():
        begun = asyncio.Future()

        async def remove_expired():
            shelf.store.remove_expired = real
            begun.set_result(asyncio.current_task())
            try:
                await asyncio.Future()
            except asyncio.CancelledError:
                raise StoreError("The connection was closed.") from None

        real, shelf.store.remove_expired = shelf.store.remove_expired, remove_expired
        async with sweeping(shelf.store, shelf.directory):
            sweeper = await begun
        assert sweeper.done()

    run(scenario())
