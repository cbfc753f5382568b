"""One service's actors and placement groups, in a Ray namespace of its own. All calls block."""

import logging
import os
import socket
from collections import Counter
from contextlib import suppress
from typing import Any

import ray
import ray._private.state
import ray._private.utils
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvgrove.cluster.ray.host import Host
from kvgrove.cluster.ray.room import Resources
from kvgrove.errors import StartError

_ANSWER_SECONDS = 5


class Deployment:
    def __init__(self, address: str, name: str) -> None:
        """Join the cluster, once in a process. Ray takes over SIGTERM. Raises StartError."""
        self.name = name
        self._namespace = f"kvgrove-{name}"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # Ray would show the cluster this process's command line, which may have the database's URL.
        ray._private.utils.get_entrypoint_name = lambda: f"kvgrove ({name})"
        try:
            if address != "auto":  # Ray itself would try for minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
            ray.init(
                address, namespace=self._namespace, log_to_driver=False, logging_level=logging.ERROR
            )
        except (OSError, RuntimeError, ValueError, RayError) as error:
            raise StartError(
                f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. This machine "
                "must be one of its nodes: run `ray start` here first."
            ) from None
        self._actor_class: Any = ray.remote(Host)

    def nodes(self) -> dict[str, Resources]:
        """All that each living node has, by its id."""
        return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    def free(self, worker_bytes: int) -> tuple[list[Resources], list[str]]:
        """What each node has left, and the replicas that have a place."""
        placed = {k: v for k, v in self._groups().items() if v["state"] == "CREATED"}
        workers = Counter(group["bundles_to_node_id"][0] for group in placed.values())
        nodes: list[Resources] = [
            {**left, "memory": left.get("memory", 0) - workers[node] * worker_bytes}
            for node, left in ray._private.state.available_resources_per_node().items()
        ]
        return nodes, list(placed)

    def bundle(self, replica: str) -> dict[str, float] | None:
        """What the replica has reserved, or waits for."""
        group = self._group(replica)
        return None if group is None else dict(group.bundle_specs[0])

    def actor(self, replica: str, bundle: dict[str, float]) -> tuple[Any, Any]:
        """Find it or make it. Also returns what to await until it has a place."""
        if (group := self._group(replica)) is None:
            try:
                # One bundle, since the ranks are processes on one machine.
                group = ray.util.placement_group(
                    [bundle], "SPREAD", self._group_name(replica), lifetime="detached"
                )
            except RayError:  # another gateway may have been first
                if (group := self._group(replica)) is None:
                    raise
        reserved = group.bundle_specs[0]
        actor = self._actor_class.options(
            name=replica,
            namespace=self._namespace,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=reserved["CPU"],
            num_gpus=reserved.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
            enable_task_events=False,  # there are several calls for each step
        ).remote()
        return actor, group.ready()

    def replicas(self) -> list[str]:
        return sorted(self._groups())

    def gateways(self, replicas: list[str]) -> dict[str, int]:
        """How many each serves. One that does not answer serves none."""
        asked, counts = {}, dict.fromkeys(replicas, 0)
        for replica in replicas:
            with suppress(ValueError):
                asked[replica] = ray.get_actor(replica, self._namespace).gateways.remote()
        if asked:
            ray.wait(list(asked.values()), num_returns=len(asked), timeout=_ANSWER_SECONDS)
        for replica, answer in asked.items():
            with suppress(RayError):
                counts[replica] = ray.get(answer, timeout=0)
        return counts

    def remove(self, replica: str) -> None:
        """Its worker ends with its actor."""
        with suppress(ValueError):
            ray.kill(ray.get_actor(replica, self._namespace), no_restart=True)
        if (group := self._group(replica)) is not None:
            ray.util.remove_placement_group(group)

    def _group(self, replica: str) -> Any:
        try:
            return ray.util.get_placement_group(self._group_name(replica))
        except ValueError:
            return None

    def _groups(self) -> dict[str, Any]:
        """Ray lists those of all namespaces, so their names have the deployment's."""
        prefix = self._group_name("")
        return {
            group["name"].removeprefix(prefix): group
            for group in ray.util.placement_group_table().values()
            if group["name"].startswith(prefix) and group["state"] != "REMOVED"
        }

    def _group_name(self, replica: str) -> str:
        return f"{self._namespace}/{replica}"
