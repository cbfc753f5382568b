"""Gateways find each other, notice a death, and call each other."""

import asyncio

import pytest
from sqlalchemy import func, select

from kvgrove_tenants.peers import membership
from kvgrove_tenants.peers.changes import publish
from kvgrove_tenants.peers.mailbox import MessageRow
from kvgrove_tenants.peers.membership import MEMBERSHIP, GatewayRow, remove_gateways
from kvgrove_tenants.peers.rpc import MAX_OPEN_CALLS, Method, TooManyCalls
from tests.tenants.peers.gateways import gateway, until

ECHO = Method[str, str]("echo", str, str)


async def echo(text):
    return text * 2


async def add_killed_gateway(database):
    async with database.writing() as session:
        session.add(GatewayRow(id="killed", heartbeat=7))
        await publish(session, MEMBERSHIP)


async def count_messages(database):
    async with database.reading() as session:
        return await session.scalar(select(func.count(MessageRow.position)))


def test_a_call_ends_when_every_gateway_has_answered_or_failed(database_url):
    async def scenario():
        async with (
            gateway(database_url) as helpful,
            gateway(database_url) as _without_the_method,
            gateway(database_url) as caller,
        ):
            helpful.peers.rpc.handle(ECHO, echo)
            rpc = caller.peers.rpc
            longer_than_a_notification = "é" * 100_000
            replies = await rpc.call(ECHO, longer_than_a_notification)
            assert replies == ([longer_than_a_notification * 2], 1)

            many = [rpc.call(ECHO, "c", caller="busy") for _ in range(MAX_OPEN_CALLS + 1)]
            calls = asyncio.gather(*many, rpc.call(ECHO, "d"), return_exceptions=True)
            *_, last_allowed, refused, of_another = await calls
            assert isinstance(refused, TooManyCalls)
            assert (last_allowed.answers, of_another.answers) == (["cc"], ["dd"])
            assert await count_messages(caller.database) == 0

    asyncio.run(scenario())


def test_a_killed_gateway_is_dropped_with_its_mail_and_calls_to_it_end(database_url, monkeypatch):
    monkeypatch.setattr(membership, "HEARTBEAT_SECONDS", 0.05)

    async def scenario():
        async with gateway(database_url) as helpful, gateway(database_url) as caller:
            helpful.peers.rpc.handle(ECHO, echo)
            monkeypatch.setattr(membership, "MISSED_HEARTBEATS", 10**6)
            await add_killed_gateway(caller.database)
            await until(lambda: "killed" in caller.peers.membership.others)
            every = asyncio.create_task(caller.peers.rpc.call(ECHO, "a"))
            assert await caller.peers.rpc.call(ECHO, "b", first_answer=True) == (["bb"], 0)
            assert not every.done()

            monkeypatch.setattr(membership, "MISSED_HEARTBEATS", 20)
            assert await every == (["aa"], 0)
            assert caller.peers.membership.others == {helpful.peers.id}
            assert await count_messages(caller.database) == 0

    asyncio.run(scenario())


def test_a_gateway_that_was_taken_for_dead_rejoins(database_url):
    async def scenario():
        async with gateway(database_url) as paused, gateway(database_url) as other:
            departure = other.peers.membership.departure(paused.peers.id)
            async with paused.peers.membership._turn:  # it cannot write a heartbeat
                async with other.database.writing() as session:
                    await remove_gateways(session, [paused.peers.id])
                await until(departure.done)
            await until(lambda: other.peers.membership.others == {paused.peers.id})

    asyncio.run(scenario())


def test_an_outage_fails_calls_at_once_and_drops_nobody(postgres, monkeypatch):
    monkeypatch.setattr(membership, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(membership, "MISSED_HEARTBEATS", 15)
    url = postgres.new_database()

    async def scenario():
        async with gateway(url) as helpful, gateway(url) as caller:
            helpful.peers.rpc.handle(ECHO, echo)
            departure = caller.peers.membership.departure(helpful.peers.id)
            with postgres.stopped():
                await until(lambda: caller.peers.membership.failing)
                with pytest.raises(StopIteration) as stop:
                    caller.peers.rpc.call(ECHO, "a").send(None)
                assert stop.value.value == ([], 1)
                await asyncio.sleep(1)
            await until(
                lambda: not (caller.peers.membership.failing or caller.peers.changes.failing)
            )
            assert await caller.peers.rpc.call(ECHO, "a") == (["aa"], 0)
            assert not departure.done()

    asyncio.run(scenario())
