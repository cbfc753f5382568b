import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, inspect

from kvgrove_migrations.schema import alembic_config
from kvgrove_tenants.errors import InvalidName, NameTaken, StoreError
from kvgrove_tenants.keys import digest
from kvgrove_tenants.store import Admin, FirstKeys, TenantStore
from kvgrove_tenants.tables import Row


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "kvgrove.db"


async def opened(path, action):
    store = await TenantStore.open(f"sqlite:///{path}")
    try:
        return await action(store)
    finally:
        await store.close()


def on_store(path, action=TenantStore.tenants):
    return asyncio.run(opened(path, action))


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_the_migrations_build_exactly_the_tables_and_undo_them(path):
    on_store(path)
    engine = create_engine(f"sqlite:///{path}")
    with engine.begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []
        command.downgrade(alembic_config(connection), "base")
        assert inspect(connection).get_table_names() == ["alembic_version"]
    engine.dispose()
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_the_first_revision_compiles_for_postgresql(capsys):
    context = MigrationContext.configure(dialect_name="postgresql", opts={"as_sql": True})
    with Operations.context(context):
        ScriptDirectory.from_config(alembic_config()).get_revision("0001").module.upgrade()
    assert capsys.readouterr().out.count("CREATE TABLE") == 3


def test_keys_survive_a_restart_and_are_stored_only_as_digests(path):
    tenant, first = on_store(path, lambda store: store.create_tenant("acme"))
    second = on_store(path, lambda store: store.add_key(tenant))
    admin = on_store(path, lambda store: store.ensure_admin_key("default")).admin_key
    keys = [first, second, admin]

    holders = on_store(
        path, lambda store: asyncio.gather(*(store.key_holder(digest(k)) for k in [*keys, "no"]))
    )
    assert holders == [tenant, tenant, Admin(), None]
    stored = b"".join(file.read_bytes() for file in path.parent.iterdir())
    assert digest(first).encode() in stored
    assert not any(key[-32:].encode() in stored for key in keys)
    assert path.stat().st_mode & 0o077 == 0


def test_a_name_that_is_used_again_gets_a_new_id(path):
    old, _ = on_store(path, lambda store: store.create_tenant("acme"))
    sql(path, "DELETE FROM tenants")
    new, _ = on_store(path, lambda store: store.create_tenant("acme"))
    assert new.id != old.id


def test_one_of_many_concurrent_creations_gets_the_name(path):
    def race(store):
        attempts = [store.create_tenant("acme") for _ in range(20)]
        return asyncio.gather(*attempts, return_exceptions=True)

    assert sum(isinstance(result, NameTaken) for result in on_store(path, race)) == 19
    assert sql(path, "SELECT count(*) FROM tenant_keys") == [(1,)]


def test_a_name_must_fit_a_url_and_a_log_line(path):
    async def check(store):
        for name in ["", " ", " a", "a/b", "a\nb", "a\0", "..", "\ud800", "x" * 129]:
            with pytest.raises(InvalidName):
                await store.create_tenant(name)

    on_store(path, check)


def test_simultaneous_first_starts_make_one_set_of_keys(path):
    async def race():
        starts = [opened(path, lambda store: store.ensure_admin_key("default")) for _ in range(4)]
        return await asyncio.gather(*starts)

    assert asyncio.run(race()).count(FirstKeys()) == 3


def test_a_start_waits_for_another_that_is_setting_up_the_file(path):
    path.parent.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        release = threading.Timer(0.2, other.rollback)
        release.start()
        try:
            assert on_store(path) == []
        finally:
            release.join()


def test_a_first_start_that_fails_leaves_no_key_behind(path):
    on_store(path)
    sql(path, "CREATE TRIGGER t BEFORE INSERT ON tenant_keys BEGIN SELECT RAISE(FAIL, 'full'); END")
    with pytest.raises(StoreError, match="full"):
        on_store(path, lambda store: store.ensure_admin_key("default"))
    assert sql(path, "SELECT id FROM admin_keys UNION SELECT id FROM tenants") == []


def test_a_migration_that_fails_changes_nothing(path):
    path.parent.mkdir()
    sql(path, "CREATE TABLE admin_keys (other)")
    with pytest.raises(StoreError, match="admin_keys already exists"):
        on_store(path)
    assert sql(path, "SELECT name FROM sqlite_master") == [("admin_keys",)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 99,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-4096] + b"\xff" * 4096,
    ],
)
def test_a_damaged_file_is_refused_and_left_as_it_is(path, damage):
    on_store(path)
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(StoreError, match=r"kvgrove\.db is damaged"):
        on_store(path)
    assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("UPDATE alembic_version SET version_num = '9999'", "newer kvgrove.*'9999'"),
        ("DROP TABLE tenant_keys", "no such table: tenant_keys"),
    ],
)
def test_a_schema_that_this_release_cannot_use_is_refused(path, change, cause):
    on_store(path)
    sql(path, change)
    with pytest.raises(StoreError, match=cause):
        on_store(path)


def test_a_url_that_cannot_work_is_explained_without_its_password(tmp_path):
    for url, cause in [
        ("secret", "cannot be parsed"),
        ("mysql://user:secret@localhost/db", "mysql is not a supported"),
        ("sqlite://", "names no file"),
        (f"sqlite:///{tmp_path}", "Cannot open"),
    ]:
        with pytest.raises(StoreError, match=cause) as caught:
            asyncio.run(TenantStore.open(url))
        assert "secret" not in str(caught.value)
