"""Keeps this server's workers in step with the scripts, whichever gateway changed them."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from kvgrove.cluster.replica import Replica
from kvgrove.errors import StartError
from kvgrove.gateway.admission.metering import Metering
from kvgrove.gateway.authentication import CallerRef
from kvgrove.gateway.jobs.warmup.placement import SUSPENDED, Compute, Placement, Progress, naming
from kvgrove.gateway.jobs.warmup.rerun import TenantRerun
from kvgrove.gateway.jobs.warmup.runner import Run, Runner
from kvgrove.gateway.jobs.warmup.script import WarmupScript, as_json
from kvgrove.gateway.jobs.warmup.sources import ScriptPlan, Sources
from kvgrove.gateway.jobs.warmup.state import PromptState, ScriptState
from kvgrove.gateway.refusal import Cause, Refusal, shown
from kvgrove_radix.tree.node import OPERATOR
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.callers import Admin
from kvgrove_tenants.directory.config import Quota
from kvgrove_tenants.directory.directory import TenantDirectory
from kvgrove_tenants.errors import StoreError
from kvgrove_tenants.peers.changes import AUDIT
from kvgrove_tenants.stored.warmups import WARMUPS, ScriptKey, WarmupStore

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_OPERATOR = OPERATOR.tenant_id
_PAUSE_SECONDS = 0.25  # between two readings of the scripts
_OPEN_CHANGES = 8  # of one owner
# How many tenants' own scripts are rendered at once, and how many are rerun at once on a replica.
_CONCURRENT_TENANTS = 4
# A script runs again when one of these changes for a tenant that it warms.
_MODE_FIELDS = (
    "canonical_tools",
    "tool_response_reuse",
    "cache_max_pinned_tokens",
    "cache_max_tokens",
    "weight",
    *Quota.__struct_fields__,
)


class WarmupManager:
    """All warmup scripts, and what each has put in the workers' caches.

    One owner's scripts change one at a time. Traffic waits only for the operator's.
    """

    def __init__(
        self,
        runner: Runner,
        store: WarmupStore,
        database: Database,
        directory: TenantDirectory,
        metering: Metering,
        files: Sequence[WarmupScript],
    ) -> None:
        self._runner = runner
        self._store = store
        self._changes = database.changes
        self._directory = directory
        self._metering = metering
        self._files = files
        self._sources = Sources(store, directory, files)
        self._placed: dict[ScriptKey, Placement] = {}
        # By owner, in the order in which they will run.
        self._outdated: dict[str, dict[ScriptKey, None]] = {}
        self._updating: set[str] = set()  # the owners that have a task for that
        # Until all scripts have been read, what a worker has may belong to one of them.
        self._knows_published = False
        self._knows_pins = False
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._render_slots = asyncio.Semaphore(_CONCURRENT_TENANTS)
        self._rerun_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._tasks: dict[asyncio.Task[Any], str | None] = {}  # each with the owner that asked
        self._closed = False

    def check_files(self) -> None:
        """Raise StartError for a `--warmup` file's message or tool that no request could have."""
        for script in self._files:
            for index, prompt in enumerate(script.prompts):
                try:
                    with naming(PromptState(index=index, tenant=None)):
                        self._runner.check(prompt)
                except Refusal as refusal:
                    raise StartError(_line(script.name, refusal.message)) from None

    async def start(self, say: Callable[[str], object]) -> None:
        """Run the operator's scripts, and begin the tenants'.

        Raises StartError if a `--warmup` file fails, other than for a tenant of a plan.
        """

        def report(name: str, prompt: PromptState) -> None:
            if prompt.state == "warm":
                say(_line(name, prompt.summary()))

        await self._find_outdated()
        async with self._lock(_OPERATOR):
            await self._update(_OPERATOR, self._outdated.pop(_OPERATOR, {}), report)
        for key in self._sources.files:
            state = self._placed[key].state
            if state.source == "stored":
                say(_line(key.name, "is stored as well. The file counts once that is deleted."))
                continue
            for prompt in state.prompts:
                if prompt.state == "failed" and prompt.plan is None:
                    raise StartError(_line(key.name, prompt.summary()))
        for topic in (WARMUPS, AUDIT):
            self._changes.subscribe(topic, self._on_change)
        await self._follow()
        await self._end_stray_pins()

    async def repeat(self, replica: Replica, tenant_id: str | None) -> None:
        """Give a replica what is warm on the others, all of it or one tenant's, as overhead.

        It returns once the operator's scripts have run. Tenants' own go on beside the traffic.
        """
        if self._knows_published:
            # A worker that outlived its link may have what was deleted meanwhile.
            await self._retain(with_pins=self._knows_pins)
        await self._repeat(_OPERATOR, replica, tenant_id)
        keys: defaultdict[str, list[ScriptKey]] = defaultdict(list)
        for key in self._placed:
            if key.owner_id != _OPERATOR and tenant_id in (None, key.owner_id):
                keys[key.owner_id].append(key)
        for owner_id, own_keys in keys.items():
            self._spawn(self._repeat(owner_id, replica, tenant_id, own_keys))

    async def close(self) -> None:
        self._closed = True
        await self._changes.unsubscribe(self._on_change)
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def states(self, owner_id: str) -> list[ScriptState]:
        keys = sorted(key for key in self._placed if key.owner_id == owner_id)
        return await self._current_states([self._placed[key] for key in keys])

    async def state(self, key: ScriptKey) -> ScriptState:
        if key not in self._placed:
            raise _not_found(key)
        (state,) = await self._current_states([self._placed[key]])
        return state

    async def _current_states(self, scripts: Sequence[Placement]) -> list[ScriptState]:
        tenant_ids = list({tenant_id for placed in scripts for tenant_id, _ in placed.pinned})
        shortened = await self._runner.shortened_pins(tenant_ids) if tenant_ids else set()
        return [placed.state_with(shortened) for placed in scripts]

    # Changes that this gateway takes

    def put(
        self, script: WarmupScript, sender: Admin | CallerRef, progress: Progress
    ) -> asyncio.Task[ScriptState]:
        """Run it and then store it. If that fails, the script of this name stays as it was.

        The task goes on whether or not anybody waits for it.
        """
        owner_id = _OPERATOR if isinstance(sender, Admin) else sender.require().tenant_id
        if sum(each == owner_id for each in self._tasks.values()) >= _OPEN_CHANGES:
            problem = f"{_OPEN_CHANGES} of your warmup scripts are still to run. Try again shortly."
            raise Refusal(Cause.QUEUE_FULL, problem)
        key = ScriptKey(owner_id, script.name)
        return self._spawn(self._put(key, script, sender, progress), owner_id)

    async def delete(self, key: ScriptKey, admin: Admin | None) -> None:
        """Delete a script with its pins and published prefixes. Tenants' pages stay cached."""
        async with self._lock(key.owner_id):
            if not await self._store.delete(key, admin):
                if key not in self._sources.files:
                    raise _not_found(key)
                raise Refusal(
                    Cause.CONFLICT,
                    f"The script {key.name!r} comes from --warmup. Start without the flag instead.",
                )
            await self._update(key.owner_id, [key])

    async def _put(
        self, key: ScriptKey, script: WarmupScript, sender: Admin | CallerRef, progress: Progress
    ) -> ScriptState:
        admin, payer = (sender, None) if isinstance(sender, Admin) else (None, sender)
        async with self._lock(key.owner_id):
            await self._store.check_room(key)
            plan, parts = await self._sources.addressed(key, script)
            data = await asyncio.to_thread(lambda: {to: as_json(parts[to]) for to in parts})
            old = self._placed.get(key)
            new = self._place(key, plan)

            async def compute(run: Run) -> None:
                await self._runner.compute(run, payer, may_wait=run is not new.runs[0])

            try:
                await self._prepare_sent(new, plan, payer)
                await self._unpublish(key.owner_id)
                await new.compute(compute, progress, strict=True)
                new.version = await self._store.put(key, data, admin)
            except Exception:
                await self._undo(new, old, payer)
                raise
            new.state.created_at = int(time.time())
            return new.state

    async def _prepare_sent(
        self, new: Placement, plan: ScriptPlan, payer: CallerRef | None
    ) -> None:
        """Rendering is costly: a tenant needs a request left, and a refusal takes it."""
        if payer is not None:
            await self._metering.require_request(payer)
        try:
            await new.prepare(plan.tasks, strict=True)
        except Refusal as refusal:
            if payer is not None:
                await self._metering.charge_refusal(payer, refusal)
            raise

    async def _undo(
        self, failed: Placement, old: Placement | None, payer: CallerRef | None
    ) -> None:
        if old is None:
            del self._placed[failed.key]
        else:
            self._placed[failed.key] = old
        await failed.keep_pins(old.pinned if old else ())
        await self._unpublish(failed.key.owner_id)
        if old is not None:
            await old.restore(failed, partial(self._runner.restore, payer=payer))

    # Following the database

    async def _on_change(self) -> None:
        await self._follow()
        await asyncio.sleep(_PAUSE_SECONDS)

    async def _follow(self) -> None:
        await self._directory.catch_up()
        self._runner.cancel_inactive()
        await self._find_outdated()
        self._begin_updates()

    async def _find_outdated(self) -> None:
        versions = await self._sources.versions()
        for key in [*(self._placed.keys() - versions.keys()), *versions]:
            placed = self._placed.setdefault(
                key, Placement(self._runner, key, ScriptState(name=key.name))
            )
            if not self._is_current(placed, versions.get(key)):
                self._mark_outdated(key)

    def _mark_outdated(self, key: ScriptKey) -> None:
        self._outdated.setdefault(key.owner_id, {})[key] = None

    def _begin_updates(self) -> None:
        for owner_id in [each for each in self._outdated if each not in self._updating]:
            self._updating.add(owner_id)
            self._spawn(self._keep_updating(owner_id))

    async def _keep_updating(self, owner_id: str) -> None:
        # A database driver may turn the cancellation by `close` into an error.
        while owner_id in self._outdated and not self._closed:
            keys = self._outdated.pop(owner_id)
            try:
                async with self._lock(owner_id):
                    await self._update(owner_id, keys)
            except StoreError:
                self._outdated[owner_id] = keys | self._outdated.get(owner_id, {})
                await asyncio.sleep(_PAUSE_SECONDS)
            except Exception:
                logger.exception("Could not follow the warmup scripts.")
        self._updating.remove(owner_id)
        await self._end_stray_pins()

    async def _update(
        self,
        owner_id: str,
        keys: Iterable[ScriptKey],
        report: Callable[[str, PromptState], object] = lambda name, prompt: None,
    ) -> None:
        """Bring scripts of one owner up to date. What they no longer want first makes room."""
        changed: list[Placement] = []
        async with nullcontext() if owner_id == _OPERATOR else self._render_slots:
            plans = {key: await self._sources.load(key) for key in keys}
            for key, plan in plans.items():
                old = self._placed.get(key)
                if plan is None:
                    if old is not None:
                        del self._placed[key]
                        await old.keep_pins(())
                elif old is None or not self._is_current(old, plan.version):
                    new = self._place(key, plan)
                    changed.append(new)
                    unchanged = old.unchanged_runs(new) if old else []
                    await new.prepare(plan.tasks, strict=False, unchanged=unchanged)
        await self._unpublish(owner_id)
        compute = self._unbilled(owner_id, None)
        for placed in changed:
            await placed.compute(compute, partial(report, placed.key.name), strict=False)
            for prompt in placed.state.prompts:
                if prompt.error is not None:
                    logger.warning("%s", _line(placed.key.name, prompt.summary()))

    async def _repeat(
        self,
        owner_id: str,
        replica: Replica,
        tenant_id: str | None,
        keys: Sequence[ScriptKey] | None = None,
    ) -> None:
        """Copy one owner's warm prompts. One that warms meanwhile reaches the replica itself."""
        client, copy = replica.client, self._unbilled(owner_id, replica)
        keys = keys or [key for key in self._placed if key.owner_id == owner_id]
        runs = [(key, run) for key in keys if key in self._placed for run in self._placed[key].warm]
        for key, run in runs:
            if replica.connected is not client:
                return
            is_wanted = tenant_id in (None, run.caller.tenant_id) and self._has(key, run)
            if not is_wanted or not self._runner.is_home(run, replica):
                continue
            try:
                await copy(run)
            except Refusal as refusal:
                if refusal.cause not in (Cause.CANCELLED, Cause.SUSPENDED):
                    logger.warning("%s", _line(key.name, f"on {replica.name}: {refusal.message}"))
            if not self._has(key, run):  # its script has changed meanwhile
                if run.state.pin:
                    await self._runner.unpin(run.pin)
                await self._unpublish(owner_id)

    # Removing what no script wants

    async def _unpublish(self, owner_id: str) -> None:
        """Call it when an owner's prompts have changed. Only the operator publishes."""
        if owner_id == _OPERATOR:
            self._knows_published = True
            await self._retain(with_pins=False)

    async def _end_stray_pins(self) -> None:
        """Once, when all scripts have been read. Workers on Ray may be older than this gateway."""
        if not (self._knows_pins or self._outdated or self._updating or self._closed):
            self._knows_pins = True
            await self._retain(with_pins=True)

    async def _retain(self, *, with_pins: bool) -> None:
        runs = [run for placed in self._placed.values() for run in placed.runs]
        if not (lost := await self._runner.retain(runs, with_pins=with_pins)):
            return
        for key, placed in self._placed.items():
            if any((run.caller.tenant_id, run.name) in lost for run in placed.runs):
                placed.lost_pages = True
                self._mark_outdated(key)
        # Not at once: the prompts that the room was made for go first.
        self._spawn(self._update_after_operator())

    async def _update_after_operator(self) -> None:
        async with self._lock(_OPERATOR):
            self._begin_updates()

    # Helpers

    def _place(self, key: ScriptKey, plan: ScriptPlan) -> Placement:
        """Until it is prepared, it has the prompts and pins of the script that it replaces."""
        modes = {task.tenant_id: self._mode(task.tenant_id) for task in plan.tasks}
        plan.state.state = "running"
        placed = Placement(self._runner, key, plan.state, plan.version, modes, plan.members)
        if (old := self._placed.get(key)) is not None:
            placed.runs, placed.pinned = old.runs, dict(old.pinned)
        self._placed[key] = placed
        return placed

    def _has(self, key: ScriptKey, run: Run) -> bool:
        placed = self._placed.get(key)
        return placed is not None and any(each.is_same(run) for each in placed.runs)

    def _is_current(self, placed: Placement, version: str | None) -> bool:
        if placed.lost_pages or placed.version != version:
            return False
        if any(
            self._directory.tenants_on_plan(plan) != had for plan, had in placed.members.items()
        ):
            return False
        return all(self._mode(tenant_id) == mode for tenant_id, mode in placed.modes.items())

    def _mode(self, tenant_id: str) -> object:
        """The tenant's settings that decide whether its prompts run, and into which entries."""
        if (config := self._directory.tenant_config(tenant_id)) is None:
            return None
        if config.suspended:
            return SUSPENDED
        # In `TenantConfig`, the default pin limit and a lifted one are both None.
        values = self._directory.cache_values(tenant_id)
        sets_pin_limit = values is not None and "cache_max_pinned_tokens" in values.in_effect
        return [sets_pin_limit, *(getattr(config, name) for name in _MODE_FIELDS)]

    def _unbilled(self, owner_id: str, replica: Replica | None) -> Compute:
        """How an owner's stored prompts are computed, on one replica or on all of a tenant's."""
        if owner_id != _OPERATOR:
            name = (replica or self._runner.state.fleet.homes(owner_id)[0]).name
            slots = self._rerun_slots.setdefault(name, asyncio.Semaphore(_CONCURRENT_TENANTS))
            return TenantRerun(self._metering.quotas, self._runner, slots, replica).compute
        if replica is None:
            return partial(self._runner.compute, payer=None)
        return partial(self._runner.copy, replica=replica)

    def _lock(self, owner_id: str) -> asyncio.Lock:
        return self._locks.setdefault(owner_id, asyncio.Lock())

    def _spawn(
        self, work: Coroutine[Any, Any, Result], asked_by: str | None = None
    ) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks[task] = asked_by
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        asked_by = self._tasks.pop(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and asked_by is None:  # otherwise it is the sender's reply
            logger.error("Could not run a warmup script.", exc_info=error)


def _line(name: str, text: str) -> str:
    return f"Warmup {name!r} {text}"


def _not_found(key: ScriptKey) -> Refusal:
    return Refusal(Cause.NOT_FOUND, f"There is no warmup script named {shown(key.name)}.")
