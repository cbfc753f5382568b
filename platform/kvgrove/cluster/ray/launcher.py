"""Starts workers on Ray, or attaches to those that another gateway has started."""

import asyncio
import hashlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import ActorUnavailableError, RayError

from kvgrove.cluster.link import Link
from kvgrove.cluster.ray.deployment import Deployment
from kvgrove.cluster.ray.host import Refused, WorkerSpec
from kvgrove.cluster.ray.link import RayLink
from kvgrove.cluster.ray.room import bundle_of, described, places
from kvgrove.errors import StartError
from kvgrove.protocol import EngineSettings, ModelInfo
from kvgrove.settings import Settings, flag_name

_FIRST = "shared-0"
_PLACING_PATIENCE = 4  # times --hang-seconds
_STARTING_SECONDS = 120  # for an actor that has its place
_RETRY_SECONDS = 0.25
_ROOM_SECONDS = 2  # for which a change of isolation may hold up the event loop
# Beside the engine's. The first two are part of the rules, which gateways must not fight over.
_AGREED = ("max_pinned_fraction", "session_branches", "ray_worker_cpus")


class RayLauncher:
    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self._deployment = deployment
        self._settings = settings
        folder = os.path.expanduser(settings.model)
        self._model = os.path.abspath(folder) if os.path.isdir(folder) else settings.model
        self._bundle: dict[str, float] = {}
        self._made: list[str] = []  # the replicas that had no place before this gateway came
        self._agreed = asyncio.Event()
        # One thread, so a replica's removal cannot overtake its next start.
        self._thread = ThreadPoolExecutor(1, "ray")

    async def open(self, settings: EngineSettings, dedicated: bool) -> tuple[Link, EngineSettings]:
        if settings.replica != _FIRST:
            await self._agreed.wait()  # a gateway that is refused must not have added a worker
        name, seconds = settings.replica, _PLACING_PATIENCE * settings.hang_seconds
        try:
            actor, placed = await asyncio.wrap_future(self._thread.submit(self._place, name))
            await asyncio.wait_for(placed, seconds)
            answer = await _attach(actor, self._spec(settings))
        except TimeoutError:
            raise StartError(
                f"Ray has not placed {name} in {seconds:g} s. It needs {described(self._bundle)} "
                "free on one node; see `ray status`."
            ) from None
        except RayError as error:
            raise StartError(f"Ray could not run {name}: {error}") from None
        if isinstance(answer, Refused):
            raise self._refusal(answer.message)
        self._agreed.set()
        return RayLink(actor, answer, dedicated), settings

    def release(self, name: str) -> None:
        self._thread.submit(self._deployment.remove, name)

    async def unused(self, known: Collection[str]) -> list[str]:
        def find() -> list[str]:
            others = [name for name in self._deployment.replicas() if name not in known]
            return [name for name, count in self._deployment.gateways(others).items() if not count]

        try:
            return await asyncio.wrap_future(self._thread.submit(find))
        except RayError:
            return []

    def obstacle(self, info: ModelInfo, dedicated: int, added: int) -> str:
        asking = self._thread.submit(self._deployment.free, info.host_bytes)
        try:
            nodes, placed = asking.result(_ROOM_SECONDS)
        except (TimeoutError, RayError):
            return "Ray has not said what is free. Try again"
        worker = {**self._bundle, "memory": info.host_bytes}
        room = places(nodes, worker) + len(placed) - self._settings.replicas
        if dedicated + added <= room:
            return ""
        return f"each needs {described(worker)} on one node, and Ray has room for {max(room, 0)}"

    def abandon(self) -> None:
        """After a failed start: give back the places that it made and that nobody uses. Blocks."""
        with suppress(RayError):
            for name, gateways in self._thread.submit(self._use_of_made).result().items():
                if not gateways:
                    self._deployment.remove(name)

    def _use_of_made(self) -> dict[str, int]:
        return self._deployment.gateways(self._made)

    def _place(self, name: str) -> tuple[Any, Any]:
        if (reserved := self._deployment.bundle(name)) is None:
            self._made.append(name)
        if not self._bundle:
            settings, nodes = self._settings, list(self._deployment.nodes().values())
            has_gpus = any(node.get("GPU") for node in nodes)
            on_gpus = settings.device == "cuda" or (settings.device == "auto" and has_gpus)
            gpus = settings.tensor_parallel_size if on_gpus else 0
            wanted = bundle_of(nodes, settings.replicas, gpus, settings.ray_worker_cpus)
            # The defaults follow the cluster, which may have changed since the first gateway came.
            self._bundle = reserved or wanted
            if settings.device != "auto" and (had := self._bundle.get("GPU", 0)) != gpus:
                raise self._refusal(f"Its workers have {had:g} GPUs each, and not {gpus}.")
        return self._deployment.actor(name, self._bundle)

    def _spec(self, settings: EngineSettings) -> WorkerSpec:
        # As they were given: a replica's own settings have what its first worker settled on.
        names = [*_AGREED, *EngineSettings.__struct_fields__]
        given = {name: value for name, value in vars(self._settings).items() if name in names}
        flags = {flag_name(name): _shown(value) for name, value in given.items()}
        flags["--disk-cache-dir"] = settings.disk_cache_folder or "unused"
        flags["the mark of the database's key"] = hashlib.sha256(settings.hash_key).hexdigest()[:8]
        # Ray gives each worker its own GPUs and its number of threads.
        device = "cuda" if self._bundle.get("GPU") else "cpu"
        alone = replace(
            settings, model_folder=self._model, device=device, replicas=1, replica_index=0
        )
        return WorkerSpec(alone, flags, version("kvgrove"))

    def _refusal(self, problem: str) -> StartError:
        return StartError(
            f"Cannot join the Ray deployment {self._deployment.name!r}. {problem} Use the same, "
            "or another --ray-deployment, or end its workers with `kvgrove ray stop`."
        )


async def _attach(actor: Any, spec: WorkerSpec) -> Any:
    try:
        async with asyncio.timeout(_STARTING_SECONDS):
            await _until_it_runs(actor)
            return await actor.attach.remote(spec)
    except TimeoutError:
        await asyncio.to_thread(ray.kill, actor, no_restart=True)
        raise StartError(
            f"The Ray actor of {spec.settings.replica} did not answer in {_STARTING_SECONDS} s."
        ) from None


async def _until_it_runs(actor: Any) -> None:
    while True:
        try:
            await actor.gateways.remote()
        except ActorUnavailableError:  # Ray is restarting it
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            return


def _shown(value: object) -> str:
    return "the default" if value is None else str(value)
