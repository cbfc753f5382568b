"""Starts contestants when a row needs them, watches what they use, and stops them."""

import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.suite.contestants import FLAGS, PORT, Peer
from kvgrove.bench.client import Target
from kvgrove.bench.errors import BenchError
from kvgrove.settings import ADMIN_KEY_VARIABLE

_PATIENCE_SECONDS = 900  # for a start, and for a reply's next chunk
_POLL_SECONDS = 0.1
_STOP_SECONDS = 10
_IDLE_CORES = 0.1
_IDLE_WINDOW_SECONDS = 0.3
_IDLE_WINDOWS = 15
_LOG_TAIL_CHARACTERS = 2000


@dataclass
class Server:
    target: Target
    admin_key: str | None = None  # a peer never sees it
    process: subprocess.Popen[bytes] | None = None  # None for a peer that was given by URL
    start_seconds: float = 0.0

    def cpu_seconds(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:2]))

    def resident_bytes(self) -> float:
        """Libraries that its processes share count once for each."""
        return self._total(lambda process: process.memory_info().rss)

    def stop(self) -> None:
        family = self._family()
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in family:
                with suppress(psutil.Error):
                    end(process)
            deadline = time.monotonic() + _STOP_SECONDS
            while any(map(_is_alive, family)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        if self.process is not None:
            self.process.poll()

    def _family(self) -> list[psutil.Process]:
        if self.process is not None and self.process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(self.process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _total(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self._family():
            with suppress(psutil.Error):
                total += read(process)
        return total


class Servers:
    """Call `keep_only(())` at the end, however it comes. Data and logs go under `scratch`."""

    def __init__(
        self,
        model: Path,
        peers: Mapping[str, Peer],
        scratch: Path,
        say: Callable[[str], object],
        flags: Mapping[str, Sequence[str]] = FLAGS,
    ) -> None:
        """`flags` are those of each kvgrove server, by its name."""
        self._flags = flags
        self.model = model
        self._peers = peers
        self._scratch = scratch
        self._say = say
        self._running: dict[str, Server] = {}

    def get(self, name: str) -> Server:
        if name not in self._running:
            peer = self._peers.get(name)
            if peer and peer.url:
                self._running[name] = Server(Target(name, peer.url, _PATIENCE_SECONDS))
            else:
                self._start(name, peer)
        return self._running[name]

    def stop(self, name: str) -> None:
        if server := self._running.pop(name, None):
            server.stop()

    def keep_only(self, names: Collection[str]) -> None:
        for name in [each for each in self._running if each not in names]:
            self.stop(name)

    def settle(self) -> set[str]:
        """Wait for all to be idle: threads spin after a request. Returns those that stay busy."""
        for _ in range(_IDLE_WINDOWS):
            before = {name: server.cpu_seconds() for name, server in self._running.items()}
            time.sleep(_IDLE_WINDOW_SECONDS)
            busy = {
                name
                for name, server in self._running.items()
                if server.cpu_seconds() - before[name] > _IDLE_CORES * _IDLE_WINDOW_SECONDS
            }
            if not busy:
                break
        return busy

    def _start(self, name: str, peer: Peer | None) -> None:
        self._say(f"Starting {name}")
        folder, port = Path(tempfile.mkdtemp(dir=self._scratch)), _free_port()
        server = Server(Target(name, f"http://127.0.0.1:{port}", _PATIENCE_SECONDS))
        environment = {key: text for key, text in os.environ.items() if key[:8] != "KVGROVE_"}
        if peer:
            command = shlex.split(peer.command.replace(PORT, str(port)))
        else:
            server.admin_key = environment[ADMIN_KEY_VARIABLE] = secrets.token_hex(16)
            command = [sys.executable, "-m", "kvgrove", "serve", str(self.model)]
            command += self._flags[name]
            command += ["--port", str(port), "--data-dir", str(folder / "data")]
        log_path, started = folder / "log", time.perf_counter()
        try:
            with log_path.open("wb") as log:
                server.process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        except (OSError, ValueError) as error:
            raise BenchError(f"Cannot start {name}: {error}") from error
        self._running[name] = server
        while not _answers(server.target, "/v1/models" if peer else "/health"):
            status = server.process.poll()
            if status is not None or time.perf_counter() - started > _PATIENCE_SECONDS:
                self.stop(name)
                fate = "was not ready in time" if status is None else f"exited with {status}"
                tail = log_path.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
                raise BenchError(f"{name} {fate}. Its output ends:\n{tail}")
            time.sleep(_POLL_SECONDS)
        server.start_seconds = time.perf_counter() - started


def _is_alive(process: psutil.Process) -> bool:
    """In a container, nothing may ever collect an orphan that has ended."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _answers(target: Target, path: str) -> bool:
    with suppress(BenchError), target.open(path, None, None):
        return True
    return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
