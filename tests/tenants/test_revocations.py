"""Revoking and suspending while the database takes no writes, through the admin routes."""

import asyncio
import sqlite3
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial

import httpx
import pytest

from kvgrove.gateway.authentication import Authenticator
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory import revocations
from kvgrove_tenants.directory.store import TenantStore
from tests.gateway.wiring import wired
from tests.tenants.peers.gateways import until

SUSPEND = {"suspended": True}


class Api:
    def __init__(self, http):
        self._http = http

    async def __call__(self, method, path, body=None, *, status, key="supplied"):
        headers = {"Authorization": f"Bearer {key}"}
        reply = await self._http.request(method, path, json=body, headers=headers)
        assert reply.status_code == status, reply.text
        return reply.json() if reply.content else None

    async def tenant(self, name):
        return (await self("POST", "/admin/tenants", {"name": name}, status=201))["api_key"]

    async def admin_key(self, name, *scopes, key="supplied"):
        body = {"name": name, "scopes": scopes}
        return (await self("POST", "/admin/keys", body, status=201, key=key))["api_key"]

    async def status_of(self, key):
        path = "/admin/me" if "admin" in key else "/v1/requests/none"
        reply = await self._http.get(path, headers={"Authorization": f"Bearer {key}"})
        return 200 if reply.status_code == 404 else reply.status_code


@asynccontextmanager
async def started(url, folder, admin_key="supplied", clock=time.time):
    async with AsyncExitStack() as stack:
        database = await Database.open(url, timeout_seconds=2)
        stack.push_async_callback(database.close)
        store = TenantStore(database, Vault(bytes(32)), clock)
        authenticator = Authenticator(store, admin_key, data_dir=folder)
        await authenticator.start()
        stack.push_async_callback(authenticator.close)
        transport = httpx.ASGITransport(wired(store, authenticator).app)
        client = httpx.AsyncClient(transport=transport, base_url="http://gateway")
        yield Api(await stack.enter_async_context(client))


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def pending(folder):
    return list(folder.glob("pending-revocation.*"))


@pytest.fixture(params=["locked", "stopped"])
def url_and_outage(request, tmp_path):
    if request.param == "locked":
        return f"sqlite:///{tmp_path}/kvgrove.db", partial(locked, tmp_path / "kvgrove.db")
    postgres = request.getfixturevalue("postgres")
    return postgres.new_database(), postgres.stopped


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(revocations, "STORE_WAIT_SECONDS", 0.05)


@pytest.mark.usefixtures("impatient")
def test_a_revocation_acts_at_once_outlasts_a_restart_and_is_stored_later(url_and_outage, tmp_path):
    url, outage = url_and_outage

    async def check(api, keys):
        assert [await api.status_of(key) for key in keys] == [401, 401, 403, 200]

    async def scenario():
        async with AsyncExitStack() as running:
            api = await running.enter_async_context(started(url, tmp_path))
            keys = [await api.tenant("acme"), await api.admin_key("viewer", "read")]
            keys.append(await api.tenant("globex"))
            spare = await api("POST", "/admin/tenants/acme/keys", {"name": "spare"}, status=201)
            keys.append(spare["api_key"])
            with outage():
                listed = await api("GET", "/admin/tenants/acme/keys", status=200)
                [key_id] = [key["id"] for key in listed["data"] if key["name"] == "default"]
                reply = await api("DELETE", f"/admin/tenants/acme/keys/{key_id}", status=202)
                assert reply["stored"] is False
                await api("DELETE", "/admin/keys/viewer", status=202)
                await api("PATCH", "/admin/tenants/globex", SUSPEND, status=202)
                await check(api, keys)
                assert len(pending(tmp_path)) == 3
                if url.startswith("sqlite"):  # a gateway can start while the file is locked
                    await running.aclose()
                    api = await running.enter_async_context(started(url, tmp_path))
                    await check(api, keys)
            await until(lambda: not pending(tmp_path))
            await check(api, keys)

        async with started(url, tmp_path / "elsewhere") as api:
            await check(api, keys)
            entries = (await api("GET", "/admin/audit", status=200))["data"][:4]
            actions = {"key.revoke", "admin_key.revoke", "tenant.update", "key.create"}
            assert {entry["action"] for entry in entries} == actions
            assert {entry["actor"] for entry in entries} == {"KVGROVE_ADMIN_KEY"}

    asyncio.run(scenario())


def test_an_outage_allows_no_revocation_that_would_be_refused_without_it(postgres, tmp_path):
    url = postgres.new_database()

    async def scenario():
        async with started(url, tmp_path) as api:
            root = await api.admin_key("root", "provision", "operate")
            signup = await api.admin_key("signup", "provision")
            acme = await api.tenant("acme")
            await api.tenant("globex")
            [key] = (await api("GET", "/admin/tenants/acme/keys", status=200))["data"]
        async with started(url, tmp_path, admin_key=None) as api:
            with postgres.stopped():
                await api("DELETE", "/admin/keys/root", status=403, key=signup)
                await api("DELETE", "/admin/keys/root", status=409, key=root)
                await api("DELETE", f"/admin/tenants/globex/keys/{key['id']}", status=503, key=root)
                path = f"/admin/tenants/acme/keys/{key['id']}/rotate"
                await api("POST", path, {}, status=503, key=root)
                assert [await api.status_of(each) for each in (root, acme)] == [200, 200]
                assert not pending(tmp_path)

    asyncio.run(scenario())


def test_an_old_suspension_does_not_undo_a_later_resumption(postgres, tmp_path):
    url = postgres.new_database()

    async def scenario():
        async with AsyncExitStack() as running:
            api = await running.enter_async_context(started(url, tmp_path))
            key = await api.tenant("acme")
            with postgres.stopped():
                await api("PATCH", "/admin/tenants/acme", SUSPEND, status=202)
                await running.aclose()
        assert pending(tmp_path)
        async with started(url, tmp_path / "other", clock=lambda: time.time() + 60) as other:
            await other("PATCH", "/admin/tenants/acme", SUSPEND, status=200)
            await other("PATCH", "/admin/tenants/acme", {"suspended": None}, status=200)
        async with started(url, tmp_path) as api:
            await until(lambda: not pending(tmp_path))
            assert await api.status_of(key) == 200

    asyncio.run(scenario())
