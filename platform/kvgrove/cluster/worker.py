"""The worker process: `python -m kvgrove.cluster.worker FD`, where FD is a socket to the gateway.

The first frame holds EngineSettings and is answered with Ready or Failed. After that, frames of
commands come in and frames of events go out.
"""

from typing import TYPE_CHECKING, NoReturn

import msgspec

from kvgrove.cluster import child
from kvgrove.cluster.child import ParentLink
from kvgrove.cluster.leader import Followers
from kvgrove.protocol import Cancel, Command, EngineSettings, Event, Ready, Submit

if TYPE_CHECKING:
    from kvgrove.engine.engine import Engine


def _work(link: ParentLink) -> NoReturn:
    engine = _load(link)
    child.freeze_heap()
    link.send([Ready(engine.info)])
    _serve(engine, link)


def _load(link: ParentLink) -> "Engine":
    from kvgrove.engine.loading import load_engine
    from kvgrove.engine.ranks import check_ranks

    settings = msgspec.msgpack.decode(link.inbox.get(), type=EngineSettings)
    if settings.tensor_parallel_size == 1:
        return load_engine(settings)
    check_ranks(settings)
    followers = Followers(settings, link.fail)
    engine = load_engine(settings, followers.meeting_file, followers.announce)
    followers.wait_until_loaded()
    return engine


def _serve(engine: "Engine", link: ParentLink) -> NoReturn:
    decoder = msgspec.msgpack.Decoder(list[Command])
    while True:
        commands = [] if engine.has_work else decoder.decode(link.inbox.get())
        while not link.inbox.empty():
            commands += decoder.decode(link.inbox.get())
        answers: list[Event] = []
        for command in commands:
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
            link.send(outputs)


if __name__ == "__main__":
    child.run(_work)
