"""A worker or a rank as a child process: how it starts, and what to say when it ends."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from kvgrove.system.machine import usable_cores, visible_cores

# A process closes its socket a moment before its exit status can be read.
_EXIT_WAIT_SECONDS = 5
# The gateway's alone.
_SECRETS = ("KVGROVE_ADMIN_KEY", "KVGROVE_MASTER_KEY", "KVGROVE_DATABASE_URL", "PGPASSWORD")


def _environment() -> dict[str, str]:
    environment = {name: text for name, text in os.environ.items() if name not in _SECRETS}
    if (cores := usable_cores()) < visible_cores():  # OpenMP knows nothing of quotas
        environment.setdefault("OMP_NUM_THREADS", str(cores))
    return environment


class WorkerProcess:
    """A fresh interpreter at the other end of `socket`. It exits when that socket closes.

    On Linux it also ends with the thread that started it, even if it is stopped or stuck.
    It imports the engine straight away and then waits for its settings, so start it early.
    """

    def __init__(self, module: str = "kvgrove.worker.main", files: Sequence[int] = ()) -> None:
        """`files` are descriptors that it gets too, under the same numbers."""
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                # -P keeps the current folder off the module path.
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *files],
                stdin=subprocess.DEVNULL,
                env=_environment(),
                # Outside the terminal's foreground group, Ctrl-C never reaches it.
                process_group=0,
            )

    @property
    def pid(self) -> int:
        return self._child.pid

    def kill(self, wait: bool = True) -> None:
        """Safe at any time, and twice: a worker holds nothing that must be saved."""
        self._child.kill()
        if wait:
            self._child.wait()

    def cause_of_death(self) -> str:
        """Words that complete "The worker ...". Call it once the socket has closed; it blocks."""
        try:
            status = self._child.wait(_EXIT_WAIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()
            return "closed its connection"
        if status == -signal.SIGKILL:
            return (
                "was killed (SIGKILL), most often a sign that memory ran out: "
                "lower --kv-cache-tokens or use a smaller model"
            )
        if status < 0:
            return f"crashed with signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}; its error is printed above"
