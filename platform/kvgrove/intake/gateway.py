"""The door to the worker: checks, prepares and admits requests, and closes for a drain."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from kvgrove.cluster.client import WorkerClient, WorkerUnavailable
from kvgrove.intake.authentication import Authenticator
from kvgrove.intake.generation import Generation
from kvgrove.intake.limits import Limits
from kvgrove.intake.metrics import Metrics
from kvgrove.intake.preparation import prepare
from kvgrove.intake.records import RecordBook, RequestRecord
from kvgrove.intake.refusal import Cause, Refusal
from kvgrove.intake.request import InferenceRequest
from kvgrove.intake.served_names import ServedNames
from kvgrove.intake.validation import check_request
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import ModelInfo, Stats
from kvgrove_tenants.callers import Caller
from kvgrove_tenants.store import TenantStore
from kvgrove_tenants.usage.ledger import Ledger


class Gateway:
    def __init__(
        self,
        store: TenantStore,
        authenticator: Authenticator,
        ledger: Ledger,
        served_model_names: Sequence[str],
        *,
        caches_prompts: bool = True,
        limits: Limits | None = None,
    ) -> None:
        """`caches_prompts` is the engine's `enable_prefix_caching`; usage reports writes by it."""
        self.store = store
        self.limits = limits or Limits()
        self.names = ServedNames(served_model_names, self.limits.model_name_chars)
        self.authenticator = authenticator
        self.ledger = ledger
        self.metrics = Metrics()
        self.records = RecordBook(self.limits.records_per_tenant)
        self.started_at = int(time.time())
        self._caches_prompts = caches_prompts
        self._attached: tuple[WorkerClient, Renderer] | None = None
        self._draining = False
        self._active: set[Generation] = set()
        self._idle = asyncio.Event()
        self._idle.set()

    def attach(self, worker: WorkerClient, renderer: Renderer) -> None:
        """Begin to serve. Until now, all that needs the model is refused as loading."""
        self._attached = (worker, renderer)

    def begin_drain(self) -> None:
        """Admit nothing more. Requests already admitted carry on."""
        self._draining = True

    async def drained(self, timeout_seconds: float) -> None:
        """Wait for admitted requests to be answered, then fail those that are left."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), timeout_seconds)
        for generation in list(self._active):
            generation.abort(
                Refusal(Cause.DRAINING, "The server shut down before the reply was complete.")
            )

    def forget_tenant(self, tenant_id: str) -> None:
        self.records.forget(tenant_id)

    def check_health(self) -> None:
        """Raise the `Refusal` that a new request would get for the server's state."""
        if self._draining:
            raise Refusal(Cause.DRAINING, "The server is shutting down and takes no new requests.")
        if not self._loaded()[0].alive:
            raise _engine_stopped()

    def model_info(self) -> ModelInfo:
        return self._loaded()[0].info

    async def stats(self) -> Stats:
        try:
            return await self._loaded()[0].stats()
        except WorkerUnavailable as error:
            raise _engine_stopped() from error

    @asynccontextmanager
    async def generate(
        self, caller: Caller, request: InferenceRequest, request_id: str, received_at: float
    ) -> AsyncIterator[Generation]:
        """Run a request for the length of the block; leaving it cancels whatever still runs.

        Every fault of the request is raised on entry. `received_at` is a `time.monotonic()`.
        """
        self.check_health()
        worker, renderer = self._loaded()
        self.names.check(request.model)
        check_request(request, worker.info, self.limits)

        generation = Generation(worker, caches_prompts=self._caches_prompts)
        self._active.add(generation)
        self._idle.clear()
        try:
            prompts = await asyncio.to_thread(prepare, request, renderer, worker.info)
            record = RequestRecord(
                id=request_id,
                created=int(time.time()),
                model=request.model,
                prompt_tokens=sum(len(prompt.token_ids) for prompt in prompts),
            )
            generation.start(request, prompts, caller.tenant_id, record, received_at)
            self.records.add(caller.tenant_id, record)
            yield generation
        except WorkerUnavailable as error:
            raise _engine_stopped() from error
        finally:
            generation.abort(Refusal(Cause.DISCONNECTED, "The reply was abandoned."))
            self._active.remove(generation)
            if not self._active:
                self._idle.set()

    def _loaded(self) -> tuple[WorkerClient, Renderer]:
        if self._attached is None:
            raise Refusal(Cause.LOADING, "The model is still loading. Try again shortly.")
        return self._attached


def _engine_stopped() -> Refusal:
    return Refusal(Cause.ENGINE_FAILED, "The engine has stopped. The server's log has the cause.")
