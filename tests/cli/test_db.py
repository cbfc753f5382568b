import asyncio
import re
import shutil
import sqlite3
import stat
import threading
from contextlib import closing
from pathlib import Path

import pytest

from kvgrove_tenants.crypto.master_key import unlock
from kvgrove_tenants.db.database import Database
from tests.postgres import PASSWORD
from tests.revisions import upgrade_to_later_release
from tests.serving import wait_until

FILE = Path("kvgrove-data/kvgrove.db")
KEY_FILE = Path("kvgrove-data/master.key")


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def notes(path):
    return [value for (value,) in sql(path, "SELECT value FROM notes")]


async def start(url=f"sqlite:///{FILE}"):
    database = await Database.connect(url)
    try:
        return (await unlock(database, None, KEY_FILE)).fingerprint
    finally:
        await database.close()


@pytest.fixture
def backup(kvgrove):
    """A backup that notes "old", of a database that has since noted "new"."""
    asyncio.run(start())
    sql(FILE, "CREATE TABLE notes AS SELECT 'old' AS value")
    kvgrove("db", "backup", "a 100%? é.db")
    sql(FILE, "UPDATE notes SET value = 'new'")
    return Path("a 100%? é.db")


def test_upgrade_and_current_follow_the_schema(kvgrove, database_url, tmp_path):
    upgraded = kvgrove("db", "upgrade", "--database-url", database_url).output
    assert "(up to date)" in upgraded
    assert PASSWORD not in upgraded
    assert kvgrove("db", "current", KVGROVE_DATABASE_URL=database_url).output == upgraded
    asyncio.run(upgrade_to_later_release(database_url, tmp_path, compatible=False))
    assert "9000" in kvgrove("db", "current", "--database-url", database_url, status=1).stdout
    assert "newer" in kvgrove("db", "upgrade", "--database-url", database_url, status=1).stderr


@pytest.mark.parametrize("words", [["current"], ["backup", "copy.db"]])
def test_looking_for_a_database_creates_none(kvgrove, tmp_path, words):
    assert "There is no database at" in kvgrove("db", *words, status=1).stderr
    assert not list(tmp_path.iterdir())


def test_a_backup_under_load_is_one_moment_in_one_private_file(kvgrove, tmp_path):
    asyncio.run(start())
    sql(FILE, "CREATE TABLE entries (amount, padding)")
    commits, done = [], threading.Event()

    def write():
        with closing(sqlite3.connect(FILE)) as connection:
            while not done.is_set():
                with connection:
                    for amount in (1, -1):
                        connection.execute(
                            "INSERT INTO entries VALUES (?, zeroblob(9000))", [amount]
                        )
                commits.append(True)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        wait_until(lambda: len(commits) > 20, "some writes")
        committed = len(commits)
        assert "master key is not in the backup" in kvgrove("db", "backup", "copy.db").stdout
        assert writer.is_alive()
    finally:
        done.set()
        writer.join()
    [(total, rows)] = sql("copy.db", "SELECT sum(amount), count(*) FROM entries")
    assert total == 0
    assert rows >= 2 * committed
    assert {path.name for path in tmp_path.iterdir()} == {"copy.db", "kvgrove-data"}
    assert stat.S_IMODE(Path("copy.db").stat().st_mode) == 0o600
    assert KEY_FILE.read_bytes().strip() not in Path("copy.db").read_bytes()


def test_a_backup_replaces_nothing(kvgrove, backup):
    assert "exists" in kvgrove("db", "backup", backup, status=1).stderr
    assert notes(backup) == ["old"]


def test_a_restore_keeps_what_it_replaces_with_the_journal_of_a_killed_server(kvgrove, backup):
    with closing(sqlite3.connect(FILE, isolation_level=None)) as connection:
        connection.execute("UPDATE notes SET value = 'journalled'")
        shutil.copytree(FILE.parent, "killed")
    said = kvgrove("db", "restore", backup, "--data-dir", "killed").stdout
    assert notes("killed/kvgrove.db") == ["old"]
    assert notes(re.search(r"kept as (.*)\.", said)[1]) == ["journalled"]
    assert stat.S_IMODE(Path("killed/kvgrove.db").stat().st_mode) == 0o600


def test_a_restore_replaces_a_damaged_database_or_a_lost_one(kvgrove, backup):
    FILE.write_text("damaged")
    kvgrove("db", "restore", backup)
    assert notes(FILE) == ["old"]
    assert "master key" in kvgrove("db", "restore", backup, "--data-dir", "fresh").stderr
    assert asyncio.run(start("sqlite:///fresh/kvgrove.db")) == asyncio.run(start())


def test_a_restore_is_refused_while_the_database_is_open(kvgrove, backup):
    with asyncio.Runner() as runner:
        database = runner.run(Database.open(f"sqlite:///{FILE}"))
        try:
            assert "Stop the server" in kvgrove("db", "restore", backup, status=1).stderr
        finally:
            runner.run(database.close())
    assert notes(FILE) == ["new"]
    kvgrove("db", "restore", backup)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.write_bytes(b""), "not a backup of a kvgrove database"),
        (lambda file: file.write_bytes(b"text" * 999), "not a database"),
        (lambda file: file.write_bytes(file.read_bytes()[:-8192]), "malformed"),
        (lambda file: file.write_bytes(file.read_bytes()[:-4096] + b"\xff" * 4096), "Cannot"),
        (lambda file: sql(file, "DROP TABLE tenants"), "no such table: tenants"),
        (lambda file: KEY_FILE.write_text("ab" * 32), "is not the one"),
        (
            lambda file: asyncio.run(
                upgrade_to_later_release(f"sqlite:///{file}", Path(), compatible=False)
            ),
            "newer kvgrove",
        ),
    ],
)
def test_a_backup_that_would_not_start_is_refused(kvgrove, backup, spoil, cause):
    file = backup.rename("copy.db")
    spoil(file)
    before = set(FILE.parent.iterdir())
    assert cause in kvgrove("db", "restore", file, status=1).stderr
    assert set(FILE.parent.iterdir()) == before
    assert notes(FILE) == ["new"]


def test_postgresql_is_copied_with_the_tools_that_the_commands_name(kvgrove, postgres):
    original, copy = postgres.new_database(), postgres.new_database()
    fingerprint = asyncio.run(start(original))
    for command, url in [("backup", original), ("restore", copy)]:
        advice = kvgrove("db", command, "dump", "--database-url", url, status=1).stderr
        assert PASSWORD not in advice
        words = advice.rpartition(": ")[2].replace("FILE", "dump").replace("URL", url).split()
        postgres.run(*words)
    assert "up to date" in kvgrove("db", "current", "--database-url", copy).stdout
    assert asyncio.run(start(copy)) == fingerprint


def test_a_backup_from_before_a_rotation_is_restored_with_the_retired_key(kvgrove, backup):
    old = asyncio.run(start())
    retired = Path(f"{KEY_FILE}.retired-{old}")
    assert retired.name in kvgrove("db", "rotate-key").output
    assert asyncio.run(start()) != old
    assert retired.name in kvgrove("db", "restore", backup, status=1).stderr

    KEY_FILE.write_text(f"{KEY_FILE.read_text()},{retired.read_text()}")
    kvgrove("db", "restore", backup)
    assert asyncio.run(start()) == old
    assert f"from fingerprint {old}" in kvgrove("db", "rotate-key").output


def test_a_start_prints_the_absolute_path_of_its_database(server):
    assert f"Opening the database {server.log_path.parent}/data/kvgrove.db\n" in server.log()


def test_the_command_revokes_a_key_while_the_database_is_locked(admin, server, status_with):
    key = server.new_tenant("acme")
    folder = server.log_path.parent / "data"
    with closing(sqlite3.connect(folder / "kvgrove.db")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert "in force on this gateway" in admin("key", "revoke", "acme", "default").stderr
        assert status_with(key) == 401
        assert list(folder.glob("pending-revocation.*"))
    wait_until(lambda: not list(folder.glob("pending-revocation.*")), "the revocation's storing")
    assert sql(folder / "kvgrove.db", "SELECT id FROM tenant_keys") == []
