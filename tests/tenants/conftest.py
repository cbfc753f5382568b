"""Stores and authenticators on a real database, with a clock that the test moves."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from kvgrove.gateway.authentication import Authenticator
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.store import TenantStore


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def clock():
    return SimpleNamespace(now=1_800_000_000)


@pytest.fixture
def start_gateway(run, clock):
    """Returns a store and its authenticator, as one gateway has them."""
    stack = AsyncExitStack()

    async def start(url, admin_key, reserves, options):
        database = await Database.open(url, **options)
        stack.push_async_callback(database.close)
        store = TenantStore(database, Vault(bytes(range(32))), lambda: clock.now, reserves=reserves)
        authenticator = Authenticator(store, admin_key, lambda: clock.now)
        await authenticator.start()
        stack.push_async_callback(authenticator.close)
        return store, authenticator

    yield lambda url, admin_key=None, reserves=None, **options: run(
        start(url, admin_key, reserves, options)
    )
    run(stack.aclose())


@pytest.fixture
def gateway(start_gateway, database_url):
    return start_gateway(database_url)
