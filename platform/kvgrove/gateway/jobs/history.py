"""History prefill: while a client runs its tool, an idle replica computes what it will send next.

A reply seldom comes back as the tokens that the model wrote. The template drops its reasoning, or
spells its calls anew, and the next turn computes all from there on. This computes it beforehand.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kvgrove.cluster.dispatch import Route
from kvgrove.cluster.replica import Replica
from kvgrove.gateway.admission.threads import ThreadPools
from kvgrove.gateway.cache_admin.manager import CacheManager
from kvgrove.gateway.insight.metrics import Metrics
from kvgrove.gateway.insight.what_if.recorder import TraceRecorder
from kvgrove.gateway.jobs.overhead import overhead_entry
from kvgrove.gateway.preparation.lengths import ContextLimit
from kvgrove.gateway.preparation.prepare import PreparedPrompt, PreparedRequest, render
from kvgrove.gateway.refusal import Refusal
from kvgrove.gateway.state import ServerState
from kvgrove.gateway.stream import OutputStream
from kvgrove.prompts.conversation import Conversation, Message
from kvgrove.prompts.next_turn import goes_on_from, history_tokens, next_turn
from kvgrove.protocol import Caching, Finish, Output, Sampling, Urgency
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_radix.tree.tokens import Tokens, as_tokens, common_tokens
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.usage.ledger import Ledger

logger = logging.getLogger(__name__)

# A client that answers at once is back by then, and is not made to wait for a step.
_PAUSE_SECONDS = 0.05
# The bounds on the replies that wait for an idle replica. The oldest go first.
_WAIT_SECONDS = 60.0
_TENANT_REPLIES = 16
_TOTAL_REPLIES = 64
_TOTAL_BYTES = 64 * 2**20
_ATTEMPTS = 3  # each request that arrives cancels the one in progress
_BACKGROUND = Urgency(is_background=True)


@dataclass(eq=False, slots=True)
class _Reply:
    """A reply whose history has yet to be computed."""

    caller: Caller
    prompt: PreparedPrompt
    conversation: Conversation
    message: Message
    output: Tokens
    body_bytes: int
    attempts: int = 0


class HistoryPrefill:
    """Keeps the latest replies, and computes each one's history on its replica when that is idle.

    It lives on the event loop. Its work is the operator's overhead, and is no request.
    """

    def __init__(
        self,
        state: ServerState,
        cache: CacheManager,
        threads: ThreadPools,
        ledger: Ledger,
        metrics: Metrics,
        trace: TraceRecorder,
        *,
        is_enabled: bool,
    ) -> None:
        self._state = state
        self._cache = cache
        self._threads = threads
        self._ledger = ledger
        self._metrics = metrics
        self._trace = trace
        self._is_enabled = is_enabled
        self._replies: dict[_Reply, asyncio.TimerHandle] = {}  # oldest first, with its expiry
        self.tasks: dict[str, asyncio.Task[None]] = {}  # by replica name

    def admitted(self, tenant_id: str, prepared: PreparedRequest) -> None:
        """Drop the replies whose next turn this is."""
        if (conversation := prepared.prompts[0].conversation) is None:
            return
        for reply in self._replies_of(tenant_id):
            if goes_on_from(conversation, reply.conversation):
                self._drop(reply)

    def settled(self, stream: OutputStream, body_bytes: int) -> None:
        """Keep a request's reply, and use its replica if that now falls idle."""
        if not self._is_enabled:
            return
        self._keep(stream, body_bytes)
        name = stream.record.replica
        if name is not None and name not in self.tasks and self._newest_on(name) is not None:
            self.tasks[name] = asyncio.create_task(self._work_while_idle(name))

    def purged(self, tenant_ids: Collection[str]) -> None:
        """Drop the replies of tenants whose purge generation changed. The operator's is all's."""
        for reply in list(self._replies):
            if reply.caller.tenant_id in tenant_ids or OPERATOR.tenant_id in tenant_ids:
                self._drop(reply)

    def _keep(self, stream: OutputStream, body_bytes: int) -> None:
        caller, prompt = stream.counter.caller, stream.prepared.prompts[0]
        conversation = prompt.conversation
        if stream.failure or stream.reply is None or conversation is None:
            return
        is_purged = self._cache.purges.current(caller.tenant_id).overtakes(prompt.caching)
        if is_purged or not stream.counter.finishes[0].stored or conversation.continues_last:
            return
        output = stream.counter.outputs[0]
        reply = _Reply(caller, prompt, conversation, stream.reply.message(), output, body_bytes)
        loop = asyncio.get_running_loop()
        self._replies[reply] = loop.call_later(_WAIT_SECONDS, self._drop, reply)
        for old in self._replies_of(caller.tenant_id)[:-_TENANT_REPLIES]:
            self._drop(old)
        while (
            len(self._replies) > _TOTAL_REPLIES
            or sum(each.body_bytes for each in self._replies) > _TOTAL_BYTES
        ):
            self._drop(next(iter(self._replies)))

    def _drop(self, reply: _Reply) -> None:
        if (expiry := self._replies.pop(reply, None)) is not None:
            expiry.cancel()

    def _replies_of(self, tenant_id: str) -> list[_Reply]:
        return [each for each in self._replies if each.caller.tenant_id == tenant_id]

    def _newest_on(self, name: str) -> _Reply | None:
        on_replica = (each for each in reversed(self._replies) if each.prompt.route.replica == name)
        return next(on_replica, None)

    def _idle_replica(self, name: str) -> Replica | None:
        replica = next((each for each in self._state.fleet.replicas if each.name == name), None)
        if self._state.is_draining or replica is None or not replica.serving:
            return None
        return None if replica.client is None or replica.client.open_sequences else replica

    async def _work_while_idle(self, name: str) -> None:
        try:
            await asyncio.sleep(_PAUSE_SECONDS)
            while self._idle_replica(name) and (reply := self._newest_on(name)):
                reply.attempts += 1
                is_done = True
                try:
                    is_done = await self._prefill(reply, name)
                finally:
                    if is_done or reply.attempts == _ATTEMPTS:
                        self._drop(reply)
                if not is_done:
                    await asyncio.sleep(_PAUSE_SECONDS)
        except Exception:
            logger.exception("Could not compute a reply's history")
        finally:
            del self.tasks[name]

    async def _prefill(self, reply: _Reply, name: str) -> bool:
        """Returns false if a request came in between."""
        tenant_id, purges = reply.caller.tenant_id, self._cache.purges
        generation = purges.current(tenant_id)
        work = partial(self._history, reply, self._cache.context_limit(reply.caller))
        history = await self._threads.for_body(reply.body_bytes).run(tenant_id, work)
        if purges.generations.get(tenant_id) != generation:
            self._state.model.renderer.forget(tenant_id)  # it may be tokenised after the purge
        if history is None or reply not in self._replies:
            return True
        if (replica := self._idle_replica(name)) is None:
            return False
        ended = asyncio.Future[Finish]()
        token_ids, caching = history
        record = self._trace.watch_background(tenant_id, token_ids, caching, name)
        self._state.fleet.submit(
            tenant_id=tenant_id,
            caching=caching,
            prompt=token_ids,
            sampling=Sampling(max_tokens=0),
            continues_prompt=False,
            sink=partial(self._settle, ended, record),
            urgency=_BACKGROUND,
            route=Route(reply.prompt.route.chains),
            only=replica,
        )
        return (await ended).reason != "cancelled"

    def _history(self, reply: _Reply, context: ContextLimit) -> tuple[list[int], Caching] | None:
        """The prompt to compute, or None if the request itself has cached it. Runs in a thread."""
        renderer = self._state.model.renderer
        guess = next_turn(reply.conversation, reply.message)
        try:
            rendered = render(guess, "messages", renderer, reply.caller, context)
        except Refusal:
            return None  # and so will the next turn be refused
        token_ids = history_tokens(reply.conversation, rendered)
        # A reply's last token never goes through the model.
        computed = as_tokens(reply.prompt.token_ids) + reply.output[:-1]
        same_tokens = common_tokens(computed.tobytes(), as_tokens(token_ids).tobytes())
        if same_tokens in (len(computed), len(token_ids)):
            return None
        # The snapshots that it passes stay named. Like any sequence, it leaves one at its end.
        caching = reply.prompt.caching
        passed = tuple(each for each in caching.snapshots if each <= same_tokens)
        return token_ids, replace(caching, leases=(), segments=(), snapshots=passed)

    def _settle(
        self, ended: asyncio.Future[Finish], record: Callable[[Finish], None], output: Output
    ) -> None:
        if (finish := output.finish) is None:
            return
        record(finish)
        if finish.forward_tokens:
            entry = overhead_entry(f"history_{secrets.token_hex(16)}", finish)
            self._ledger.record(replace(entry, is_request=False))
            self._metrics.history_prefilled(finish.forward_tokens)
        if not ended.done():
            ended.set_result(finish)
