import importlib
import pkgutil

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect, text

import kvgrove_tenants
from kvgrove_migrations.schema import alembic_config
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import Row
from kvgrove_tenants.errors import StoreError


def test_the_migrations_build_exactly_the_tables_and_undo_them(run, gateway):
    store, auth = gateway
    for module in pkgutil.walk_packages(kvgrove_tenants.__path__, "kvgrove_tenants."):
        importlib.import_module(module.name)  # its rows join the metadata

    def check(connection):
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []
        command.downgrade(alembic_config(connection), "base")
        assert inspect(connection).get_table_names() == ["alembic_version"]

    async def in_transaction():
        await auth.close()
        async with store.database.writing() as session:
            await (await session.connection()).run_sync(check)

    run(in_transaction())


def test_a_lost_table_stops_the_start(run, gateway, database_url):
    store, _ = gateway

    async def drop():
        async with store.database.writing() as session:
            await session.execute(text("DROP TABLE idempotency"))

    run(drop())
    with pytest.raises(StoreError, match="idempotency"):
        run(Database.open(database_url))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 99,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-4096] + b"\xff" * 4096,
    ],
)
def test_a_damaged_file_is_refused_and_left_as_it_is(run, tmp_path, damage):
    path = tmp_path / "kvgrove.db"
    run(run(Database.open(f"sqlite:///{path}")).close())
    assert path.stat().st_mode & 0o077 == 0
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(StoreError, match=r"kvgrove\.db is damaged"):
        run(Database.open(f"sqlite:///{path}"))
    assert path.read_bytes() == damaged
