"""After a deletion, the tables and SQLite's files are searched for all that the tenant left."""

import subprocess
from pathlib import Path

import pytest
from sqlalchemy import event, select

from kvgrove_tenants.cache.purges import record_purge
from kvgrove_tenants.crypto.api_keys import digest
from kvgrove_tenants.db.tables import Row, TenantRow
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN as ROOT
from kvgrove_tenants.directory.callers import end_user_hash
from kvgrove_tenants.directory.erasure import finish_erasures
from kvgrove_tenants.directory.tenant_keys import NewKey
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.stored.responses.parts import seal_part
from kvgrove_tenants.stored.responses.store import ResponseStore
from kvgrove_tenants.stored.warmups import ScriptKey, WarmupRow, WarmupStore
from kvgrove_tenants.usage import batches
from kvgrove_tenants.usage.ledger import Ledger
from tests.tenants.usage.entries import entry, report, rows
from tests.tenants.usage.entries import store as write

NAME, SIMILAR_NAME = 'Zo%_ë "Co"', 'zo%_ë "co"'


async def fill(store, auth, ledger, name, mark):
    """Use every feature. Returns the tenant, its usage, and bytes that only it has caused."""
    tenant = await store.tenants.create(ROOT, name, {"metadata": {"mail": f"{mark}-mail"}}, mark)
    await store.tenants.update(ROOT, name, {"metadata": {"mail": f"{mark}-phone"}, "weight": 2})
    await store.cache.update(ROOT, {"policy": "lru", "tenants": {name: {"weight": 3}}})
    revoked = await store.keys.create(ROOT, name, NewKey(name=f"{mark}-laptop"))
    await store.keys.revoke(ROOT, name, revoked.id)
    await store.audit(ROOT, "cache.purge", name, {"tenant": name, "session_id": f"{mark}-chat"})
    await record_purge(store.log, ROOT, tenant.id, {"tenant": name, "session_id": f"{mark}-chat"})
    await store.audit(ROOT, "request.cancel", f"{mark}-request", {"tenant": name})

    caller, scripts = await auth.tenant(tenant.api_key), WarmupStore(store.log, store.vault)
    await scripts.put(ScriptKey(tenant.id, f"{mark}-script"), {tenant.id: b"own"}, ROOT)
    parts = [seal_part(caller, f"{mark}-resp", each, b"x") for each in ("input", "output", "reply")]
    await ResponseStore(store.database).add(caller, parts)
    users = [end_user_hash(caller, str(number)) for number in range(150)]
    own = {"tenant_id": tenant.id, "tenant_name": name}
    usage = [entry(**own, key_id=caller.key_id, end_user=user) for user in users]
    usage.append(entry(**own, key_id=revoked.id))
    await write(ledger, usage)

    async with store.database.reading() as session:
        wrapped = (await session.get(TenantRow, tenant.id)).wrapped_data_key
        script = await session.scalar(select(WarmupRow.sealed).filter_by(tenant_id=tenant.id))
    kinds = ("mail", "phone", "laptop", "chat", "request", "script", "resp")
    words = [f"{mark}-{each}" for each in kinds]
    words += [digest(tenant.api_key), *users, f"key:{revoked.id}", f"tenant:{tenant.id}"]
    return tenant, usage, [wrapped, script, parts[0].data, *(word.encode() for word in words)]


async def tables(database):
    async with database.reading() as session:
        return {
            table.name: b" ".join(
                value if isinstance(value, bytes) else str(value).encode()
                for row in await session.execute(select(table))
                for value in row
            )
            for table in Row.metadata.sorted_tables
        }


def holding(contents, *needles):
    return {name for name, data in contents.items() if any(each in data for each in needles)}


def keep_deleted_content(connection, *_):
    """As builds of SQLite do by default, though not Debian's."""
    connection.cursor().execute("PRAGMA secure_delete=OFF")


def test_only_billing_totals_stay(run, gateway, monkeypatch):
    store, auth = gateway
    database, ledger = store.database, Ledger(store.database)
    monkeypatch.setattr(batches, "_ERASED_ROWS", 100)
    if database.dialect == "sqlite":
        event.listen(database._engine.sync_engine, "checkout", keep_deleted_content)

    async def everything():
        found = await tables(database)
        if database.dialect == "sqlite":
            # In another process: closing a descriptor here would drop SQLite's locks.
            for path in Path(database.location.path).parent.iterdir():
                found[path.name] = subprocess.run(["cat", path], capture_output=True).stdout
        return found

    async def scenario():
        tenant, usage, traces = await fill(store, auth, ledger, NAME, "gone")
        _, _, others = await fill(store, auth, ledger, SIMILAR_NAME, "kept")
        before, billed = await everything(), await report(ledger, "tenant", "key", "day")
        assert all(holding(before, each) for each in traces)

        await store.tenants.delete(ROOT, NAME)
        await finish_erasures(database)
        assert await report(ledger, "tenant", "key", "day") == billed
        # One write is retried, and one request ends only now, perhaps on another gateway.
        late = entry(tenant_id=tenant.id, tenant_name=NAME, end_user=usage[0].end_user)
        for _ in range(2):
            await write(ledger, [usage[0], late])
        assert (await report(ledger, tenant_id=tenant.id)).total.requests == len(usage) + 1
        assert {row.tenant_name for row in await rows(ledger)} == {SIMILAR_NAME}

        assert holding(await everything(), *traces) == set()
        after = await tables(database)
        assert holding(after, "Zo%_ë".encode()) == {"usage_days"}
        assert holding(after, tenant.id.encode()) == {"usage_days", "audit", "erasures"}
        assert all(holding(after, each) for each in others)
        await store.cache.revert(ROOT, 0)
        assert (await store.tenants.get(SIMILAR_NAME)).weight == 1

    run(scenario())


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("deleted_first", [True, False])
def test_a_journal_brings_back_no_end_user_of_a_deleted_tenant(
    run, gateway, tmp_path, monkeypatch, deleted_first
):
    store, _ = gateway
    folder = tmp_path / "data"

    def failing():
        raise StoreError("The database is down.")

    async def scenario():
        tenant = await store.tenants.create(ROOT, "acme", {})
        stopping = Ledger(store.database, folder, tenant_exists=lambda _: not deleted_first)
        await stopping.start()
        with monkeypatch.context() as patch:
            patch.setattr(store.database, "writing", failing)
            stopping.record(entry(tenant_id=tenant.id, end_user="somebody"))
            await stopping.close()
        (written,) = folder.iterdir()
        assert (b"somebody" in written.read_bytes()) != deleted_first

        await store.tenants.delete(ROOT, "acme")
        starting = Ledger(store.database, folder)
        await starting.start()
        await starting.close()
        assert list(folder.iterdir()) == []
        assert holding(await tables(store.database), b"somebody") == set()
        assert (await report(starting)).total.requests == 1

    run(scenario())
