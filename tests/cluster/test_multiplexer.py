"""Several gateways on one worker, with no Ray."""

import asyncio
import subprocess
import sys

import msgspec
import pytest

from kvgrove.cluster.client import unaccounted
from kvgrove.cluster.ray import host, joining, multiplexer
from kvgrove.cluster.ray.host import Host, Refused, WorkerSpec
from kvgrove.cluster.ray.room import bundle_of, places
from kvgrove.errors import StartError
from kvgrove.protocol import (
    Answer,
    Cancel,
    Command,
    Configure,
    EngineSettings,
    Event,
    Failed,
    KVOffered,
    Output,
    Pages,
    PagesQuery,
    Pulse,
    Purged,
    PurgedQuery,
    Received,
    ReceiveKV,
    ReleaseKV,
    Report,
    Sampling,
    Submit,
    SyncPurges,
    Vacate,
)
from kvgrove.settings import Settings, load_settings
from kvgrove.system.memory_files import close_file, read_file, write_file
from kvgrove_radix.rules import Rules
from tests.cluster.in_process import until

encode = msgspec.msgpack.encode
DONE = unaccounted("stop")


def submit(sequence_id):
    return Submit(sequence_id, "acme", [1, 2], Sampling(max_tokens=1))


def configure(version):
    return Configure(1, Rules(session_branches=version), version=version)


def decoded(frames, kind):
    return [each for body in frames for each in msgspec.msgpack.decode(body, type=list[kind])]


class Wire:
    """A multiplexer with two peers. The test plays the worker."""

    def __init__(self):
        self._sent = []
        self.multiplexer = multiplexer.Multiplexer(self._sent.append)
        self.a, self.b = self.multiplexer.attach(), self.multiplexer.attach()

    def send(self, peer, *commands):
        self.multiplexer.take(peer, encode(commands))
        return self.passed()

    def leave(self, peer):
        self.multiplexer.detach(peer, "left")
        return self.passed()

    def passed(self):
        commands, self._sent[:] = decoded(self._sent, Command), []
        return commands

    def emit(self, *events):
        self.multiplexer.deliver(encode(events))
        return self.heard(self.a), self.heard(self.b)

    def heard(self, peer):
        return decoded(peer.read(), Event)


@pytest.fixture
def wire():
    return Wire()


def test_equal_ids_of_two_gateways_stay_apart(wire):
    (of_a, query_a), (of_b, query_b) = (
        wire.send(peer, submit(7), PurgedQuery(1, None, "")) for peer in (wire.a, wire.b)
    )
    assert wire.send(wire.b, Cancel(7)) == [Cancel(of_b.sequence_id)]
    assert wire.emit(
        Purged(query_b.query_id, 32),
        Output(of_a.sequence_id, [5]),
        Output(of_b.sequence_id, finish=DONE),
        Purged(query_a.query_id, 16),
    ) == ([Output(7, [5]), Purged(1, 16)], [Purged(1, 32), Output(7, finish=DONE)])
    assert wire.send(wire.b, Cancel(7)) == []


def test_all_hear_pulses_and_failures_and_reports_follow_a_gateways_own_snapshot(wire):
    (query,) = wire.send(wire.a, PagesQuery(3))
    early, late = Report(0, [1], []), Report(0, [2], [])
    assert wire.emit(early, Pages(query.query_id, [1]), late, Pulse(), Failed("x")) == (
        [Pages(3, [1]), late, Pulse(), Failed("x")],
        [Pulse(), Failed("x")],
    )


def test_a_gateway_that_leaves_has_only_its_own_sequences_cancelled(wire):
    (of_a,), (of_b,) = wire.send(wire.a, submit(1)), wire.send(wire.b, submit(1))
    assert wire.leave(wire.a) == [Cancel(of_a.sequence_id)]
    assert wire.send(wire.a, submit(2)) == []
    outputs = Output(of_a.sequence_id, finish=DONE), Output(of_b.sequence_id, [5])
    assert wire.emit(*outputs) == ([], [Output(1, [5])])


def test_a_gateway_that_does_not_read_is_dropped_and_its_buffer_freed(wire, monkeypatch):
    monkeypatch.setattr(multiplexer, "MOST_UNREAD_BYTES", 1000)
    (of_a,) = wire.send(wire.a, submit(1))
    for _ in range(100):
        wire.multiplexer.deliver(encode([Output(of_a.sequence_id, [5]), Pulse()]))
        assert wire.heard(wire.b) == [Pulse()]
    assert "did not keep up" in wire.a.cause
    assert (wire.a.frames, wire.passed()) == ([], [Cancel(of_a.sequence_id)])


def test_older_rules_never_replace_newer_ones_unless_every_gateway_goes_back(wire):
    assert wire.send(wire.a, configure(9))
    assert not wire.send(wire.b, configure(8))
    assert wire.heard(wire.b) == [Answer(1)]
    assert wire.send(wire.b, configure(9))
    assert not wire.send(wire.a, configure(2))  # the database was restored from a backup
    assert wire.send(wire.b, configure(2))[0].rules.session_branches == 2


def test_older_purge_generations_never_replace_newer_ones_and_hold_back_no_rules(wire):
    assert wire.send(wire.a, SyncPurges(1, {}, True, 9))
    assert not wire.send(wire.b, SyncPurges(1, {}, True, 8))
    assert wire.send(wire.b, configure(8))


def test_vacating_waits_for_the_others_sequences_and_holds_back_their_new_ones(wire):
    (of_b,) = wire.send(wire.b, submit(1))
    assert wire.send(wire.a, Vacate(4)) == wire.heard(wire.a) == []
    assert wire.send(wire.b, submit(2), submit(3), Cancel(3)) == []
    assert wire.heard(wire.b) == [Output(3, finish=unaccounted("cancelled"))]
    assert wire.emit(Output(of_b.sequence_id, finish=DONE))[0] == [Answer(4)]
    (released,) = wire.leave(wire.a)
    assert wire.emit(Output(released.sequence_id, [5]))[1] == [Output(2, [5])]


class FakeWorker:
    def __init__(self):
        self.frames, self.is_killed, self._ended = [], False, asyncio.Event()

    def send(self, body):
        self.frames.append(body)

    async def receive(self):
        await self._ended.wait()
        return []

    def kill(self):
        self.is_killed = True
        self._ended.set()

    async def cause_of_death(self):
        return "was killed"


@pytest.fixture
def started(monkeypatch):
    workers = []

    async def start(settings):
        workers.append(FakeWorker())
        return workers[-1]

    monkeypatch.setattr(host, "start_worker", start)
    return workers


def spec(dtype="auto", release=None):
    settings = EngineSettings(model_folder="/nowhere")
    return WorkerSpec(settings, {"--dtype": dtype}, release or host.version("kvgrove"))


def test_a_worker_that_two_gateways_give_up_on_is_replaced_once(started):
    async def scenario():
        actor = Host()
        a, b = await actor.attach(spec()), await actor.attach(spec())
        await until(lambda: started)
        await actor.kill(a)
        await actor.attach(spec())
        await actor.kill(b)
        assert await actor.pull(b) == host.ENDED
        await actor.attach(spec())
        await until(lambda: len(started) == 2)
        assert [each.is_killed for each in started] == [True, False]
        assert await actor.gateways() == 2

    asyncio.run(scenario())


def test_a_transfer_reaches_only_the_sequence_of_its_own_gateway(wire):
    (sent,) = wire.send(wire.a, submit(7))
    assert wire.emit(KVOffered(sent.sequence_id, None)) == ([KVOffered(7, None)], [])
    assert wire.send(wire.a, ReleaseKV(7, 2)) == [ReleaseKV(sent.sequence_id, 2)]
    (own,) = wire.send(wire.a, ReceiveKV(5, 7, None))
    (stray,) = wire.send(wire.b, ReceiveKV(5, sent.sequence_id, None))
    assert own.sequence_id == sent.sequence_id != stray.sequence_id
    assert wire.emit(Received(own.query_id, 3, 2, False)) == ([Received(5, 3, 2, False)], [])
    wire.emit(Output(sent.sequence_id, finish=DONE))
    assert wire.emit(KVOffered(sent.sequence_id, None)) == ([], [])


def test_an_actor_keeps_a_piece_from_another_node_until_it_is_closed_or_its_gateway_leaves(started):
    async def scenario():
        source, target = Host(), Host()
        link, buffer = await target.attach(spec()), memoryview(bytearray(2))
        content = await source.read_file(offered := write_file([memoryview(b"KV")]))
        close_file(offered)
        first, second = [await target.write_file(link, content) for _ in range(2)]
        await target.close_file(link, first)
        assert (read_file(first, [buffer]), read_file(second, [buffer])) == (False, True)
        assert buffer == b"KV"
        await target.detach(link)
        assert not read_file(second, [buffer])
        assert not read_file(await target.write_file(link, content), [buffer])

    asyncio.run(scenario())


def test_other_settings_or_another_release_are_refused_by_name(started):
    async def scenario():
        actor = Host()
        assert "kvgrove 0.0.0" in (await actor.attach(spec(release="0.0.0"))).message
        first = await actor.attach(spec())
        assert await actor.attach(spec("float32")) == Refused(
            "Its workers run with other settings: --dtype is float32 here and auto there."
        )
        await actor.detach(first)  # without accepting the worker, which then ends
        assert isinstance(await actor.attach(spec("float32")), str)

    asyncio.run(scenario())


def test_a_silent_gateway_loses_its_sequences_and_the_worker_stays(started, monkeypatch):
    async def scenario():
        actor = Host()
        link = await actor.attach(spec())
        await until(lambda: started)
        await actor.push(link, [encode([configure(1), submit(1)])])
        assert not started[0].is_killed
        monkeypatch.setattr(host, "TICK_SECONDS", 0)
        await until(lambda: len(started[0].frames) == 2)
        _, sent, cancel = decoded(started[0].frames, Command)
        assert cancel == Cancel(sent.sequence_id)
        assert await actor.pull(link) == multiplexer.LOST_TOUCH
        await actor.kill(link)
        assert not started[0].is_killed

    monkeypatch.setattr(host, "TICK_SECONDS", 0.05)
    asyncio.run(scenario())


def test_a_node_that_lacks_the_folder_takes_its_own_or_says_so(monkeypatch):
    async def failure():
        actor = Host()
        (failed,) = decoded(await actor.pull(await actor.attach(spec())), Event)
        return failed.message

    monkeypatch.delenv("KVGROVE_MODEL", raising=False)
    assert "node of shared-0: The model folder /nowhere does not exist" in asyncio.run(failure())
    monkeypatch.setenv("KVGROVE_MODEL", "/nor/here")
    assert "/nor/here does not exist" in asyncio.run(failure())


def test_a_worker_fits_on_one_node_and_the_default_leaves_a_place_free():
    nodes = [{"CPU": 0}, {"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 1}]
    assert places(nodes, {"CPU": 1, "GPU": 2}) == 1
    assert places([{"CPU": 8, "memory": -5}], {"CPU": 1, "memory": 4}) == 0
    assert [bundle_of(nodes, n, 0, 0)["CPU"] for n in (1, 2, 4, 16)] == [8, 4, 2, 1]
    assert bundle_of(nodes, 1, 2, 0) == {"CPU": 4, "GPU": 2}


@pytest.mark.parametrize("address", ["local", "ray://head:10001", "head", "head:0", "head:65536"])
def test_an_address_that_is_no_running_clusters_head_is_refused(address):
    with pytest.raises(StartError, match=r"--ray-address is not valid: .*(HOST:PORT|range)"):
        load_settings({"ray_address": address}, {})


def test_what_cannot_work_on_ray_is_refused_before_it_is_imported(monkeypatch):
    monkeypatch.setattr(joining, "find_spec", lambda name: None)
    for fields, message in [
        ({}, r'pip install "\.\[ray\]"'),
        ({"device": "cuda:1"}, "Ray chooses the GPUs"),
        ({"dedicated_gpus": (1,)}, "Ray chooses the GPUs"),
    ]:
        with pytest.raises(StartError, match=message):
            joining.join(Settings(ray_address="auto", **fields))


def test_ray_is_not_imported_without_the_flag():
    modules = "kvgrove.server.process, kvgrove.server.service, kvgrove.cli.ray"
    code = f"import sys, {modules}; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
