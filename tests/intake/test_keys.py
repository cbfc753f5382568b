import asyncio
import sqlite3
from contextlib import closing

import pytest

from kvgrove.intake.authentication import Authenticator
from kvgrove.intake.bootstrap import FirstKeys, first_start
from kvgrove.intake.refusal import Refusal
from kvgrove_tenants.store import Admin, TenantStore


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def store(run, tmp_path):
    store = run(TenantStore.open(f"sqlite:///{tmp_path}/kvgrove.db"))
    yield store
    run(store.close())


def test_only_the_first_start_makes_keys(run, store):
    keys = run(first_start(store, None))
    authenticator = Authenticator(store, None)

    assert run(authenticator.admin(keys.admin_key)) == Admin()
    assert run(authenticator.tenant(keys.tenant_key)).name == "default"
    assert run(first_start(store, None)) == FirstKeys()


def test_an_admin_key_is_made_when_the_operator_stops_supplying_one(run, store):
    assert run(first_start(store, "supplied")) == FirstKeys()
    acme, _ = run(store.create_tenant("acme"))
    keys = run(first_start(store, None))

    assert run(Authenticator(store, None).admin(keys.admin_key)) == Admin()
    assert (keys.tenant_key, run(store.tenants())) == (None, [acme])


def test_a_supplied_admin_key_stands_in_place_of_the_stored_one(run, store):
    stored = run(first_start(store, None)).admin_key
    authenticator = Authenticator(store, "supplied\n")

    assert run(authenticator.admin("supplied")) == Admin()
    with pytest.raises(Refusal, match="not valid"):
        run(authenticator.admin(stored))


def test_a_key_is_trusted_for_a_second_without_the_database(run, store, tmp_path):
    tenant, key = run(store.create_tenant("acme"))
    now = 0.0
    authenticator = Authenticator(store, None, clock=lambda: now)
    run(authenticator.tenant(key))
    with closing(sqlite3.connect(tmp_path / "kvgrove.db", isolation_level=None)) as connection:
        connection.execute("DELETE FROM tenant_keys")

    now = 0.9
    assert run(authenticator.tenant(key)) == tenant
    now = 1.0
    with pytest.raises(Refusal, match="not valid"):
        run(authenticator.tenant(key))
