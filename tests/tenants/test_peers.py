"""Gateways on one database. The tests run each round of the exchange, and move the clock."""

import asyncio
import random
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import pytest
from sqlalchemy import event, func, select

from kvgrove_tenants.callers import Caller
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.board import KEPT_SECONDS, MessageRow
from kvgrove_tenants.peers.exchange import SILENCE_SECONDS, Peers
from kvgrove_tenants.peers.questions import MOST_OPEN_QUESTIONS, TooManyQuestions, Topic
from kvgrove_tenants.quotas.book import Quotas
from kvgrove_tenants.quotas.denial import Denial, Obstacle
from kvgrove_tenants.terms import Quota, Terms
from tests.tenants.usage.entries import NOW, entry, opened, report

PROMPT, OUTPUT = 90, 10


class Member:
    def __init__(self, ledger, clock):
        self.ledger = ledger
        self.quotas = Quotas(ledger, lambda: clock.now, lambda: NOW)
        self.peers = Peers(self.quotas, ledger, bytes(32), lambda: clock.now)

    async def admit(self, caller):
        await self.quotas.load(caller, caller.user)
        return self.quotas.reserve(caller, caller.user, PROMPT, OUTPUT)

    async def obstacle(self, caller):
        with pytest.raises(Denial) as caught:
            await self.admit(caller)
        return caught.value.obstacle

    def finish(self, caller, reservation, tokens=PROMPT + OUTPUT):
        reservation.settle(tokens)
        ids = {"tenant_id": caller.tenant_id, "key_id": caller.key_id, "end_user": caller.user}
        self.ledger.record(entry(**ids, quota_tokens=tokens))


class EndUser(Caller):
    user = "u"


def limited(holder="tenant", name="t", **limits):
    caller = EndUser(name, name, Terms(), f"key-of-{name}", Quota(), b"")
    if holder == "key":
        return replace(caller, key_quota=Quota(**limits))
    terms = Terms(**limits) if holder == "tenant" else Terms(end_user_quota=Quota(**limits))
    return replace(caller, terms=terms)


async def rounds(*members, count=2):
    for _ in range(count):
        for member in members:
            await member.peers.exchange()


@pytest.fixture
def join(run, clock, postgres):
    url, stack, members = postgres.new_database(), AsyncExitStack(), []

    async def join():
        members.append(Member(await stack.enter_async_context(opened(url)), clock))
        await rounds(*members, count=3)
        return members[-1]

    yield join
    run(stack.aclose())


def test_every_limit_of_every_holder_counts_what_another_gateway_admitted(run, join):
    async def scenario():
        one, two = await join(), await join()
        cases = [
            (limited(holder, f"{holder}{limit}"[:20], **{limit: amount}), obstacle)
            for holder in ("tenant", "key", "user")
            for limit, amount, obstacle in [
                ("requests_per_minute", 1, Obstacle.REQUEST_RATE),
                ("tokens_per_minute", 150, Obstacle.TOKEN_RATE),
                ("max_concurrent_requests", 1, Obstacle.CONCURRENCY),
                ("monthly_token_budget", 150, Obstacle.BUDGET_RESERVED),
            ]
        ]
        held = [await one.admit(caller) for caller, _ in cases]
        await rounds(one, two, count=1)
        for (caller, obstacle), reservation in zip(cases, held, strict=True):
            assert await two.obstacle(caller) is obstacle
            one.finish(caller, reservation)
        await rounds(one, two, count=1)
        # A gateway that starts now is told what it has missed.
        for member in (two, await join()):
            for caller, obstacle in cases:
                if obstacle is Obstacle.CONCURRENCY:
                    await member.admit(caller)
                    continue
                spent = obstacle is Obstacle.BUDGET_RESERVED
                assert await member.obstacle(caller) is (
                    Obstacle.BUDGET_SPENT if spent else obstacle
                )
            cases = [each for each in cases if each[1] is not Obstacle.CONCURRENCY]

    run(scenario())


def test_what_a_request_gives_back_is_free_on_the_other_gateway(run, join):
    async def scenario():
        one, two = await join(), await join()
        caller = limited(tokens_per_minute=150, monthly_token_budget=150)
        reservation = await one.admit(caller)
        await rounds(one, two, count=1)
        one.finish(caller, reservation, 20)
        await rounds(one, two, count=1)
        left = (await two.quotas.status(caller)).tenant
        assert left.tokens_per_minute.remaining == left.monthly_token_budget.remaining == 130

    run(scenario())


def test_a_limit_is_passed_by_no_more_than_the_others_admitted_since_the_last_round(
    run, join, clock
):
    async def scenario():
        rng, members = random.Random(0), [await join() for _ in range(3)]
        places, rate, budget = (
            limited(name="places", max_concurrent_requests=4),
            limited(name="rate", requests_per_minute=12),
            limited(name="budget", monthly_token_budget=2000),
        )
        running, began, passed = [], clock.now, set()
        admitted = {places.tenant_id: 0, "rate": 0, "budget": 0}
        for _ in range(10):
            recent = []
            for _ in range(18):
                member, caller = rng.choice(members), rng.choice([places, rate, budget])
                with suppress(Denial):
                    running.append((member, caller, await member.admit(caller)))
                    name = caller.tenant_id
                    admitted[name] += 1
                    recent.append((member, caller))
                    unheard = sum(m is not member and c is caller for m, c in recent)
                    excess = {
                        "places": sum(c is places for _, c, _ in running) - 4,
                        "rate": admitted["rate"] - 12 - (clock.now - began) / 5,
                        "budget": admitted["budget"] - 2000 // (PROMPT + OUTPUT),
                    }[name]
                    assert excess <= unheard
                    passed |= {name} if excess > 0 else set()
            for each in rng.sample(running, len(running) * 2 // 3):
                running.remove(each)
                each[0].finish(*each[1:])
            await rounds(*members)
            clock.now += 1
        assert "places" in passed
        assert admitted["budget"] >= 20
        assert admitted["rate"] >= 13

    run(scenario())


def test_a_silent_gateway_loses_its_holds_and_gets_them_back_if_it_only_paused(run, join, clock):
    async def scenario():
        one, two = await join(), await join()
        caller = limited(max_concurrent_requests=1, monthly_token_budget=150)
        await one.admit(caller)
        await rounds(one, two, count=1)
        clock.now += SILENCE_SECONDS - 0.1
        await rounds(two)
        assert await two.obstacle(caller)
        clock.now += 0.2
        await rounds(two)
        assert two.peers.others == 0
        (await two.admit(caller)).withdraw()

        for _ in range(3):  # until the messages of both are gone
            clock.now += KEPT_SECONDS
            await rounds(two)
        await rounds(one, two, count=3)
        assert one.peers.others == two.peers.others == 1
        assert await two.obstacle(caller)

    run(scenario())


def test_a_gateway_that_stops_frees_its_holds_at_once(run, join):
    async def scenario():
        one, two = await join(), await join()
        caller = limited(max_concurrent_requests=1)
        await one.admit(caller)
        await rounds(one, two, count=1)
        async with one.peers.running():
            pass
        await rounds(two, count=1)
        assert await two.admit(caller)

    run(scenario())


def test_a_gateway_that_starts_has_met_the_others_before_it_is_ready(run, join, clock, monkeypatch):
    # Rounds take longer on a busy machine.
    monkeypatch.setattr("kvgrove_tenants.peers.exchange._MEETING_SECONDS", 4)

    async def scenario():
        old = await join()
        new = Member(old.ledger, clock)
        async with old.peers.running(), new.peers.running():
            assert new.peers.others == 0
            await new.peers.meet()
            assert old.peers.others == new.peers.others == 1

    run(scenario())


def test_a_restart_of_the_database_loses_no_usage_and_counts_none_twice(run, join, clock, postgres):
    async def scenario():
        members = one, two = await join(), await join()
        caller = limited(monthly_token_budget=1000, requests_per_minute=60)
        one.finish(caller, await one.admit(caller))
        await rounds(*members)
        with postgres.stopped():
            clock.now += SILENCE_SECONDS + 1
            for member in (one, one, two):
                member.finish(caller, await member.admit(caller))
                with pytest.raises(StoreError):
                    await member.peers.exchange()
            assert await one.peers.ask(ECHO, "x") == ([], 1)
        while one.ledger.backlog or two.ledger.backlog:
            await asyncio.sleep(0.02)
        await rounds(one)
        assert await one.peers.ask(ECHO, "x") == ([], 1)
        await rounds(*members, count=3)
        for member in members:
            left = (await member.quotas.status(caller)).tenant
            assert left.monthly_token_budget.remaining == 600
            assert left.requests_per_minute.remaining == 58  # as on the busier gateway
        assert (await report(one.ledger)).total.requests == 4

    run(scenario())


def test_a_lone_gateway_writes_nothing_and_its_greeting_is_removed(run, clock, database_url):
    async def scenario():
        async with opened(database_url) as ledger:
            await ledger.close()  # its own writes run by the clock
            alone, statements = Member(ledger, clock), []
            for _ in range(3):
                await rounds(alone)
                clock.now += KEPT_SECONDS
            async with ledger.database.reading() as session:
                assert not await session.scalar(select(func.count(MessageRow.position)))

            engine = ledger.database._engine.sync_engine
            event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
            caller = limited(max_concurrent_requests=99, requests_per_minute=99)
            for _ in range(5):
                await alone.admit(caller)
                await rounds(alone, count=1)
                clock.now += 3
            assert [text.split()[0] for text in statements if text != "BEGIN"] == ["SELECT"] * 5

    run(scenario())


ECHO = Topic("echo", str, str)


def test_a_question_ends_when_every_gateway_has_answered_failed_or_died(run, join, clock):
    async def echo(text):
        return text * 2

    async def scenario():
        asker, helpful, failing, _dead = [await join() for _ in range(4)]
        helpful.peers.questions.handle(ECHO, echo)
        every = asyncio.create_task(asker.peers.ask(ECHO, "a"))
        first = asyncio.create_task(asker.peers.ask(ECHO, "b", one_is_enough=True))
        await rounds(asker, helpful, failing, count=4)
        assert (await first).answers == ["bb"]
        assert not every.done()
        for _ in range(2):
            clock.now += SILENCE_SECONDS * 0.6
            await rounds(helpful, failing, asker, count=1)
        assert await every == (["aa"], 1)

        many = [asker.peers.ask(ECHO, "c", asker="busy") for _ in range(MOST_OPEN_QUESTIONS + 1)]
        asking = asyncio.gather(*many, asker.peers.ask(ECHO, "d"), return_exceptions=True)
        await rounds(asker, helpful, failing, count=4)
        *_, last_allowed, refused, of_another = await asking
        assert isinstance(refused, TooManyQuestions)
        assert (last_allowed.answers, of_another.answers) == (["cc"], ["dd"])

    run(scenario())
