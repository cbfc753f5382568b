import os
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from kvgrove.gateway.authentication import Authenticator
from kvgrove_tenants.crypto import rotation
from kvgrove_tenants.crypto.master_key import read_keys, unlock
from kvgrove_tenants.crypto.rotation import rotate
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.db.tables import TenantRow
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.stored.responses.parts import seal_part
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.warmups import ScriptKey, WarmupStore

OLD, NEW = "ab" * 32, "cd" * 32
OPERATORS = ScriptKey("", "support")


class Site:
    def __init__(self, url, file):
        self.url, self.file, self.stack = url, file, AsyncExitStack()

    async def start(self, given=None):
        database = await Database.connect(self.url)
        self.stack.push_async_callback(database.close)
        store = TenantStore(database, await unlock(database, given, self.file))
        auth = Authenticator(store, None)
        await auth.directory.catch_up()
        store.log.followers.append(auth.directory.catch_up)
        scripts = WarmupStore(store.log, store.vault)
        return SimpleNamespace(database=database, store=store, auth=auth, scripts=scripts)

    async def fill(self, server):
        self.tenant = await server.store.tenants.create(ROOT, "acme", {}, "signup")
        caller = await server.auth.tenant(self.tenant.api_key)
        parts = [seal_part(caller, "resp", name, b"said") for name in ("input", "output", "reply")]
        await ResponseStore(server.database).add(caller, parts)
        await server.scripts.put(OPERATORS, {"": b"for all", self.tenant.id: b"for one"}, ROOT)
        await server.scripts.put(ScriptKey(self.tenant.id, "own"), {self.tenant.id: b"own"}, None)
        return await self.secrets(server)

    async def secrets(self, server):
        """All that rests on the master key."""
        await server.auth.directory.catch_up()
        caller = await server.auth.tenant(self.tenant.api_key)
        found = await ResponseStore(server.database).find(caller.tenant_id, "reply", ["resp"])
        assert found["resp"].open(caller) == b"said"
        return (
            caller,
            (await server.store.tenants.create(ROOT, "acme", {}, "signup")).api_key,
            (await server.scripts.get(OPERATORS)).parts,
            (await server.scripts.get(ScriptKey(caller.tenant_id, "own"))).parts,
            server.auth.directory.cache_key(caller.tenant_id),
            server.store.vault.operator_key("anything"),
        )


@pytest.fixture
def site(run, database_url, tmp_path):
    site = Site(database_url, tmp_path / "keys" / "master.key")
    yield site
    run(site.stack.aclose())


def test_a_server_runs_through_a_rotation_of_its_file_and_the_old_key_opens_nothing(run, site):
    async def scenario():
        running = await site.start()
        before, old = await site.fill(running), site.file.read_text()
        (retired,) = (await rotate(running.database, None, site.file)).retired_files
        assert retired.read_text() == old != site.file.read_text()
        assert {each.stat().st_mode & 0o777 for each in site.file.parent.iterdir()} == {0o600}

        late = await running.store.tenants.create(ROOT, "late", {})
        await running.scripts.put(ScriptKey("", "late"), {"": b"late"}, ROOT)
        restarted = await site.start()
        assert await site.secrets(running) == await site.secrets(restarted) == before
        assert await restarted.auth.tenant(late.api_key)
        assert (await restarted.scripts.get(ScriptKey("", "late"))).parts == {"": b"late"}

        with pytest.raises(StoreError, match="is not the one"):
            await site.start(old)
        async with running.database.reading() as session:
            rows = (await session.execute(select(TenantRow.id, TenantRow.wrapped_data_key))).all()
        assert [Vault(bytes.fromhex(old)).opens(*row) for row in rows] == [False, False]

    run(scenario())


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_with_the_variable_a_server_that_lacks_the_new_key_stores_nothing_under_the_old(
    run, site, caplog
):
    async def scenario():
        forgotten, prepared = await site.start(OLD), await site.start(f"{NEW}, {OLD}")
        before = await site.fill(forgotten)
        with pytest.raises(StoreError, match="NEW,OLD"):
            await rotate(prepared.database, OLD, site.file)
        first = await rotate(prepared.database, f"{NEW},{OLD}", site.file)
        again = await rotate(prepared.database, f"{NEW},{OLD}", site.file)
        assert first.old_fingerprint != first.new_fingerprint == again.old_fingerprint
        assert await site.secrets(prepared) == await site.secrets(await site.start(NEW)) == before
        assert not site.file.parent.exists()

        await prepared.store.tenants.update(ROOT, "acme", {"suspended": True})
        await forgotten.auth.directory.catch_up()
        caller = await forgotten.auth.tenant(site.tenant.api_key)
        assert (caller.config.suspended, caller.storage_key) == (True, before[0].storage_key)
        assert "lacks the new one" in caplog.text
        with pytest.raises(StoreError, match="this server lacks"):
            await forgotten.store.tenants.create(ROOT, "late", {})
        with pytest.raises(StoreError, match="this server lacks"):
            await forgotten.scripts.put(OPERATORS, {"": b""}, ROOT)

    run(scenario())


class Crash(BaseException):
    pass


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_crash_at_any_step_leaves_a_server_able_to_start_and_a_second_run_finishes(
    run, site, monkeypatch
):
    steps_left = -1

    def crashing(function):
        def step(*arguments):
            nonlocal steps_left
            steps_left -= 1
            if steps_left == -1:
                raise Crash
            return function(*arguments)

        return step

    # Before and after each renaming, and inside the transaction.
    monkeypatch.setattr(os, "fsync", crashing(os.fsync))
    monkeypatch.setattr(
        rotation, "reseal_operator_scripts", crashing(rotation.reseal_operator_scripts)
    )

    async def scenario():
        nonlocal steps_left
        server = await site.start()
        before = await site.fill(server)
        for step in range(7):
            (old,), steps_left = read_keys(None, site.file), step
            with pytest.raises(Crash):
                await rotate(server.database, None, site.file)
            assert await site.secrets(await site.start()) == before
            await rotate(server.database, None, site.file)
            (new,) = read_keys(None, site.file)
            assert new != old
            assert old.hex() + "\n" in [each.read_text() for each in site.file.parent.glob("*-*")]
        steps_left = 7
        await rotate(server.database, None, site.file)  # there is no further step
        assert not list(site.file.parent.glob(".*"))

    run(scenario())
