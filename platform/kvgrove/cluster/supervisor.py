"""Which replicas there are, whose each is, and what a worker is told before it takes traffic."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace

from kvgrove.cluster.client import WorkerClient
from kvgrove.cluster.dispatch import Dispatcher
from kvgrove.cluster.handoff import HandoffCounts
from kvgrove.cluster.link import Launcher
from kvgrove.cluster.replica import Replica, Role
from kvgrove.cluster.router import Policy, Router
from kvgrove.protocol import (
    Configure,
    EngineSettings,
    ModelInfo,
    PurgeGeneration,
    Stats,
    SyncPurges,
    TierTerms,
)
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import OPERATOR

# With no replica to go to, a request waits for this long, and for two starts.
WAIT_SECONDS = 120.0
# How often to look for workers that no gateway uses, and how long to wait before ending one: its
# tenant may have just become dedicated through another gateway.
STRAY_SECONDS = 10.0

Warm = Callable[[Replica, str | None], Awaitable[None]]


async def _no_warming(replica: Replica, tenant_id: str | None) -> None:
    pass


class ReplicaSupervisor:
    """Starts the shared and the dedicated replicas, and keeps them running and configured."""

    info: ModelInfo  # of the shared replica with the smallest pool

    def __init__(
        self,
        launcher: Launcher,
        settings: EngineSettings,
        checkpoint: Callable[[], str],
        policy: Policy = "cache_aware",
    ) -> None:
        """`checkpoint` returns the hash that workers must have loaded, and may block."""
        self.router = Router(settings.block_size, policy)
        self.handoffs = HandoffCounts()
        self._launcher = launcher
        self._settings = settings
        self._checkpoint = checkpoint
        self.shared = [self._shared_replica(index) for index in range(settings.replicas)]
        self._dedicated: dict[str, Replica] = {}  # by tenant id, with those that are retiring
        self._departed_restarts = 0
        self._departed: list[Stats] = []
        self._rules = Rules(settings.eviction_policy)
        self.tier_terms: dict[str, TierTerms] = {}
        self._rules_version = 0
        self._generations: dict[str, PurgeGeneration] = {}  # empty until `sync_purges`
        self._generations_version = 0
        self._synced: WeakSet[WorkerClient] = WeakSet()  # those that have had all generations
        self._tasks: set[asyncio.Task[None]] = set()
        self._warm: Warm = _no_warming
        self._changed = asyncio.Event()
        self._dispatcher = Dispatcher(
            self.router, settings, self.homes, self._wait_seconds, self.handoffs
        )

    async def start(self) -> None:
        """Load the shared replicas. If one cannot, raise StartError and leave none running."""
        starts = [asyncio.create_task(replica.connect()) for replica in self.shared]
        try:
            self.info = min(await asyncio.gather(*starts), key=lambda info: info.capacity_tokens)
        except BaseException:
            for start in starts:
                start.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
            await self.close()
            raise

    def supervise(self, warm: Warm = _no_warming) -> None:
        """Prepare the replicas, and from now on keep them running. Call it once.

        `warm` is awaited for each new worker once it has the rules, and with a tenant's id when
        that tenant comes back to a replica.
        """
        self._warm = warm
        for replica in self.shared:
            self.router.reset(replica.name)
            self._spawn(replica.supervise(self._prepare, self._note_change))
        self._spawn(self._end_strays())

    async def ready(self) -> None:
        """Wait until no shared replica is being readied, and one serves."""
        while not self.serving or any(each.state == "warming" for each in self.shared):
            self._changed.clear()
            await self._changed.wait()

    async def close(self) -> None:
        """Sequences that are still open finish with an error."""
        self._dispatcher.close()
        for task in self._tasks:
            task.cancel()
        replicas = self.replicas
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(each.flush() for each in replicas))
        clients = [each.client for each in replicas if each.client is not None]
        await asyncio.gather(*(client.close() for client in clients))

    @property
    def replicas(self) -> list[Replica]:
        return [*self.shared, *self._dedicated.values()]

    @property
    def serving(self) -> bool:
        return any(replica.serving for replica in self.replicas)

    @property
    def restarts(self) -> int:
        return self._departed_restarts + sum(replica.restarts for replica in self.replicas)

    def is_dedicated(self, tenant_id: str) -> bool:
        replica = self._dedicated.get(tenant_id)
        return replica is not None and replica.order != "retire"

    def homes(self, tenant_id: str) -> Sequence[Replica]:
        """Where a tenant's new requests may run."""
        return [self._dedicated[tenant_id]] if self.is_dedicated(tenant_id) else self.shared

    def is_home(self, replica: Replica, tenant_id: str) -> bool:
        """Every replica is home to what the operator publishes."""
        return tenant_id == OPERATOR.tenant_id or replica in self.homes(tenant_id)

    def holders(self, tenant_id: str | None) -> list[Replica]:
        """The replicas that may have something of a tenant's, or of anybody's."""
        if not tenant_id:
            return self.replicas
        return [*self.shared, *filter(None, [self._dedicated.get(tenant_id)])]

    def configure(
        self, rules: Rules, tiers: dict[str, TierTerms] | None = None, version: int = 0
    ) -> None:
        """Set the rules, for all that is sent afterwards and for workers yet to start."""
        self._rules = rules
        self.tier_terms = tiers or {}
        self._rules_version = version
        shared_rules = self.rules_of("")
        for replica in self.replicas:
            own = self.rules_of(replica.tenant_id) if replica.tenant_id else shared_rules
            self._configure(replica, own)

    def sync_purges(self, changes: Mapping[str, PurgeGeneration | None], version: int) -> None:
        """Take tenants' purge generations: at first all, then those that change. None is deleted.

        They hold for all that is sent afterwards, and for workers that start or attach later.
        """
        self._generations_version = version
        for tenant_id, generation in changes.items():
            if generation is None:
                self._generations.pop(tenant_id, None)
            else:
                self._generations[tenant_id] = generation
        for replica in self.replicas:
            self._sync_purges(replica, changes)

    def rules_of(self, tenant_id: str) -> Rules:
        """The rules of that tenant's dedicated replica, or with no tenant of the shared ones."""
        shares = self._rules.shares
        if tenant_id:
            shares = {tenant_id: shares[tenant_id]} if tenant_id in shares else {}
        elif self._dedicated:
            shares = {key: share for key, share in shares.items() if not self.is_dedicated(key)}
        return dataclasses.replace(self._rules, shares=shares)

    def obstacle(self, dedicated: int, added: int) -> str:
        """Why `added` dedicated workers do not fit beside `dedicated` others. Empty if they do."""
        return self._launcher.obstacle(self.info, dedicated, added)

    def isolate(self, tenant_id: str, dedicated: bool) -> None:
        """From now on the tenant's requests go to a worker of its own, or to the shared ones.

        Those that are open finish where they are, and store nothing more. Call `configure` next.
        """
        if dedicated == self.is_dedicated(tenant_id):
            return
        if not dedicated:
            self._dedicated[tenant_id].give("retire")
            for replica in self.shared:
                self._spawn(self._warm_returning_tenant(replica, tenant_id))
        else:
            if tenant_id in self._dedicated:
                self._spawn(self._warm_returning_tenant(self._dedicated[tenant_id], tenant_id))
            else:
                self._spawn(self._keep_dedicated(self._add_dedicated(tenant_id)))
            self._dedicated[tenant_id].give("serve")
        for replica in self.holders(tenant_id):
            self._sync_purges(replica, [tenant_id])
        # Those that wait must not overtake the rules.
        asyncio.get_running_loop().call_soon(self._dispatcher.wake)

    def _shared_replica(self, index: int) -> Replica:
        settings = replace(self._settings, replica=f"shared-{index}", replica_index=index)
        role: Role = "decode" if settings.prefill_replicas else "both"
        if index >= settings.replicas - settings.prefill_replicas:
            role = "prefill"
            # A prompt that comes here has been admitted already, and holds pages while it waits.
            settings = replace(settings, max_session_wait_seconds=0.0)
        return Replica(settings, "", self._launcher, self._checkpoint, role)

    def _add_dedicated(self, tenant_id: str) -> Replica:
        # On a GPU, the worker's own measure of the same memory may come out a little smaller.
        tokens = self.info.capacity_tokens if self.info.device == "cpu" else None
        settings = replace(
            self._settings,
            replica=f"dedicated-{tenant_id}",
            replicas=self._settings.replicas + 1,
            prefill_replicas=0,
            kv_cache_tokens=tokens or self._settings.kv_cache_tokens,
        )
        replica = Replica(settings, tenant_id, self._launcher, self._checkpoint)
        self._dedicated[tenant_id] = replica
        return replica

    async def _keep_dedicated(self, replica: Replica) -> None:
        await replica.supervise(self._prepare, self._note_change)
        del self._dedicated[replica.tenant_id]
        self._departed += replica.stats.lasting()
        self._departed_restarts += replica.restarts
        self._launcher.release(replica.name)
        if self._settings.disk_cache_gb:
            # This erases its folder, which a worker that died could not do.
            self._configure(self.shared[0], self.rules_of(""))

    async def _end_strays(self) -> None:
        """End the workers of tenants that were deleted or made shared while no gateway watched."""
        unused: set[str] = set()
        while True:
            known = {replica.name for replica in self.replicas}
            were_unused, unused = unused, set(await self._launcher.unused(known))
            for name in (were_unused & unused) - {replica.name for replica in self.replicas}:
                self._launcher.release(name)
            await asyncio.sleep(STRAY_SECONDS)

    async def _warm_returning_tenant(self, replica: Replica, tenant_id: str) -> None:
        if (client := replica.connected) is None:
            return
        try:
            await self._warm(replica, tenant_id)
        except Exception:
            if client.alive:
                raise

    async def _prepare(self, replica: Replica) -> None:
        client = replica.client
        assert client is not None
        self._configure(replica, self.rules_of(replica.tenant_id))
        if not replica.tenant_id and len(self.shared) > 1:
            # A worker that other gateways have used may have many pages already.
            name, router = replica.name, self.router
            has_state = client.info.state is not None
            await client.follow_pages(
                lambda hashes: router.reset(name, hashes, has_state=has_state),
                lambda report: router.report(name, report),
            )
        await replica.stats.refresh(client)
        await self._warm(replica, None)
        await replica.stats.refresh(client)  # or it could be shown as serving, and cold

    def _note_change(self) -> None:
        for replica in self.shared:
            if replica.connected is None:
                self.router.reset(replica.name)
        self._dispatcher.wake()
        self._changed.set()

    def _sync_purges(self, replica: Replica, tenant_ids: Iterable[str]) -> None:
        """Send these tenants' generations, or all on a new link. A tenant that left is None."""
        generations = {
            tenant_id: self._generations.get(tenant_id)
            if self.is_home(replica, tenant_id)
            else None
            for tenant_id in tenant_ids
            if not replica.tenant_id or tenant_id in (replica.tenant_id, OPERATOR.tenant_id)
        }
        for tenant_id, generation in generations.items():
            if generation is None:
                replica.stats.forget(tenant_id)
        if (client := replica.connected) is None or not self._generations:
            return
        if is_new := client not in self._synced:
            self._synced.add(client)
            generations = {k: v for k, v in self._generations.items() if self.is_home(replica, k)}
        if generations:
            version = self._generations_version
            client.tell(lambda query_id: SyncPurges(query_id, generations, is_new, version))

    def _configure(self, replica: Replica, rules: Rules) -> None:
        """Send a worker its rules, and the disk keys of only the tenants that it serves."""
        self._sync_purges(replica, [])  # the disk is opened with the generations
        if replica.client is not None:
            tiers = {k: v for k, v in self.tier_terms.items() if self.is_home(replica, k)}
            names = [each.name for each in self.replicas] if replica is self.shared[0] else []
            version = self._rules_version
            replica.client.tell(lambda query_id: Configure(query_id, rules, tiers, names, version))

    def _wait_seconds(self) -> float:
        return WAIT_SECONDS + 2 * max(replica.load_seconds for replica in self.shared)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
