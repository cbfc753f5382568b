from sqlalchemy import select, update

from kvgrove_tenants.db.audit import AuditQuery
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.stored.warmups import ScriptKey, WarmupRow, WarmupStore


def test_a_script_is_sealed_to_its_place_and_its_parts_go_with_their_tenants(run, gateway):
    store, _ = gateway
    scripts, name = WarmupStore(store.log, store.vault), ScriptKey("", "support")

    async def scenario():
        a, b = [(await store.tenants.create(SUPPLIED_ADMIN, each, {})).id for each in "ab"]
        parts = {"": b"public text", a: b"text of a", b: b"text of b"}
        for _ in range(2):
            version = await scripts.put(name, {**parts, "gone": b""}, SUPPLIED_ADMIN)
        assert await scripts.versions() == {name: version}
        assert (await scripts.get(name)).parts == parts

        async with store.database.writing() as session:
            sealed = dict(
                (await session.execute(select(WarmupRow.tenant_id, WarmupRow.sealed))).all()
            )
            assert not any(b"text" in data for data in sealed.values())
            await session.execute(
                update(WarmupRow).filter_by(tenant_id=None).values(sealed=sealed[a])
            )
        await store.tenants.delete(SUPPLIED_ADMIN, "a")
        assert (await scripts.get(name)).parts == {"": None, b: b"text of b"}

        own = ScriptKey(b, "support")
        await scripts.put(own, {b: b""}, None)
        assert [await scripts.delete(key, None) for key in (own, own, ScriptKey(b, "\0"))] == [
            1,
            0,
            0,
        ]
        entries = (await store.log.page(AuditQuery(target="support"))).data
        assert [entry.action for entry in entries] == ["warmup.store"] * 2

    run(scenario())
