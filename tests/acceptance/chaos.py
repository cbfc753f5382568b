"""Two gateways on one PostgreSQL, and the faults that can be done to them."""

import errno
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.api.calls import bearer, ok
from tests.serving import ADMIN_KEY, PATIENCE_SECONDS, launch, wait_until

FLAGS = (
    *("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", 1024),
    *("--replicas", 2, "--disk-cache-gb", 0.01, "--hang-seconds", 5),
)


def patiently(condition, what):
    """For a condition that costs the servers something to answer."""
    return wait_until(lambda: condition() or time.sleep(0.2), what)


class Gateway:
    """One place, in which servers follow each other."""

    def __init__(self, model, database_url, folder, cache):
        self.cache, self.folder = cache, folder
        self._arguments = (model, folder, *FLAGS, "--database-url", database_url)
        self._stack = ExitStack()
        folder.mkdir()

    def start(self):
        self.stop()
        env = {"KVGROVE_MASTER_KEY": "ab" * 32, "OMP_NUM_THREADS": "1"}
        starting = launch(*self._arguments, "--disk-cache-dir", self.cache, env=env)
        self.server = self._stack.enter_context(starting)
        self.server.wait_until_healthy()
        options = {"headers": bearer(ADMIN_KEY), "timeout": PATIENCE_SECONDS}
        self.http = self._stack.enter_context(httpx.Client(base_url=self.server.url, **options))

    def stop(self):
        self._stack.close()

    def get(self, path):
        return ok(self.http.get(path))

    def replicas(self):
        return {each["name"]: each for each in self.get("/admin/replicas")["data"]}

    def wait_until_serving(self, count):
        def states():
            return [each["state"] for each in self.replicas().values()]

        patiently(lambda: states() == ["serving"] * count, "every replica to serve")

    def workers(self):
        """By their replica's name, which is that of the folder that they lock."""
        return {
            Path(file.path).parent.name: child
            for child in psutil.Process(self.server.process.pid).children()
            for file in child.open_files()
            if file.path.endswith("kvgrove.lock")
        }

    def entries(self, replicas="*"):
        return sorted(self.cache.glob(f"{replicas}/*/*"))

    def logs(self):
        return "".join(path.read_text(errors="replace") for path in self.folder.glob("*.log"))


@contextmanager
def small_disk(folder, size="96m"):
    """A file system of its own, where this user may mount one. `is_mount` tells."""
    folder.mkdir()
    with suppress(OSError):
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
        subprocess.run(command, capture_output=True)
    try:
        yield folder
    finally:
        if folder.is_mount():
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk, workers):
    """If the disk is not the test's own, the workers may write no byte to any file instead."""
    with ExitStack() as stack:
        if disk.is_mount():
            stack.callback(os.unlink, disk / "filler")
            with open(disk / "filler", "wb", buffering=0) as file:
                try:
                    while True:
                        file.write(bytes(2**20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
        else:
            for worker in workers:
                limits = worker.rlimit(psutil.RLIMIT_FSIZE)
                worker.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
                stack.callback(worker.rlimit, psutil.RLIMIT_FSIZE, limits)
        yield


def damage(paths, rng):
    """Each file is truncated, flipped, replaced by another or deleted."""
    for path in paths:
        with suppress(FileNotFoundError):  # the worker goes on evicting
            data, kind = bytearray(path.read_bytes()), rng.randrange(4)
            if kind == 0:
                os.truncate(path, len(data) // 2)
            elif kind == 1 and data:
                data[rng.randrange(len(data) // 2, len(data))] ^= 1
                _overwrite(path, data)
            elif kind == 2:
                _overwrite(path, rng.choice(paths).read_bytes())
            else:
                path.unlink()


def _overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()
