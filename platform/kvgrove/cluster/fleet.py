"""All replicas as one worker: each command goes to those that it concerns, and answers add up."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from kvgrove.cluster.chains import Chains
from kvgrove.cluster.client import Kind, MakeQuery, Sink, WorkerClient
from kvgrove.cluster.dispatch import Route
from kvgrove.cluster.link import Launcher
from kvgrove.cluster.replica import Replica
from kvgrove.cluster.router import Policy
from kvgrove.cluster.supervisor import ReplicaSupervisor
from kvgrove.cluster.totals import total, whole_session
from kvgrove.protocol import (
    Answer,
    CacheAnswer,
    CacheQuery,
    Caching,
    EngineSettings,
    Purged,
    PurgedQuery,
    Sampling,
    SessionQuery,
    Sessions,
    SessionsQuery,
    Stats,
    Submit,
    Unpin,
    Urgency,
)
from kvgrove_radix.report import SessionReport, TenantReport

_NOT_URGENT = Urgency()


class Fleet(ReplicaSupervisor):
    """The gateway's one interface to the workers. It lives on the event loop.

    A replica that is down fails no query, and one that is overdue is not waited for if the others
    can answer. It takes its commands in order, so it will have followed a purge before it serves
    anything that was sent later.
    """

    def __init__(
        self,
        launcher: Launcher,
        settings: EngineSettings,
        checkpoint: Callable[[], str],
        policy: Policy = "cache_aware",
    ) -> None:
        super().__init__(launcher, settings, checkpoint, policy)
        self._chains = Chains(settings.hash_key, settings.block_size, self.router.holds)

    def plan_route(self, route: Route, tenant_id: str, caching: Caching, prompt: list[int]) -> None:
        """Hash a prompt, if there is a choice to make. That takes a while, so use a thread."""
        has_choice = len(self.shared) > 1 and tenant_id not in self._dedicated
        if has_choice and self._settings.enable_prefix_caching:
            route.chains = self._chains.of(caching.namespace(tenant_id), prompt)

    def submit(
        self,
        *,
        tenant_id: str,
        caching: Caching,
        prompt: list[int],
        sampling: Sampling,
        continues_prompt: bool,
        sink: Sink,
        choice: int = 0,
        urgency: Urgency = _NOT_URGENT,
        route: Route | None = None,
        only: Replica | None = None,
        take_back: Callable[[], bool] = lambda: False,
    ) -> int:
        """Start a sequence and return its id. With `only` it runs there, serving or not, or fails.

        `sink` is never called before this returns. It gets exactly one Output with `finish`,
        whether the sequence ends, is cancelled or loses its worker. If it loses that after a token,
        it starts again provided that `take_back` can undo all that `sink` has got.
        """
        sequence_id = next(self._dispatcher.sequence_ids)
        submit = Submit(
            sequence_id, tenant_id, prompt, sampling, caching, continues_prompt, choice, urgency
        )
        self._dispatcher.submit(submit, sink, route or Route(), only, take_back)
        return sequence_id

    def cancel(self, sequence_id: int) -> None:
        """Does nothing when the sequence has ended."""
        self._dispatcher.cancel(sequence_id)

    async def ask(
        self, make: MakeQuery, kind: type[Kind], tenant_id: str | None = None
    ) -> list[Kind]:
        """Query every live worker that may have something of the tenant's."""
        return await _answers(self.holders(tenant_id), make, kind)

    async def stats(self, tenant_id: str | None = None) -> Stats:
        replicas = self.replicas if tenant_id is None else self.homes(tenant_id)
        await _until_overdue(
            {
                asyncio.create_task(each.stats.refresh(client, tenant_id)): client
                for each in replicas
                if (client := each.connected)
            }
        )
        if tenant_id is None:
            replicas = self.replicas  # one may have departed meanwhile
        parts = [part for replica in replicas for part in replica.stats.parts(tenant_id)]
        if not parts:
            parts = [self.empty_stats()]
        if tenant_id is None:
            parts += self._departed
        stats = parts[0] if len(parts) == 1 else await asyncio.to_thread(total, parts)
        tenants = stats.tenants
        if tenant_id is not None and tenant_id not in tenants:
            tenants = {tenant_id: TenantReport()}
        return replace(stats, policy=self._rules.policy, tenants=tenants)

    def empty_stats(self) -> Stats:
        """The statistics of a replica whose first worker has yet to answer."""
        return Stats(
            query_id=0,
            policy=self._rules.policy,
            capacity_tokens=self.info.capacity_tokens,
            free_tokens=self.info.capacity_tokens,
            cached_tokens=0,
            held_tokens=0,
            tenants={},
            running_sequences=0,
            waiting_sequences=0,
            steps=0,
            forward_tokens=0,
            preemptions=0,
        )

    async def look_up(
        self, tenant_id: str, caching: Caching, prompt: list[int], route: Route
    ) -> CacheAnswer:
        """Ask the replica that the prompt would go to."""
        replica = self._dispatcher.likely(tenant_id, route, caching.session_id)
        namespace = caching.namespace(tenant_id)
        answers = await _answers(
            [replica] if replica else [],
            lambda id_: CacheQuery(id_, namespace, prompt),
            CacheAnswer,
        )
        return answers[0] if answers else CacheAnswer(0, 0, self.info.capacity_tokens)

    async def unpin(self, tenant_id: str, names: list[str]) -> None:
        await self.ask(lambda id_: Unpin(id_, tenant_id, names), Answer, tenant_id)

    async def purged_tokens(self, tenant_id: str | None, session_id: str) -> int:
        """Wait for the workers to follow a purge that they were sent, and count what it removed."""
        answers = await self.ask(
            lambda id_: PurgedQuery(id_, tenant_id, session_id), Purged, tenant_id
        )
        return sum(answer.tokens for answer in answers)

    async def sessions(self, tenant_id: str, after_id: str, limit: int) -> list[SessionReport]:
        answers = await self.ask(
            lambda id_: SessionsQuery(id_, tenant_id, after_id, limit), Sessions, tenant_id
        )
        return _whole_sessions(answers)[:limit]

    async def session(
        self,
        tenant_id: str,
        session_id: str,
        action: Literal["get", "extend"],
        seconds: float | None = None,
    ) -> SessionReport | None:
        answers = await _answers(
            self.holders(tenant_id),
            lambda id_: SessionQuery(id_, tenant_id, session_id, action, seconds),
            Sessions,
            lambda answer: bool(answer.sessions),
        )
        return next(iter(_whole_sessions(answers)), None)


async def _answers(
    replicas: Sequence[Replica],
    make: MakeQuery,
    kind: type[Kind],
    suffices: Callable[[Kind], bool] = lambda answer: True,
) -> list[Kind]:
    """Overdue workers are waited for only if no other's answer `suffices`."""
    asked = {client.ask(make, kind): client for each in replicas if (client := each.client)}

    def given() -> list[Kind]:
        return [each.result() for each in asked if each.done() and not each.exception()]

    try:
        await _until_overdue(asked)
        if not any(map(suffices, given())):
            await asyncio.gather(*asked, return_exceptions=True)
        return given()
    finally:
        for each in asked:
            each.cancel()


async def _until_overdue(asked: Mapping[asyncio.Future[Any], WorkerClient]) -> None:
    waits = (asyncio.wait([each], timeout=client.due_seconds) for each, client in asked.items())
    await asyncio.gather(*waits)


def _whole_sessions(answers: list[Sessions]) -> list[SessionReport]:
    parts = sorted((each for answer in answers for each in answer.sessions), key=lambda s: s.id)
    return [whole_session(list(same)) for _, same in itertools.groupby(parts, lambda s: s.id)]
