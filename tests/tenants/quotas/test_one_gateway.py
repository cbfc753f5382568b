import random
from collections import Counter

import pytest
from sqlalchemy import event

from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.quotas.denial import Denial, DenialReason
from kvgrove_tenants.quotas.meter_table import END_USER_IDLE_SECONDS
from kvgrove_tenants.quotas.reservation import discounted
from tests.tenants.quotas.gateways import (
    NEW_YEAR,
    caller,
    on_both_databases,
    on_sqlite,
    with_group,
    with_outages,
)
from tests.tenants.usage.entries import until

AMPLE = {
    "requests_per_minute": 10**4,
    "tokens_per_minute": 10**6,
    "max_concurrent_requests": 10,
    "monthly_token_budget": 10**6,
}


@pytest.mark.parametrize("seed", range(3))
def test_no_limit_is_passed_and_every_wait_is_enough(seed, tmp_path):
    rng = random.Random(seed)
    config = {
        "tokens_per_minute": 2000,
        "requests_per_minute": 20,
        "max_concurrent_requests": 4,
        "monthly_token_budget": 9000,
        "end_user_quota": Quota(monthly_token_budget=4000, tokens_per_minute=700),
    }
    callers = [caller("a", Quota(max_concurrent_requests=1), **config), caller("b", **config)]

    async def scenario(group):
        gateway, running, began, admitted = await group.start(), [], group.now, 0
        spent = Counter()
        for _ in range(600):
            group.now += rng.choice([0, 0, 0.5])
            if rng.random() < 0.4:
                who, user, prompt = rng.choice(callers), rng.choice("xyz"), rng.randint(1, 200)
                before = gateway.quotas.rates(who, user)
                try:
                    request = await gateway.admit(who, prompt, 900, user)
                except Denial as denial:
                    assert gateway.quotas.rates(who, user) == before
                    is_rate = denial.reason in (DenialReason.TOKEN_RATE, DenialReason.REQUEST_RATE)
                    if running or not is_rate:
                        continue
                    group.now += denial.retry_seconds + 0.001
                    request = await gateway.admit(who, prompt, 900, user)
                running.append(request)
                admitted += 1
            elif running:
                request, tokens = rng.choice(running), rng.randint(1, 150)
                if rng.random() >= 0.6 or not await request.take(tokens):
                    running.remove(request)
                    spent[request.user] += request.end()
            assert len(running) <= 4
            assert sum(request.who.key_id == "a" for request in running) <= 1
            assert admitted <= 20 + (group.now - began) / 3
            assert spent.total() + sum(request.tokens for request in running) <= 9000
            assert all(tokens <= 4000 for tokens in spent.values())
        assert spent.total() > 8000

    with_group(f"sqlite:///{tmp_path / 'kvgrove.db'}", tmp_path, scenario)


@on_sqlite
async def test_a_long_reply_puts_the_minute_into_debt(group):
    gateway, who = await group.start(), caller(tokens_per_minute=600)
    assert await gateway.serve(who, 100, 1100) == 1200
    assert (await gateway.denial(who, 9)).retry_seconds == pytest.approx(61)


@on_sqlite
async def test_a_refund_of_what_has_drained_gives_nothing_extra(group):
    gateway, who = await group.start(), caller(tokens_per_minute=100)
    waiting = await gateway.admit(who, 99)
    group.now += 61
    await gateway.admit(who, 99)
    waiting.reservation.settle(0)
    assert gateway.quotas.rates(who, "").tokens.remaining == 0


@on_sqlite
async def test_a_lowered_limit_holds_at_once_and_for_at_most_a_minute(group):
    gateway = await group.start()
    await gateway.admit(caller(tokens_per_minute=10**6), 500_000)
    assert (await gateway.denial(caller(tokens_per_minute=100), 99)).retry_seconds == 60


@on_sqlite
async def test_a_spent_budget_returns_with_the_utc_month(group):
    gateway, who = await group.start(), caller(monthly_token_budget=50)
    assert await gateway.serve(who, 40, 99) == 50
    group.now = NEW_YEAR - 1
    denial = await gateway.denial(who)
    assert (denial.retry_seconds, "2027-01-01" in str(denial)) == (None, True)
    group.now = NEW_YEAR
    assert await gateway.serve(who, 40, 99) == 50


@on_sqlite
async def test_idle_end_users_are_forgotten_here_and_in_the_database(group):
    gateway, who = await group.start(), caller(end_user_quota=Quota(requests_per_minute=60))
    for user in range(400):
        group.now += END_USER_IDLE_SECONDS / 10
        await gateway.serve(who, user=str(user))
        if user % 20 == 19:
            await gateway.ledger.flush()
        assert len(gateway.ledger.meters) < 100
    assert len(await group.leased_scopes()) < 100


@on_sqlite
async def test_admissions_and_tokens_wait_for_no_query(group):
    gateway, statements = await group.start(), []
    engine = gateway.database._engine.sync_engine
    event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    for number in range(20):
        who = caller(
            f"k{number}", Quota(**AMPLE), f"t{number}", **AMPLE, end_user_quota=Quota(**AMPLE)
        )
        # A coroutine that ends at its first step has awaited nothing.
        with pytest.raises(StopIteration, match="601"):
            gateway.serve(who, 1, 600, "u").send(None)
    assert statements == []


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_restart_refills_no_limit(database_url, tmp_path, ending):
    by_requests = caller("r", tenant="r", requests_per_minute=6)
    by_tokens = caller("w", Quota(tokens_per_minute=600), tenant="w")
    by_user = caller(end_user_quota=Quota(monthly_token_budget=100, requests_per_minute=3))

    async def scenario(group):
        gateway = await group.start()
        for _ in range(2):
            await gateway.serve(by_requests)
        await gateway.ledger.flush()
        assert await gateway.serve(by_user, 50, 99, "spent") == 100
        for _ in range(2):
            await gateway.serve(by_requests)
        await gateway.serve(by_tokens, 400, 100)
        await gateway.serve(by_user, user="other")
        await getattr(gateway, ending)()

        gateway = await group.start()
        assert len(await gateway.serve_until_denied(by_requests)) == 2
        assert gateway.quotas.rates(by_tokens, "").tokens.remaining == 100
        assert (await gateway.denial(by_user, user="spent")).reason is DenialReason.BUDGET_SPENT
        assert len(await gateway.serve_until_denied(by_user, user="other")) == 2
        await gateway.ledger.flush()
        group.now += 20
        assert len(await gateway.serve_until_denied(by_requests)) == 2

    with_group(database_url, tmp_path, scenario)


@on_both_databases
async def test_an_end_user_whose_total_is_not_in_memory_stays_spent(group):
    gateway = await group.start(most_end_users=1)
    who = caller(end_user_quota=Quota(monthly_token_budget=100))
    for user in "uvw":
        assert await gateway.serve(who, 50, 99, user) == 100
    await gateway.stop()
    gateway = await group.start(most_end_users=1)
    assert [await gateway.serve(who, 1, 1, user) for user in "uvwx"] == [0, 0, 0, 2]


@with_outages
async def test_in_an_outage_it_serves_half_of_each_budget_and_holds_every_limit(group, postgres):
    by_user = caller(end_user_quota=Quota(monthly_token_budget=100))
    gateway = await group.start()
    assert await gateway.serve(by_user, 50, 99, "spent") == 100
    await gateway.stop()
    gateway = await group.start()
    unseen = caller("b", tenant="b", monthly_token_budget=1000)
    with postgres.stopped():
        assert (await gateway.denial(by_user, user="spent")).reason is DenialReason.BUDGET_SPENT
        assert await gateway.serve(by_user, 10, 10, "new") == 20
        assert sum(await gateway.serve_until_denied(unseen, 10, 90)) == 500
        assert (await gateway.denial(unseen)).reason is DenialReason.NO_DATABASE
        by_requests = caller("r", tenant="r", requests_per_minute=3)
        for _ in range(2):
            assert len(await gateway.serve_until_denied(by_requests)) == 3
            group.now += 60
    await until(lambda: not gateway.ledger.is_failing)
    assert sum(await gateway.serve_until_denied(unseen, 10, 90)) == 500


def test_a_discount_is_exact():
    assert [discounted(1000, 900, 0.9), discounted(100, 100, 0.29)] == [190, 71]
