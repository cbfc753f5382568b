import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.quotas.denial import Denial, DenialReason
from kvgrove_tenants.quotas.lease import ABANDONED_LEASE_SECONDS, BUDGET_LEASE_SECONDS
from kvgrove_tenants.quotas.meter_table import IDLE_SECONDS
from kvgrove_tenants.usage.recorder import JournalRecord
from tests.tenants.quotas.gateways import (
    NEW_YEAR,
    caller,
    on_both_databases,
    on_sqlite,
    with_group,
    with_outages,
)
from tests.tenants.usage.entries import until

BUDGET = {"monthly_token_budget": 5000}


async def start(group, folders):
    return [await group.start(folder) for folder in folders]


@on_both_databases
async def test_a_budget_is_spent_exactly_by_requests_on_two_gateways(group):
    gateways = await start(group, "ab")
    for who in (
        caller("k1", tenant="t1", **BUDGET),
        caller("k2", Quota(**BUDGET), "t2"),
        caller("k3", tenant="t3", end_user_quota=Quota(**BUDGET)),
    ):
        served = await asyncio.gather(*(each.serve(who, 1, 4900, "u") for each in gateways))
        assert 4000 < sum(served) <= 5000
        assert sum(served) + sum(await gateways[0].serve_until_denied(who, 0, 500, "u")) == 5000
        assert (await gateways[1].denial(who, user="u")).reason is DenialReason.BUDGET_SPENT


@on_sqlite
async def test_all_of_a_budget_is_spent_through_one_gateway_while_others_idle(group):
    who, lone = caller(**BUDGET), await group.start()
    await lone.serve(who, 50, 50)
    idle, busy = await start(group, "ab")
    await idle.serve(who, 50, 50)
    assert await busy.serve(who, 4000, 4000) == 4800


@on_both_databases
async def test_a_burst_on_three_gateways_gets_each_limit_once(group):
    gateways = await start(group, "abc")

    async def admitted(who, prompt):
        calls = [each.admit(who, prompt) for each in gateways * 8]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(each, Denial) for each in results if isinstance(each, Exception))
        return [each for each in results if not isinstance(each, Denial)]

    by_requests = caller("r", tenant="r", requests_per_minute=7)
    by_tokens = caller("w", tenant="w", tokens_per_minute=1000)
    for _ in range(2):
        assert len(await admitted(by_requests, 1)) == 7
        assert len(await admitted(by_tokens, 199)) == 5
        group.now += 600
    by_concurrency = caller(max_concurrent_requests=4)
    for _ in range(2):
        running = await admitted(by_concurrency, 1)
        assert len(running) == 4
        for request in running:
            request.end()


@on_sqlite
async def test_a_wait_that_one_gateway_tells_is_enough_on_another(group):
    one, two = await start(group, "ab")
    who = caller(tokens_per_minute=600)
    assert await one.serve(who, 500, 100) == 600
    denial = await two.denial(who, 299)
    assert denial.retry_seconds == pytest.approx(30)
    group.now += 29
    await one.denial(who, 299)
    group.now += 1.001
    await one.admit(who, 299)


@on_sqlite
async def test_a_client_with_one_request_at_a_time_may_change_gateways(group):
    gateways, who = await start(group, "ab"), caller(max_concurrent_requests=1)
    for busy, other in (gateways, gateways[::-1]) * 2:
        request = await busy.admit(who)
        assert (await other.denial(who)).reason is DenialReason.CONCURRENCY
        assert (await other.quotas.status(who)).tenant.max_concurrent_requests.remaining == 0
        request.end()


@on_sqlite
async def test_a_lowered_budget_is_not_passed_with_earlier_leases(group):
    gateways = await start(group, "ab")
    for gateway in gateways:
        await gateway.serve(caller(monthly_token_budget=10**6), 50, 50)
        await gateway.ledger.flush()
    lowered = caller(monthly_token_budget=700)
    served = await asyncio.gather(*(each.serve_until_denied(lowered, 0, 100) for each in gateways))
    last = await gateways[0].serve_until_denied(lowered, 0, 100)
    assert sum(map(sum, [*served, last])) == 500


@on_sqlite
async def test_leases_from_one_month_do_not_add_to_the_next(group):
    group.now = NEW_YEAR - 1
    gateways, who = await start(group, "ab"), caller(**BUDGET)
    open_requests = [await gateway.admit(who, 1000, 1) for gateway in gateways]
    group.now = NEW_YEAR + 1
    served = [request.end() for request in open_requests]
    for gateway in gateways:
        served += await gateway.serve_until_denied(who, 0, 1000)
    assert sum(served) == 5000


@on_sqlite
async def test_idle_leases_go_back_and_unlimited_tenants_have_none(group):
    gateway, _ = await start(group, "ab")
    with pytest.raises(StopIteration, match="2"):
        gateway.serve(caller("free", tenant="free"), user="u").send(None)
    await gateway.serve(caller(**BUDGET, requests_per_minute=60))
    await gateway.ledger.flush()
    assert await group.leased_scopes() == {"tenant:t"}
    group.now += IDLE_SECONDS
    for _ in range(2):
        gateway.quotas.maintain()
        await gateway.ledger.renew_leases()
    assert (await group.leased_scopes(), len(gateway.ledger.meters)) == (set(), 0)


@on_both_databases
async def test_a_dead_gateways_budget_is_held_until_its_journal_is_recovered(group):
    doomed, survivor = await start(group, "ab")
    who = caller(**BUDGET, max_concurrent_requests=1)
    stream = await doomed.admit(who, 1000, 100)
    await doomed.ledger.renew_leases()
    doomed.ledger.note_progress(stream.id, lambda: JournalRecord(stream.entry()))
    doomed.ledger._recorder.checkpoint()
    await doomed.kill()

    before = sum(await survivor.serve_until_denied(who, 0, 1000))
    assert 2500 <= before <= 3900
    assert (await survivor.denial(who)).reason is DenialReason.BUDGET_RESERVED
    await group.start("a")
    assert before + sum(await survivor.serve_until_denied(who, 0, 1000)) == 4000
    await survivor.ledger.flush()
    assert await group.billed() == 5000


@on_sqlite
async def test_a_lone_gateway_whose_journal_is_lost_holds_half_until_its_lease_ends(group):
    lost, who = await group.start("lost"), caller(**BUDGET)
    assert await lost.serve(who, 2000, 500) == 2500
    await lost.kill()
    successor = await group.start("new")
    assert sum(await successor.serve_until_denied(who, 0, 1000)) == 2500
    group.now += ABANDONED_LEASE_SECONDS - 1
    await successor.denial(who)
    group.now += 2
    assert sum(await successor.serve_until_denied(who, 0, 1000)) == 2500


@on_sqlite
async def test_a_gateway_that_is_taken_for_dead_cannot_pass_a_budget(group):
    cut_off, who = await group.start("a"), caller(**BUDGET)
    writing = cut_off.database.writing

    def failing():
        raise StoreError("The network is down.")

    cut_off.database.writing = failing
    await group.drop(cut_off)
    group.running.remove(cut_off)
    other = await group.start("b")
    group.running.append(cut_off)
    served = await other.serve_until_denied(who, 0, 1000)
    served += await cut_off.serve_until_denied(who, 0, 1000)
    assert sum(served) == 5000
    cut_off.database.writing = writing
    await until(lambda: not cut_off.ledger.backlog)
    assert [await each.serve(who) for each in (cut_off, other)] == [0, 0]


@on_sqlite
async def test_the_last_gateway_left_needs_no_leases_again(group):
    stays, leaves = await start(group, "ab")
    who = caller(**BUDGET, requests_per_minute=3)
    await leaves.serve(who, 999, 1)
    await leaves.stop()
    await until(lambda: not stays.peers.membership.others)
    stays.quotas.maintain()
    await stays.ledger.renew_leases()
    with pytest.raises(StopIteration, match="1000"):
        stays.serve(who, 999, 1).send(None)
    assert await stays.serve_until_denied(who, 1, 4000) == [3000]
    assert stays.quotas.rates(who, "").requests.remaining == 0


@with_outages
async def test_in_an_outage_each_gateway_spends_only_what_it_holds(group, postgres):
    gateways = await start(group, "ab")
    who = caller(**BUDGET)
    by_requests = caller("r", tenant="r", requests_per_minute=10)
    served = []
    for gateway in gateways:
        served += [await gateway.serve(who, 50, 50)]
        await gateway.serve(by_requests)
        await gateway.ledger.flush()
    with postgres.stopped():
        requests = [len(await each.serve_until_denied(by_requests)) for each in gateways]
        assert requests == [4, 4]
        for gateway in gateways:
            served += await gateway.serve_until_denied(who, 0, 100)
            assert (await gateway.denial(who)).reason is DenialReason.NO_DATABASE
        assert 2000 < sum(served) < 5000
        group.now += BUDGET_LEASE_SECONDS + 1
        assert not await gateways[0].serve(who)
    for gateway in gateways:
        await until(lambda: not gateway.ledger.backlog and not gateway.peers.changes.failing)  # noqa: B023
        await until(lambda: not gateway.peers.membership.failing)  # noqa: B023
    assert sum(served) + sum(await gateways[0].serve_until_denied(who, 0, 1000)) == 5000


def lose_commits(gateway, rng):
    """Some of its ledger's transactions fail, half of them after they have committed."""

    class Unreliable:
        @asynccontextmanager
        async def writing(self):
            fate = rng.random()
            async with gateway.database.writing() as session:
                yield session
                if fate < 0.1:
                    raise StoreError("The connection broke.")
            if fate < 0.2:
                raise StoreError("The connection broke.")

    gateway.ledger.database = Unreliable()


@on_sqlite
async def test_a_renewal_whose_answer_is_lost_refills_no_limit(group):
    first, who = await group.start("a"), caller(requests_per_minute=10)
    assert len([await first.serve(who) for _ in range(6)]) == 6
    await first.stop()
    gateway, _ = await start(group, "bc")

    class LosesAnswers:
        @asynccontextmanager
        async def writing(self):
            async with gateway.database.writing() as session:
                yield session
            raise StoreError("The connection broke.")

    gateway.ledger.database = LosesAnswers()
    assert (await gateway.denial(who)).reason is DenialReason.NO_DATABASE
    gateway.ledger.database = gateway.database
    await until(lambda: not gateway.ledger.is_failing)
    assert len(await gateway.serve_until_denied(who)) == 4


@on_sqlite
async def test_a_killed_gateways_unstored_requests_are_not_granted_again(group):
    doomed, survivor = await start(group, "ab")
    who = caller(requests_per_minute=10)
    for _ in range(5):
        await doomed.admit(who)
    await doomed.kill()
    assert len(await survivor.serve_until_denied(who)) == 5
    await survivor.ledger.flush()
    group.now += 60
    assert len(await survivor.serve_until_denied(who)) == 10


@pytest.mark.parametrize("seed", range(2))
def test_no_limit_is_passed_through_crashes_and_lost_commits(database_url, tmp_path, seed):
    rng = random.Random(seed)
    user_quota = Quota(monthly_token_budget=2500)
    who = caller(
        **BUDGET, requests_per_minute=8, max_concurrent_requests=3, end_user_quota=user_quota
    )

    async def scenario(group):
        began, running, ended = group.now, [], []
        for gateway in await start(group, "aab"):
            lose_commits(gateway, rng)

        async def client():
            for _ in range(12):
                group.now += rng.choice([0, 1, 5])
                gateway, user = rng.choice(group.running), rng.choice("uvw")
                try:
                    request = await gateway.admit(who, rng.randint(1, 300), 600, user)
                except Denial:
                    continue
                running.append(request)
                assert len(running) <= 3
                assert len(running) + len(ended) <= 8 + (group.now - began) * 8 / 60
                while rng.random() < 0.7 and await request.take(rng.randint(1, 200)):
                    await asyncio.sleep(0)
                running.remove(request)
                request.end()
                ended.append(request)

        # How much a round gets through depends on how the database's threads interleave.
        for crashes in range(20):
            if crashes >= 3 and sum(request.tokens for request in ended) > 3000:
                break
            await asyncio.gather(*(client() for _ in range(4)))
            victim = rng.choice(group.running)
            await victim.kill()
            for gateway in group.running:
                gateway.ledger.database = gateway.database
            await group.start(victim.folder.name)
            group.now += 120  # a crash and a lost commit leave the rate limit used up
            for gateway in group.running:
                await gateway.ledger.renew_leases()
                lose_commits(gateway, rng)
        for gateway in list(group.running):
            gateway.ledger.database = gateway.database
            await gateway.stop()
        assert 3000 < await group.billed() == sum(request.tokens for request in ended) <= 5000
        for user in "uvw":
            assert await group.billed(f"user:t:{user}") <= 2500

    with_group(database_url, tmp_path, scenario)
