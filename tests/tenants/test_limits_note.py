from kvgrove.server.banner import tenants_without_limits
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN


def test_the_start_names_the_active_tenants_that_have_no_limit(run, gateway):
    store, authenticator = gateway

    def note_with(**tenants):
        for name, values in tenants.items():
            run(store.tenants.create(SUPPLIED_ADMIN, name, values))
        return tenants_without_limits(authenticator.directory)

    run(store.plans.create(SUPPLIED_ADMIN, "free", {"tokens_per_minute": 10}))
    assert note_with(own={"requests_per_minute": 0}, off={"suspended": True}) is None
    assert note_with(planned={"plan": "free"}) is None
    assert "1 tenant has no rate, concurrency or budget limit: 'a'." in note_with(a={})
    assert "'a', 'b', 'c' and 1 more." in note_with(d={}, c={}, b={})
