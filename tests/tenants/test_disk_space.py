"""Stored responses under a total bound, and on a small disk that fills up."""

import os
import random
import shutil
from contextlib import suppress

import pytest

from kvgrove_tenants.cache.purges import record_purge
from kvgrove_tenants.db.disk_space import DiskSpace
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.erasure import finish_erasures
from kvgrove_tenants.errors import Conflict, StoreError
from kvgrove_tenants.stored.responses.parts import SealedPart
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.responses.sweeping import sweep
from kvgrove_tenants.stored.warmups import ScriptKey, WarmupStore
from tests.acceptance.chaos import small_disk
from tests.tenants.test_responses import PARTS, Shelf

# Each of a response's three parts holds the text, and noise does not compress.
noise = random.Random(0).randbytes


def held_bytes(shelf):
    return {tenant_id: size for tenant_id, _, size in shelf.run(shelf.store.totals())}


def test_one_tenant_cannot_take_the_total_or_push_another_out(run, gateway, clock):
    shelf = Shelf(run, gateway, clock)
    shelf.store = ResponseStore(shelf.database, total_bytes=100_000)
    early, greedy, late = map(shelf.tenant, ["early", "greedy", "late"])
    assert shelf.add(early, "early", noise(1000))
    for number in range(30):
        assert shelf.add(greedy, f"g{number}", noise(1000))
    assert 69_000 < held_bytes(shelf)[greedy.tenant_id] < 73_000
    assert not shelf.add(greedy, "too large", noise(25_000))

    for number in range(20):
        assert shelf.add(late, f"l{number}", noise(1000))
        assert shelf.add(greedy, f"h{number}", noise(1000))
    held = held_bytes(shelf)
    assert sum(held.values()) < 100_000
    assert abs(held[greedy.tenant_id] - held[late.tenant_id]) < 7000
    assert shelf.find(early, "early")


def test_a_lowered_total_removes_little_at_a_time_and_is_logged(run, gateway, clock, caplog):
    shelf = Shelf(run, gateway, clock)
    caller = shelf.tenant("ours")
    for number in range(5):
        shelf.add(caller, f"r{number}", noise(1000))
    shelf.store = ResponseStore(shelf.database, lambda: clock.now, total_bytes=1)
    run(sweep(shelf.store, shelf.directory))
    assert "--max-stored-responses-gb" in caplog.text
    assert shelf.add(caller, "new", noise(1000))
    assert shelf.ids() == ["r2", "r3", "r4", "new"]
    assert not shelf.add(shelf.tenant("theirs"), "other")


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as folder:
        if not folder.is_mount():
            pytest.skip("NOT CHECKED: this user may not mount a small file system")
        yield folder


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**20))
    assert shutil.disk_usage(disk).free == 0


def test_responses_leave_a_floor_and_deleting_works_on_a_full_disk(disk, run, start_gateway, clock):
    store, authenticator = start_gateway(f"sqlite:///{disk}/kvgrove.db")
    shelf, scripts = Shelf(run, (store, authenticator), clock), WarmupStore(store.log, store.vault)
    run(DiskSpace(shelf.database).keep_reserve())
    greedy, other = shelf.tenant("greedy"), shelf.tenant("other")
    text = noise(1_400_000)

    def add_large(caller, response_id):
        parts = [SealedPart(response_id, name, len(text), text) for name in PARTS]
        return run(shelf.store.add(caller, parts))

    for number in range(18):
        assert add_large(greedy, f"g{number}")
    assert shutil.disk_usage(disk).free > shutil.disk_usage(disk).total / 4
    assert shelf.add(other, "kept")
    old_script = ScriptKey(other.tenant_id, "old")
    run(scripts.put(old_script, {other.tenant_id: text[:500_000]}, None))

    for response_id in ("g17", "g16"):
        fill(disk)
        assert not add_large(other, "refused")
        assert run(shelf.store.delete(greedy.tenant_id, response_id))
    fill(disk)
    run(record_purge(store.log, ROOT, other.tenant_id, {"tenant": "other"}))
    fill(disk)
    assert run(scripts.delete(old_script, None))
    fill(disk)
    with pytest.raises(Conflict, match="too full"):
        run(scripts.put(ScriptKey(other.tenant_id, "script"), {other.tenant_id: text * 10}, None))
    with pytest.raises(StoreError, match="full"):
        shelf.tenant("refused")
    run(shelf.tenants.delete(ROOT, "greedy"))
    fill(disk)
    run(finish_erasures(shelf.database))

    assert shelf.ids() == ["kept"]
    assert os.path.getsize(disk / "kvgrove.db") < 1_000_000
    assert os.path.getsize(disk / "kvgrove.db.reserve") == 8 * 2**20
    assert shelf.tenant("accepted")
