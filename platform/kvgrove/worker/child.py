"""A WorkerProcess from the inside: its link to its parent, and the ways in which it ends."""

import ctypes
import faulthandler
import gc
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from kvgrove.errors import RankLost, StartError
from kvgrove.protocol import Failed, Pulse
from kvgrove.system.framing import FrameSplitter, frame

_READ_BYTES = 1 << 18
_PING = b"\x90"  # an empty list
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h
# When one rank dies, the others' collectives fail. They stay this long, so that the leader names
# the rank that died and not one of them.
_BYSTANDER_SECONDS = 10
_COLLECTIONS_PER_FULL_ONE = 1000  # of the middle generation; Python's own is 10


class ParentLink:
    """The socket, with a thread that is always reading it.

    So the parent's writes never back up behind a step, and its death ends this process whatever
    the main thread is doing, be it loading weights or a long prefill.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.inbox: queue.SimpleQueue[bytearray] = queue.SimpleQueue()  # the bodies of frames
        self._connection = connection
        self._sending = threading.RLock()
        threading.Thread(target=self._read, name="parent-link", daemon=True).start()

    def send(self, events: Sequence[object]) -> None:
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

    def _read(self) -> NoReturn:
        splitter = FrameSplitter()
        try:
            while data := self._connection.recv(_READ_BYTES):
                for body in splitter.feed(data):
                    if body == _PING:
                        self.send([Pulse()])
                    else:
                        self.inbox.put(body)
        except ConnectionError:
            pass
        except BaseException:
            crash()
        os._exit(0)


def run(work: Callable[[ParentLink], NoReturn]) -> NoReturn:
    """`work` imports torch itself: that takes seconds, in which the link must already watch."""
    if sys.platform == "linux":
        # The link's thread cannot act in a stopped process, nor while a call into a stuck GPU
        # holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # A service manager signals every process of the service. The gateway needs this one to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    connection = socket.socket(fileno=int(sys.argv[1]))
    # A compiler that a kernel starts must not hold the socket open after this process has died.
    connection.set_inheritable(False)
    link = ParentLink(connection)
    try:
        work(link)
    except StartError as error:
        link.fail(str(error))
    except RankLost:
        time.sleep(_BYSTANDER_SECONDS)
        crash()
    except BaseException:
        crash()


def freeze_heap() -> None:
    """What is loaded lives for ever. Unfrozen, each full collection would walk it between steps.

    One still walks the cache's tree, which leaves no garbage, so they are made rare.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)


def crash() -> NoReturn:
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)
