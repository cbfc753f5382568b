"""Transactions, outages and migrations, on both kinds of database."""

import asyncio
import socket
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing

import pytest
from sqlalchemy import text

from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.paging import PageQuery
from kvgrove_tenants.db.tables import InstallationRow
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.errors import StoreError
from tests.postgres import PASSWORD
from tests.revisions import upgrade_to_later_release


@asynccontextmanager
async def opened(url, **options):
    database = await Database.open(url, **options)
    try:
        yield database
    finally:
        await database.close()


async def count(session):
    value = await session.scalar(text("SELECT value FROM installation WHERE name = 'count'"))
    return int(value or 0)


async def read(database):
    async with database.reading() as session:
        return await count(session)


async def increment(database):
    async with database.writing() as session:
        await session.merge(InstallationRow(name="count", value=str(await count(session) + 1)))


def test_writers_exclude_each_other_and_a_reader_keeps_its_snapshot(database_url):
    async def check():
        async with opened(database_url) as one, opened(database_url) as other:
            assert database_url.startswith(one.dialect)
            async with one.reading() as session:
                assert await count(session) == 0
                await asyncio.gather(*(increment(each) for each in [one, other] * 15))
                assert await count(session) == 0
            assert await read(one) == 30

    asyncio.run(check())


START = """
import asyncio, pathlib, sys
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.crypto.master_key import unlock

async def start():
    print("waiting", flush=True)
    input()
    database = await Database.connect(sys.argv[1])
    print((await unlock(database, None, pathlib.Path(sys.argv[2]))).fingerprint)
    await database.close()

asyncio.run(start())
"""


def test_processes_that_start_at_once_migrate_once_and_share_one_master_key(database_url, tmp_path):
    command = [sys.executable, "-c", START, database_url, tmp_path / "keys" / "master.key"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    starts = [subprocess.Popen(command, **pipes) for _ in range(3)]
    for start in starts:
        assert start.stdout.readline() == "waiting\n"
    for start in starts:
        print(file=start.stdin, flush=True)
    fingerprints = {start.communicate()[0] for start in starts}
    assert [start.returncode for start in starts] == [0, 0, 0]
    assert len(fingerprints) == 1
    assert [file.name for file in (tmp_path / "keys").iterdir()] == ["master.key"]


def test_a_release_runs_through_a_compatible_upgrade_and_starts_again_after_it(
    database_url, tmp_path
):
    async def check():
        async with opened(database_url) as running:
            store = TenantStore(running, Vault(bytes(32)))
            await store.tenants.create(SUPPLIED_ADMIN, "before", {})
            await upgrade_to_later_release(database_url, tmp_path, compatible=True)
            await store.tenants.create(SUPPLIED_ADMIN, "after", {})
        async with opened(database_url) as rolled_back:
            state = await rolled_back.schema_state()
            assert (state.revision, state.standing) == ("9000", "compatible")
            # SQLite has rebuilt the table of tenants, to which their keys refer.
            store = TenantStore(rolled_back, Vault(bytes(32)))
            for name in ("before", "after"):
                assert len((await store.keys.page(name, PageQuery())).data) == 1

    asyncio.run(check())


def test_a_newer_schema_that_declares_nothing_is_refused(database_url, tmp_path):
    asyncio.run(upgrade_to_later_release(database_url, tmp_path, compatible=False))
    with pytest.raises(StoreError, match=r"from a newer kvgrove.*'9000'"):
        asyncio.run(Database.open(database_url))


def test_a_revision_that_fails_half_way_changes_nothing(database_url, tmp_path):
    async def check():
        with pytest.raises(StoreError, match="absent"):
            await upgrade_to_later_release(
                database_url, tmp_path, compatible=True, last_step="op.drop_table('absent')"
            )
        async with opened(database_url) as database, database.reading() as session:
            assert (await database.schema_state()).standing == "current"
            columns = (await session.execute(text("SELECT * FROM tenants"))).keys()
            assert "colour" not in columns

    asyncio.run(check())


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_an_outage_of_postgresql_is_an_error_and_ends_by_itself(postgres, outage):
    url = postgres.new_database()

    async def check():
        await (await Database.open(url)).close()
        async with opened(url, timeout_seconds=1.5) as database:
            await asyncio.gather(increment(database), read(database))
            with getattr(postgres, outage)():
                # One timeout after another, the writers would outlast the test's own.
                calls = [call(database) for call in [increment] * 500 + [read] * 20]
                errors = await asyncio.gather(*calls, return_exceptions=True)
            assert {type(error) for error in errors} == {StoreError}
            assert not any(PASSWORD in str(error) for error in errors)
            await increment(database)
            assert await read(database) == 2

    asyncio.run(check())


def test_a_restart_of_postgresql_between_two_calls_fails_neither(postgres):
    async def check():
        async with opened(postgres.new_database()) as database:
            await increment(database)
            await asyncio.to_thread(postgres.stop)
            await asyncio.to_thread(postgres.start)
            assert await read(database) == 1

    asyncio.run(check())


def test_a_locked_sqlite_file_fails_writers_and_serves_readers(tmp_path):
    async def check():
        async with opened(f"sqlite:///{tmp_path}/a.db", timeout_seconds=0.5) as database:
            with closing(sqlite3.connect(tmp_path / "a.db")) as other:
                other.execute("BEGIN IMMEDIATE")
                calls = [increment(database) for _ in range(1000)]
                errors = await asyncio.gather(*calls, return_exceptions=True)
                assert all("database is locked" in str(error) for error in errors)
                assert await read(database) == 0
            await increment(database)

    asyncio.run(check())


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hunter2", "cannot be parsed"),
        ("mysql://user:hunter2@HOST/name", "mysql is not a supported"),
        ("sqlite://user:hunter2@HOST/name", "names no file"),
        ("postgres://user:hunter2@HOST/name?sslmode=disable", "Cannot read the database"),
        ("postgresql+psycopg://user@HOST/name?password=hunter2", "Cannot read the database"),
        ("postgresql://user:hunter2@HOST/name?sslmode=maybe", "sslmode"),
        ("postgresql://user:hunter2@HOST/name?port=many&host=", "the database"),
        ("postgresql://user:a@hunter2@HOST/name", "%40"),
        ("postgresql://user:1/hunter2@HOST/name", "%2F"),
        ("postgresql://user:1?hunter2@HOST/name", "%3F"),
        ("postgresql://user:1#hunter2@HOST/name", "%23"),
        ("postgresql://user:[hunter2]@HOST/name", "cannot be parsed"),
        ("postgresql://user@HOST/name?password=a&hunter2", "%26"),
        ("postgresql://user:hunter2/name", "cannot be parsed"),
    ],
)
def test_a_url_that_cannot_work_is_explained_without_its_password(url, cause):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(StoreError, match=cause) as caught:
            asyncio.run(Database.open(url.replace("HOST", f"127.0.0.1:{deaf.getsockname()[1]}")))
    assert "hunter2" not in str(caught.value)


def test_postgresqls_refusals_are_passed_on(postgres):
    with pytest.raises(StoreError, match='database "absent" does not exist'):
        asyncio.run(Database.open(postgres.url("absent")))
    with pytest.raises(StoreError, match="password authentication failed") as caught:
        asyncio.run(Database.open(postgres.url("postgres").replace(PASSWORD, "hunter2")))
    assert "hunter2" not in str(caught.value)
