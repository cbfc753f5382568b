import asyncio
import codecs
import errno
import os
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import msgspec
import pytest

from kvgrove_tenants.db.database import Database
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.usage import ledger as ledger_module
from kvgrove_tenants.usage.batches import BATCH_ROWS, remove_requests
from kvgrove_tenants.usage.export import export_page
from kvgrove_tenants.usage.ledger import REQUEST_ROW_DAYS, Ledger
from kvgrove_tenants.usage.recorder import JournalRecord
from kvgrove_tenants.usage.scopes import end_user_scope, key_scope, tenant_scope
from kvgrove_tenants.usage.tables import UsageMonthRow
from tests.tenants.usage.entries import (
    DAY_SECONDS,
    MONTH,
    NOW,
    crash,
    entry,
    opened,
    report,
    rows,
    store,
    until,
)

TENANT, KEY, USER = tenant_scope("t"), key_scope("k"), end_user_scope("t", "u")


def spent(ledger, month=MONTH):
    return [ledger.spending.tokens((scope, month)) for scope in (TENANT, KEY, USER)]


def journals(folder):
    return sorted(folder.glob("*.journal"))


def fail_file_writes(patch):
    def failing(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "pwrite", failing)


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
            assert (spent(ledger), spent(ledger, "2031-04")) == ([2**40] * 3, [10] * 3)
            days = [str(row.day) for row in (await report(ledger, "day")).data]
            assert days == ["2031-03-31", "2031-04-01"]

    asyncio.run(scenario())


def test_end_users_totals_go_with_the_request_rows(database_url):
    async def scenario():
        async with opened(database_url) as ledger:
            await store(ledger, [entry(end_user="u")])
        async with opened(database_url, now=NOW + (REQUEST_ROW_DAYS + 31) * DAY_SECONDS) as ledger:

            async def stored(scope):
                async with ledger.database.reading() as session:
                    return await session.get(UsageMonthRow, {"scope": scope, "month": MONTH})

            async def is_gone():
                return not await stored(USER)

            await until(is_gone)
            assert (await stored(TENANT)).quota_tokens == 10

    asyncio.run(scenario())


@pytest.mark.parametrize("committed", [True, False])
def test_a_commit_with_an_unknown_outcome_counts_once(database_url, committed):
    async def scenario():
        async with opened(database_url) as ledger:
            await until(lambda: ledger._expire_at)  # the one other write of a start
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
            await until(lambda: not ledger.backlog)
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
            assert spent(one)[0] == 1210

    asyncio.run(scenario())


def test_old_rows_roll_up_in_batches_and_reports_stay_the_same(database_url):
    later = NOW + REQUEST_ROW_DAYS * DAY_SECONDS
    old = [entry(ended_at=NOW - 1 - 900 * n, key_id=f"k{n % 3}") for n in range(BATCH_ROWS + 30)]

    async def scenario():
        async with opened(database_url) as ledger:
            await store(ledger, [entry(request_id="young"), *old])
            before = await report(ledger, "tenant", "key", "day")
            cursor = int((await rows(ledger))[-1].cursor)
            async with ledger.database.writing() as session:
                assert await remove_requests(await session.connection(), NOW, 10) == 10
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
                accepting = []
                for _ in range(4):
                    with pytest.raises(StoreError):
                        await store(ledger, [entry(end_user="u")])
                    accepting.append(ledger.problem is None)
                assert (accepting, spent(ledger)) == ([True, True, False, False], [50, 50, 40])
            await until(lambda: ledger.problem is None)
            assert (len(await rows(ledger)), spent(ledger)) == (5, [50, 50, 40])

    asyncio.run(scenario())


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_a_stop_in_an_outage_leaves_the_journal_and_the_next_start_takes_it_up_once(
    postgres, tmp_path, monkeypatch, outage
):
    monkeypatch.setattr(ledger_module, "_CLOSE_PATIENCE_SECONDS", 0.2)
    url = postgres.new_database()

    async def scenario():
        database = await Database.open(url)
        ledger = Ledger(database, tmp_path, clock=lambda: NOW)
        await ledger.start()
        with getattr(postgres, outage)():
            ledger.record(entry(tenant_name="é\u2028\n"))
            ledger.record(entry())
            await ledger.close()
        await database.close()
        monkeypatch.undo()
        (left,) = journals(tmp_path)
        saved = left.read_bytes()
        for _ in range(2):
            left.write_bytes(saved)
            async with opened(url, tmp_path) as ledger:
                assert [row.tenant_name for row in await rows(ledger)] == ["é\u2028\n", "acme"]
                assert spent(ledger)[:2] == [20, 20]
            assert list(tmp_path.iterdir()) == []

    asyncio.run(scenario())


def test_a_running_gateway_bills_what_a_killed_one_served(database_url, tmp_path):
    stored, ended = entry(request_id="stored"), entry(request_id="ended")
    open_stream = entry(request_id="open", outcome="failed", output_tokens=3)

    def progress(ledger, each, **changes):
        record = JournalRecord(msgspec.structs.replace(each, **changes))
        ledger.note_progress(each.request_id, lambda: record)

    async def scenario():
        async with opened(database_url, tmp_path) as survivor:
            doomed = Ledger(survivor.database, tmp_path, clock=lambda: NOW)
            await doomed.start()
            for each in (stored, ended, open_stream):
                progress(doomed, each, output_tokens=1)
            await until(lambda: doomed._recorder.holds("open"))
            await store(doomed, [stored])
            progress(doomed, open_stream)
            doomed._recorder.checkpoint()
            assert len(journals(tmp_path)) == 2
            doomed.record(ended)
            await crash(doomed)
            await until(lambda: len(journals(tmp_path)) == 1)
            billed = {
                row.request_id: (row.outcome, row.output_tokens) for row in await rows(survivor)
            }
            assert billed == {
                "stored": ("completed", 7),
                "ended": ("completed", 7),
                "open": ("failed", 3),
            }
            assert spent(survivor)[0] == (await report(survivor)).total.quota_tokens == 30

    asyncio.run(scenario())


def test_work_is_refused_while_the_journal_cannot_be_made_or_written(tmp_path, monkeypatch):
    async def scenario():
        fail_file_writes(monkeypatch)
        async with opened(f"sqlite:///{tmp_path / 'kvgrove.db'}", tmp_path) as ledger:
            assert "No space left" in ledger.problem
            monkeypatch.undo()
            await until(lambda: ledger.problem is None)

            fail_file_writes(monkeypatch)
            await store(ledger, [entry()])
            assert "cannot record usage" in ledger.problem
            monkeypatch.undo()
            await until(lambda: ledger.problem is None)
            assert len(await rows(ledger)) == 1

    asyncio.run(scenario())


def test_a_stop_that_loses_usage_fails(postgres, tmp_path, monkeypatch):
    async def scenario():
        async with opened(postgres.new_database(), tmp_path) as ledger:
            postgres.stop()
            ledger.record(entry())
            fail_file_writes(monkeypatch)
            ledger.record(entry())

    try:
        with pytest.raises(StoreError, match="usage of 1 requests is lost"):
            asyncio.run(scenario())
    finally:
        postgres.start()


def test_a_folder_that_cannot_hold_a_journal_stops_the_start(tmp_path):
    (tmp_path / "file").touch()

    async def scenario():
        async with opened(f"sqlite:///{tmp_path / 'kvgrove.db'}", tmp_path / "file" / "data"):
            pass

    with pytest.raises(StoreError, match="Choose another --data-dir"):
        asyncio.run(scenario())


def test_an_earlier_releases_unwritten_usage_is_stored_once(database_url, tmp_path):
    lines = msgspec.json.Encoder().encode_lines([entry(tenant_name="é\u2028"), entry()])
    edited = codecs.BOM_UTF8 + lines.replace(b"\n", b"\r\n\r\n")
    (tmp_path / "unwritten-usage.jsonl").write_bytes(lines)
    (tmp_path / "unwritten-usage-0a1b.jsonl").write_bytes(edited)

    async def scenario():
        async with opened(database_url, tmp_path) as ledger:
            assert [row.tenant_name for row in await rows(ledger)] == ["é\u2028", "acme"]
            assert spent(ledger)[:2] == [20, 20]

    asyncio.run(scenario())
    assert not list(tmp_path.glob("unwritten*"))


def test_damaged_unwritten_usage_stops_the_start_and_is_kept(tmp_path):
    spill = tmp_path / "unwritten-usage.jsonl"
    content = msgspec.json.encode(entry()) + b'\n{"request_id'
    spill.write_bytes(content)

    async def scenario():
        async with opened(f"sqlite:///{tmp_path / 'kvgrove.db'}", tmp_path):
            pass

    with pytest.raises(StoreError, match=r"Line 2 .*unwritten-usage\.jsonl"):
        asyncio.run(scenario())
    assert spill.read_bytes() == content
