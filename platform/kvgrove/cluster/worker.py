"""The worker process: `python -m kvgrove.cluster.worker FD`, where FD is a socket to the gateway.

The first frame holds EngineSettings and is answered with Ready or StartFailed. After that, frames
of commands come in and frames of events go out.
"""

import faulthandler
import gc
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from typing import TYPE_CHECKING, NoReturn

import msgspec

from kvgrove.cluster.framing import FrameSplitter, frame
from kvgrove.errors import StartError
from kvgrove.protocol import (
    Cancel,
    Command,
    EngineSettings,
    Event,
    Ready,
    StartFailed,
    Submit,
)

if TYPE_CHECKING:
    from kvgrove.engine.engine import Engine

_READ_BYTES = 1 << 18


class GatewayLink:
    """The socket, with a thread that is always reading it.

    So the gateway's writes never back up behind a step, and its death ends this process whatever
    the main thread is doing, be it loading weights or a long prefill.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
        self._decoder = msgspec.msgpack.Decoder(list[Command])
        threading.Thread(target=self._read, name="gateway-link", daemon=True).start()

    def settings(self) -> EngineSettings:
        return msgspec.msgpack.decode(self._inbox.get(), type=EngineSettings)

    def commands(self, *, wait: bool) -> list[Command]:
        """All that have arrived. With `wait`, sleep until there are some."""
        commands = self._decoder.decode(self._inbox.get()) if wait else []
        while not self._inbox.empty():
            commands += self._decoder.decode(self._inbox.get())
        return commands

    def send(self, events: list[Event]) -> None:
        try:
            self._connection.sendall(frame(events))
        except ConnectionError:
            os._exit(0)

    def _read(self) -> NoReturn:
        splitter = FrameSplitter()
        try:
            while data := self._connection.recv(_READ_BYTES):
                for body in splitter.feed(data):
                    self._inbox.put(body)
        except ConnectionError:
            pass
        except BaseException:
            _crash()
        os._exit(0)


def _load(link: GatewayLink) -> "Engine":
    # Importing torch takes seconds, during which the link must already be watching the gateway.
    from kvgrove.engine.loading import load_engine

    engine = load_engine(link.settings())
    # What exists now lives for ever. Unfrozen, each full collection would walk it between steps.
    gc.collect()
    gc.freeze()
    return engine


def _serve(engine: "Engine", link: GatewayLink) -> NoReturn:
    while True:
        answers: list[Event] = []
        for command in link.commands(wait=not engine.has_work):
            match command:
                case Submit():
                    engine.submit(command)
                case Cancel(sequence_id):
                    engine.cancel(sequence_id)
                case _:
                    answers.append(engine.answer(command))
        if answers:
            link.send(answers)
        if engine.has_work and (outputs := engine.step()):
            link.send([*outputs])


def _crash() -> NoReturn:
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)


def main() -> NoReturn:
    # A service manager signals every process of the service. The gateway needs this one to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    connection = socket.socket(fileno=int(sys.argv[1]))
    # A compiler that a kernel starts must not hold the socket open after this process has died.
    connection.set_inheritable(False)
    link = GatewayLink(connection)
    try:
        engine = _load(link)
        link.send([Ready(engine.info)])
        _serve(engine, link)
    except StartError as error:
        link.send([StartFailed(str(error))])
        os._exit(1)
    except BaseException:
        _crash()


if __name__ == "__main__":
    main()
