import pytest

from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.refusal import Refusal
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.directory.tenant_keys import KeyChanges, NewKey


def test_a_lost_scope_stops_a_request_that_waits_on_another_gateway(
    run, start_gateway, database_url
):
    (store, _), (_, other) = start_gateway(database_url), start_gateway(database_url)
    run(store.tenants.create(SUPPLIED_ADMIN, "acme", {}))
    key = run(store.keys.create(SUPPLIED_ADMIN, "acme", NewKey()))
    run(other.directory.catch_up())
    waiting = CallerRef(other.directory, key.api_key, ["inference"])
    assert waiting.require().key_id == key.id

    run(store.keys.update(SUPPLIED_ADMIN, "acme", key.id, KeyChanges(scopes=("usage",))))
    run(other.directory.catch_up())
    with pytest.raises(Refusal, match="needs the scope `inference`"):
        waiting.require()
