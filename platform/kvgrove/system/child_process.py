"""The one way to run a child process: `ChildProcess` in the parent, and `run_child` in the child.

Workers, tensor-parallel ranks, grammar processes and simulations all run this way. Parent and child
exchange frames of msgpack over a socket pair. An empty list is a ping, which a `Pulse` answers.
"""

import ctypes
import faulthandler
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from kvgrove.errors import StartError
from kvgrove.protocol import Failed, Pulse
from kvgrove.system.framing import frame, read_frames
from kvgrove.system.machine import usable_cores, visible_cores

# Only the gateway may have these.
_SECRETS = ("KVGROVE_ADMIN_KEY", "KVGROVE_MASTER_KEY", "KVGROVE_DATABASE_URL", "PGPASSWORD")
_PING = b"\x90"  # an empty list
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def child_environment() -> dict[str, str]:
    environment = {name: text for name, text in os.environ.items() if name not in _SECRETS}
    if (cores := usable_cores()) < visible_cores():  # OpenMP knows nothing of quotas
        environment.setdefault("OMP_NUM_THREADS", str(cores))
    return environment


class ChildProcess(subprocess.Popen[bytes]):
    """A fresh interpreter that runs a module, and exits when `socket` closes.

    On Linux it also ends with the thread that started it, even if it is stopped or stuck.
    """

    def __init__(self, module: str, files: Sequence[int] = ()) -> None:
        """The child inherits the descriptors in `files`, under the same numbers."""
        self.socket, theirs = socket.socketpair()
        with theirs:
            super().__init__(
                # -P keeps the current folder off the module path.
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *files],
                stdin=subprocess.DEVNULL,
                env=child_environment(),
                # Outside the terminal's foreground group, Ctrl-C never reaches it.
                process_group=0,
            )

    def write(self, frames: bytes) -> None:
        """Blocks while the socket is full. If the child has ended, only its reader finds out."""
        with suppress(ConnectionError):
            self.socket.sendall(frames)

    def kill(self, wait: bool = True) -> None:
        """Safe at any time, and twice: a child holds nothing that must be saved."""
        super().kill()
        if wait:
            self.wait()


class ParentLink:
    """The child's end of the socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox: queue.SimpleQueue[bytearray] = queue.SimpleQueue()  # the bodies of frames
        self._connection = connection
        self._sending = threading.RLock()

    def send(self, events: Sequence[object]) -> None:
        """Safe in any thread."""
        try:
            with self._sending:
                self._connection.sendall(frame(events))
        except ConnectionError:
            os._exit(0)

    def fail(self, message: str) -> NoReturn:
        """End the process, from any thread, with a last message for the operator."""
        with self._sending:
            self.send([Failed(message)])
            os._exit(1)

    def read_until_closed(self) -> NoReturn:
        """Fill the inbox, answer pings, and end the process when the parent has gone."""
        try:
            for body in read_frames(self._connection):
                if body == _PING:
                    self.send([Pulse()])
                else:
                    self.inbox.put(body)
        except BaseException:
            crash()
        os._exit(0)


def run_child(work: Callable[[ParentLink], NoReturn]) -> NoReturn:
    """The main function of a ChildProcess's module.

    A thread reads the socket meanwhile. So the parent's writes never back up behind `work`, and the
    parent's death ends this process whatever `work` is doing. Slow imports belong inside `work`.
    """
    if sys.platform == "linux":
        # That thread cannot act in a stopped process, nor while a stuck call holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A service manager signals every process of the service. The gateway needs this one to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    connection = socket.socket(fileno=int(sys.argv[1]))
    # A compiler that a kernel starts must not hold the socket open after this process has died.
    connection.set_inheritable(False)
    link = ParentLink(connection)
    threading.Thread(target=link.read_until_closed, name="parent-link", daemon=True).start()
    try:
        work(link)
    except StartError as error:
        link.fail(str(error))
    except BaseException:
        crash()


def crash() -> NoReturn:
    """Print the exception that is being handled, and end the process from any thread."""
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)
