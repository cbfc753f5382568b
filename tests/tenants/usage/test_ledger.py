import asyncio
import codecs
import os
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import msgspec
import pytest

from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.usage.batches import remove_requests, write_batch
from kvgrove_tenants.usage.export import export_page
from kvgrove_tenants.usage.ledger import BATCH_ROWS, REQUEST_ROW_DAYS, Ledger
from kvgrove_tenants.usage.scopes import end_user_scope, key_scope, month_of, tenant_scope
from tests.tenants.usage.entries import DAY_SECONDS, MONTH, NOW, entry, opened, report, rows, store

TENANT, KEY, USER = tenant_scope("t"), key_scope("k"), end_user_scope("t", "u")


def spent(ledger, month=MONTH):
    return [ledger.spent_tokens(scope, month) for scope in (TENANT, KEY, USER)]


async def until(condition):
    async with asyncio.timeout(120):
        while not await condition():
            await asyncio.sleep(0.02)


def test_an_entry_counts_at_once_and_is_written_unasked(database_url):
    async def scenario():
        async with opened(database_url) as ledger:
            ledger.record(entry(end_user="u"))
            ledger.record(entry(key_id="other"))
            assert spent(ledger) == [20, 10, 10]
            await until(lambda: rows(ledger))
            await ledger.flush()
            assert (len(await rows(ledger)), spent(ledger), ledger.backlog) == (2, [20, 10, 10], 0)

    asyncio.run(scenario())


def test_totals_run_by_utc_month_and_survive_a_restart(database_url):
    april = datetime(2031, 4, 1, tzinfo=UTC).timestamp()

    async def scenario():
        async with opened(database_url) as ledger:
            ledger.record(entry(end_user="u", ended_at=april - 1e-6, quota_tokens=2**40))
            ledger.record(entry(end_user="u", ended_at=april))
        async with opened(database_url) as ledger:
            assert spent(ledger) == [2**40, 2**40, 0]
            await ledger.load(USER, MONTH)
            await ledger.load(USER, month_of(april))
            assert (spent(ledger), spent(ledger, "2031-04")) == ([2**40] * 3, [10] * 3)
            days = [str(row.day) for row in (await report(ledger, "day")).data]
            assert days == ["2031-03-31", "2031-04-01"]

    asyncio.run(scenario())


def test_an_end_user_who_was_dropped_from_memory_is_loaded_again(database_url):
    async def scenario():
        async with opened(database_url, most_end_users=2) as ledger:
            await store(ledger, [entry(end_user="u")])
            await store(ledger, [entry(end_user=name) for name in "vw"])
            assert ledger.spent_tokens(USER, MONTH) == 0
            ledger.record(entry(end_user="u"))
            await ledger.load(USER, MONTH)
            assert ledger.spent_tokens(USER, MONTH) == 20

    asyncio.run(scenario())


@pytest.mark.parametrize("committed", [True, False])
def test_a_commit_with_an_unknown_outcome_counts_once(database_url, committed):
    async def scenario():
        async with opened(database_url) as ledger:
            writing = ledger.database.writing

            @asynccontextmanager
            async def breaking():
                ledger.database.writing = writing
                async with writing() as session:
                    yield session
                    if not committed:
                        raise StoreError("The connection broke.")
                raise StoreError("The connection broke.")

            ledger.database.writing = breaking
            with pytest.raises(StoreError):
                await store(ledger, [entry(end_user="u"), entry(end_user="u")])
            assert spent(ledger) == [20] * 3
            ledger.record(entry(end_user="u"))
            await until(lambda: asyncio.sleep(0, not ledger.backlog))
            assert (len(await rows(ledger)), spent(ledger)) == (3, [30] * 3)
            assert (await report(ledger)).total.quota_tokens == 30
        async with opened(database_url) as ledger:
            assert spent(ledger)[:2] == [30, 30]

    asyncio.run(scenario())


def test_a_reader_that_follows_the_cursor_gets_every_row_of_two_writers_once(database_url):
    entries = [entry(ended_at=NOW - index) for index in range(120)]

    async def write(ledger, own):
        for start in range(0, len(own), 3):
            await store(ledger, own[start : start + 3])

    async def scenario():
        async with opened(database_url) as one, opened(database_url) as two:
            writers = asyncio.gather(write(one, entries[::2]), write(two, entries[1::2]))
            seen, cursor, more = [], 0, True
            while more:
                written = writers.done()
                page = await export_page(one.database, cursor, 7)
                seen += [row.request_id for row in page.data]
                cursor, more = int(page.next_cursor), page.has_more or not written
            await writers
            assert sorted(seen) == sorted(each.request_id for each in entries)
            await store(one, [entry()])
            assert one.spent_tokens(TENANT, MONTH) == 1210

    asyncio.run(scenario())


def test_old_rows_roll_up_in_batches_and_reports_stay_the_same(database_url):
    later = NOW + REQUEST_ROW_DAYS * DAY_SECONDS
    old = [entry(ended_at=NOW - 1 - 900 * n, key_id=f"k{n % 3}") for n in range(BATCH_ROWS + 30)]

    async def scenario():
        async with opened(database_url) as ledger:
            await store(ledger, [entry(request_id="young"), *old])
            before = await report(ledger, "tenant", "key", "day")
            cursor = int((await rows(ledger))[-1].cursor)
            assert await remove_requests(ledger.database, NOW, 10) == 10
        async with opened(database_url, now=later) as ledger:

            async def only_the_young_row_is_left():
                return [row.request_id for row in await rows(ledger)] == ["young"]

            await until(only_the_young_row_is_left)
            assert await report(ledger, "tenant", "key", "day") == before
            assert before.total.requests == len(old) + 1
            await store(ledger, [entry(request_id="new", ended_at=later)])
            page = await export_page(ledger.database, cursor, 10)
            assert [row.request_id for row in page.data] == ["new"]

    asyncio.run(scenario())


def test_an_outage_is_buffered_up_to_the_bound_and_then_written(postgres):
    async def scenario():
        async with opened(postgres.new_database(), most_buffered=3) as ledger:
            await store(ledger, [entry()])
            with postgres.stopped():
                await ledger.load(USER, MONTH)
                accepting = []
                for _ in range(4):
                    with pytest.raises(StoreError):
                        await store(ledger, [entry(end_user="u")])
                    accepting.append(ledger.accepting)
                assert (accepting, spent(ledger)) == ([True, True, False, False], [50, 50, 40])
            await until(lambda: asyncio.sleep(0, ledger.accepting))
            assert (len(await rows(ledger)), spent(ledger)) == (5, [50, 50, 40])

    asyncio.run(scenario())


def test_a_stop_during_an_outage_spills_and_the_next_start_takes_it_up_once(postgres, tmp_path):
    url, spill = postgres.new_database(), tmp_path / "spill.jsonl"

    async def scenario():
        try:
            async with opened(url, spill) as ledger:
                postgres.stop()
                ledger.record(entry(tenant_name="é\u2028"))
                ledger.record(entry())
        finally:
            postgres.start()
        (written,) = tmp_path.iterdir()
        assert written.stat().st_mode & 0o777 == 0o600
        saved = written.read_bytes()
        for content in (saved, codecs.BOM_UTF8 + saved.replace(b"\n", b"\r\n\r\n")):
            spill.write_bytes(content)
            async with opened(url, spill) as ledger:
                assert [row.tenant_name for row in await rows(ledger)] == ["é\u2028", "acme"]
                assert spent(ledger)[:2] == [20, 20]
            assert list(tmp_path.iterdir()) == []

    asyncio.run(scenario())


def test_a_stop_spills_without_waiting_for_a_database_that_hangs(postgres, tmp_path):
    url, spill = postgres.new_database(), tmp_path / "spill.jsonl"

    async def scenario():
        async with opened(url, spill) as ledger:
            with postgres.frozen():
                ledger.record(entry())
                closing = asyncio.create_task(ledger.close())
                await until(lambda: asyncio.sleep(0, any(tmp_path.iterdir())))
                assert not closing.done()
            await closing
        async with opened(url, spill) as ledger:
            assert (len(await rows(ledger)), spent(ledger)[:2]) == (1, [10, 10])

    asyncio.run(scenario())


def stop_with_unwritten(spill, *entries):
    """Another server, which has the same data folder and never wrote to the database."""
    ledger = Ledger(None, spill)
    for each in entries:
        ledger.record(each)
    ledger._spill()


def stored_after_a_start(folder):
    async def scenario():
        async with opened(f"sqlite:///{folder / 'kvgrove.db'}", folder / "spill.jsonl") as ledger:
            return sorted(row.tenant_name for row in await rows(ledger))

    return asyncio.run(scenario())


def test_two_servers_that_spill_into_one_folder_at_once_lose_nothing(tmp_path, monkeypatch):
    spill, fsync = tmp_path / "spill.jsonl", os.fsync

    def interrupted(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        stop_with_unwritten(spill, entry(tenant_name="second"))

    monkeypatch.setattr(os, "fsync", interrupted)
    stop_with_unwritten(spill, entry(tenant_name="first"))
    assert stored_after_a_start(tmp_path) == ["first", "second"]


def test_a_start_keeps_what_another_server_spills_meanwhile(tmp_path, monkeypatch):
    spill = tmp_path / "spill.jsonl"

    async def interrupted(database, entries):
        monkeypatch.setattr("kvgrove_tenants.usage.ledger.write_batch", write_batch)
        stop_with_unwritten(spill, entry(tenant_name="second"))
        return await write_batch(database, entries)

    stop_with_unwritten(spill, entry(tenant_name="first"))
    monkeypatch.setattr("kvgrove_tenants.usage.ledger.write_batch", interrupted)
    assert "first" in stored_after_a_start(tmp_path)
    assert stored_after_a_start(tmp_path) == ["first", "second"]


def test_a_damaged_spill_stops_the_start_and_is_kept(tmp_path):
    spill, content = tmp_path / "spill.jsonl", msgspec.json.encode(entry()) + b'\n{"request_id'
    spill.write_bytes(content)

    async def scenario():
        async with opened(f"sqlite:///{tmp_path / 'kvgrove.db'}", spill):
            pass

    with pytest.raises(StoreError, match=r"Line 2 .*spill\.jsonl"):
        asyncio.run(scenario())
    assert spill.read_bytes() == content
