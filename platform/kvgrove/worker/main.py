"""The worker process: `python -m kvgrove.worker.main FD`, where FD is a socket to the gateway.

The first frame holds EngineSettings and is answered with Ready or Failed. After that, frames of
commands come in and frames of events go out.
"""

import queue
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import msgspec

from kvgrove.protocol import Command, EngineSettings, Ready
from kvgrove.worker import child
from kvgrove.worker.child import ParentLink
from kvgrove.worker.core import Desk
from kvgrove.worker.leader import Followers
from kvgrove.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from kvgrove.engine.engine import Engine

# How late an idle worker may be in erasing what has expired.
_REST_SECONDS = 5


def _work(link: ParentLink) -> NoReturn:
    engine, settings = _load(link)
    child.freeze_heap()
    link.send([Ready(engine.info)])
    _serve(engine, settings, link)


def _load(link: ParentLink) -> tuple["Engine", EngineSettings]:
    from kvgrove.worker.loading import load_engine
    from kvgrove.worker.ranks import check_ranks, replica_device

    settings = msgspec.msgpack.decode(link.inbox.get(), type=EngineSettings)
    settings = replica_device(settings)
    if settings.tensor_parallel_size == 1:
        return load_engine(settings), settings
    check_ranks(settings)
    followers = Followers(settings, link.fail)
    engine = load_engine(settings, followers.meeting_file, followers.announce)
    followers.wait_until_loaded()
    return engine, settings


def _serve(engine: "Engine", settings: EngineSettings, link: ParentLink) -> NoReturn:
    decoder, desk = msgspec.msgpack.Decoder(list[Command]), Desk(engine)
    watchdog = Watchdog(settings.hang_seconds, link.fail)
    watchdog.start()
    while True:
        commands: list[Command] = []
        if not engine.has_work:
            while link.inbox.empty() and engine.prepare():
                pass
            with suppress(queue.Empty):
                commands = decoder.decode(link.inbox.get(timeout=_REST_SECONDS))
        while not link.inbox.empty():
            commands += decoder.decode(link.inbox.get())
        with watchdog.watching():
            answers = desk.take(commands)
        if answers:
            link.send(answers)
        whole_tokens = 0 if settings.enable_chunked_prefill else desk.longest_prompt_tokens
        with watchdog.watching(max(whole_tokens / engine.info.max_num_batched_tokens, 1)):
            events = desk.step()
        if events:
            link.send(events)


if __name__ == "__main__":
    child.run(_work)
