"""Where a real server's workers run: beside it, or on two Ray nodes in a network namespace."""

import ctypes
import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.parallel import wait_until_ended
from tests.serving import PATIENCE_SECONDS, wait_until

# Ray would put the machine's outward address in the place of 127.0.0.1.
HEAD, SECOND = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"
NODE_CPUS = 4
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1
_RAY_SETTINGS = {
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_agent_register_timeout_ms": "240000",
    "RAY_worker_register_timeout_seconds": "240",
    "OMP_NUM_THREADS": "1",
}


def _workers_under(processes):
    """Oldest first."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if "kvgrove.worker.main" in process.cmdline():
                found.append(process)
    return sorted(found, key=lambda each: (each.create_time(), each.pid))


class LocalWorkers:
    flags = ()

    def __init__(self, folder):
        self.folder = folder  # where they run, if the server is started there

    def processes(self, server):
        return _workers_under(psutil.Process(server.process.pid).children())

    def stop(self):
        """They have ended with their gateway."""


class RayWorkers:
    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.folder
        self._name = ("--ray-address", ADDRESS, "--ray-deployment", secrets.token_hex(4))
        self.flags = (*self._name, "--ray-worker-cpus", 1)

    def processes(self, server=None, node=None):
        """Of all deployments."""
        nodes = [self.cluster.nodes[node]] if node else self.cluster.nodes.values()
        return _workers_under(p for each in nodes for p in each.children(recursive=True))

    def try_to_stop(self):
        command = [sys.executable, "-m", "kvgrove", "ray", "stop", *self._name]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def stop(self):
        """Waits for killed gateways to be forgotten."""

        def stopped():
            result = self.try_to_stop()
            assert not result.returncode or "still has gateways" in result.stderr, result.stderr
            return not result.returncode

        wait_until(stopped, "the deployment's gateways to leave")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = {}  # by address

    def start(self, node, tries=3):
        """Workers run in `folder`, and have `folder / "site"` on their path."""
        flags = ["--node-ip-address", node, "--num-cpus", str(NODE_CPUS), "--num-gpus", "0"]
        flags += ["--object-store-memory", str(80 << 20), "--disable-usage-stats", "--block"]
        if node == HEAD:
            flags += ["--head", "--include-dashboard=false", "--temp-dir", self.folder]
        else:
            flags += ["--address", ADDRESS, "--min-worker-port=20000", "--max-worker-port=20999"]
        path = os.pathsep.join(filter(None, [str(self.folder / "site"), os.getenv("PYTHONPATH")]))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("KVGROVE_")}
        own = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        with (log := self.folder / f"{node}.log").open("wb") as output:
            process = self.nodes[node] = psutil.Popen(
                [sys.executable, "-m", "ray.scripts.scripts", "start", *flags],
                cwd=self.folder,
                env=inherited | _RAY_SETTINGS | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def is_over():
            return process.poll() is not None or "Ray runtime started" in log.read_text()

        wait_until(is_over, f"the Ray node {node}")
        if process.poll() is not None:
            # Ray gives a node 30 s, which a busy machine can miss.
            assert tries > 1, log.read_text()
            assert "timed out during startup" in log.read_text(), log.read_text()
            self.start(node, tries - 1)

    def kill(self, node):
        process = self.nodes.pop(node)
        processes = [] if process.poll() is not None else [process, *process.children(True)]
        for each in processes:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        wait_until_ended(processes)
        process.wait()

    @contextmanager
    def deployment(self):
        if SECOND not in self.nodes:
            self.start(SECOND)
        workers = RayWorkers(self)
        try:
            yield workers
        finally:
            workers.stop()


@contextmanager
def two_nodes():
    # Not under pytest's folder, which is too long for a socket.
    with (
        _own_network(),
        tempfile.TemporaryDirectory(prefix="ray-") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        cluster = Cluster(Path(folder))
        try:
            cluster.start(HEAD)
            cluster.start(SECOND)
            yield cluster
        finally:
            for node in list(cluster.nodes):
                cluster.kill(node)


@contextmanager
def _own_network():
    """For this thread and all that it starts. Only loopback is there.

    Even with its usage reports off, Ray's head asks the clouds' metadata addresses where it runs.
    """
    if sys.platform != "linux":
        pytest.skip("NOT CHECKED: the tests on Ray need Linux's network namespaces.")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip(
                "NOT CHECKED: the tests on Ray need a network namespace. Run them as root, or "
                "under `unshare --map-current-user --keep-caps --net`."
            )
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            yield
        finally:
            assert not libc.setns(before.fileno(), _CLONE_NEWNET), os.strerror(ctypes.get_errno())
