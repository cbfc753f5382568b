"""One replica of the model, whose worker process is restarted whenever it ends."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from kvgrove.cluster.client import WorkerClient, WorkerUnavailable
from kvgrove.cluster.link import Launcher
from kvgrove.cluster.totals import ReplicaStats
from kvgrove.errors import StartError
from kvgrove.protocol import Answer, EngineSettings, Flush, ModelInfo, Vacate

logger = logging.getLogger(__name__)

State = Literal["starting", "warming", "serving", "draining", "drained", "failed"]
# Only a fleet with prefill replicas has the last two. Its decode replicas compute short prompts.
Role = Literal["both", "prefill", "decode"]
# All but the first let open sequences finish, and take no new ones.
Order = Literal["serve", "drain", "restart", "retire"]

# The waits before restarts that follow each other. A worker that has lasted resets them,
# and one that got as far as serving keeps them short.
BACKOFF_SECONDS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
_LASTING_SECONDS = 10
_SHORT_BACKOFFS = 2
_FLUSH_SECONDS = 10


class Replica:
    def __init__(
        self,
        settings: EngineSettings,
        tenant_id: str,
        launcher: Launcher,
        checkpoint: Callable[[], str],
        role: Role = "both",
    ) -> None:
        """`tenant_id` is empty for a shared replica."""
        self.name = settings.replica
        self.tenant_id = tenant_id
        self.role = role
        self.client: WorkerClient | None = None  # the latest, which may be dead
        self.order: Order = "serve"
        self.restarts = 0
        self.error: str | None = None  # why the last worker ended or did not start
        self.stats = ReplicaStats()
        self.load_seconds = 0.0  # of the last start
        self.loaded_at = 0.0
        self.settings = settings
        self._launcher = launcher
        self._checkpoint = checkpoint
        self._warm = False
        self._ended_at = -math.inf  # by order
        self._backing_off = False
        self._changed = asyncio.Event()

    @property
    def connected(self) -> WorkerClient | None:
        return self.client if self.client is not None and self.client.alive else None

    @property
    def serving(self) -> bool:
        return self._warm and self.order == "serve" and self.connected is not None

    @property
    def state(self) -> State:
        if (client := self.connected) is None:
            return "failed" if self._backing_off else "starting"
        if not self._warm:
            return "warming"
        if self.order == "serve":
            return "serving"
        return "drained" if self.order == "drain" and not client.open_sequences else "draining"

    @property
    def excused_until(self) -> float:
        """When it last held back a restart for its open sequences, which is no fault."""
        is_waiting = self.order == "restart" and self.connected is not None
        return time.monotonic() if is_waiting else self._ended_at

    def give(self, order: Order) -> None:
        self.order = order
        self._changed.set()

    async def connect(self) -> ModelInfo:
        """Start a worker or attach to one. Raises StartError."""
        began_at = time.monotonic()
        link, settings = await self._launcher.open(self.settings, bool(self.tenant_id))
        client = await WorkerClient.start(link, settings, self._checkpoint, self._changed.set)
        self.client = client
        self._warm = False
        self.loaded_at = time.monotonic()
        self.load_seconds = self.loaded_at - began_at
        if client.info.device == "cpu":
            # The default follows free memory, which the other replicas go on to fill.
            self.settings = replace(self.settings, kv_cache_tokens=client.info.capacity_tokens)
        return client.info

    async def supervise(
        self, prepare: Callable[["Replica"], Awaitable[None]], on_change: Callable[[], None]
    ) -> None:
        """Keep a worker here until it is retired. `prepare` readies each for traffic."""
        failures = 0
        is_first = True
        while self.order != "retire":
            if not is_first:
                self.restarts += 1
            is_first = False
            try:
                if self.connected is None:
                    await self.connect()
                by_order = await self._serve(prepare, on_change)
                on_change()
                if by_order:
                    failures = 0
                    continue
                assert self.client is not None
                self.error = await self.client.died()
                if time.monotonic() - self.loaded_at > _LASTING_SECONDS:
                    failures = 0
                elif self._warm:
                    failures = min(failures, _SHORT_BACKOFFS)
            except StartError as error:
                self.error = str(error)
            except Exception as error:
                logger.exception("Could not start the replica %s", self.name)
                self.error = f"The gateway could not start its worker: {error!r}."
            seconds = BACKOFF_SECONDS[min(failures, len(BACKOFF_SECONDS) - 1)]
            logger.error("Replica %s: %s It starts again in %g s.", self.name, self.error, seconds)
            failures += 1
            await self._back_off(seconds)

    async def _serve(
        self, prepare: Callable[["Replica"], Awaitable[None]], on_change: Callable[[], None]
    ) -> bool:
        """Returns whether the worker was ended by order."""
        client = self.client
        assert client is not None
        if self.order == "restart":
            self.order = "serve"  # this worker is new already
        try:
            await prepare(self)
        except Exception:
            if client.alive:
                logger.exception("Could not ready the replica %s", self.name)
                await client.kill()
        self._warm = client.alive
        while client.alive:
            on_change()
            if self.order in ("restart", "retire") and not client.open_sequences:
                await self._end(client)
                return True
            self._changed.clear()
            await self._changed.wait()
        return False

    async def _end(self, client: WorkerClient) -> None:
        self._warm = False
        with suppress(WorkerUnavailable):
            await client.ask(Vacate, Answer)
        await self.stats.refresh(client)
        await self.flush()
        self._ended_at = time.monotonic()
        await client.kill()

    async def flush(self) -> None:
        """Let the worker finish its writes to disk, and its erasing."""
        if self.settings.disk_cache_gb and (client := self.connected) is not None:
            with suppress(TimeoutError, WorkerUnavailable):
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await client.ask(lambda id_: Flush(id_, _FLUSH_SECONDS), Answer)

    async def _back_off(self, seconds: float) -> None:
        """Wait before a restart. An order ends the wait."""
        self._backing_off = True
        self._changed.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)
        self._backing_off = False
