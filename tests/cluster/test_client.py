"""WorkerClient against a real worker process."""

import asyncio
import itertools
import os
import shutil
import signal

import psutil
import pytest
import uvloop

from kvgrove.cluster.client import WorkerClient, WorkerUnavailable
from kvgrove.cluster.local import LocalLink
from kvgrove.errors import StartError
from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.protocol import EngineSettings, Sampling, Stats, StatsQuery, Submit
from kvgrove.worker.process import WorkerProcess
from tests.serving import wait_until


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner.run


def start(run, process, folder, expected_folder=None):
    """Without drafts, which would make a test's steps depend on earlier tests' replies."""
    settings = EngineSettings(
        model_folder=str(folder), device="cpu", kv_cache_tokens=8192, enable_speculation=False
    )
    checkpoint = CheckpointHash(expected_folder or folder).result
    return run(WorkerClient.start(run(LocalLink.to(process)), settings, checkpoint))


async def stats(worker):
    return await worker.ask(StatsQuery, Stats)


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("current")
    (folder / "torch.py").write_text("raise SystemExit('the wrong torch')")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("KVGROVE_ADMIN_KEY", "secret")
        process = WorkerProcess()
    yield process
    process.kill()


@pytest.fixture(scope="module")
def worker(run, process, tiny_model):
    worker = start(run, process, tiny_model)
    yield worker
    run(worker.close())


class Sequence:
    ids = itertools.count()

    def __init__(self, worker, prompt=(5, 6, 7), max_tokens=4, **sampling):
        self.outputs = []
        self.started = asyncio.Event()
        self.ended = asyncio.Event()
        self.id = next(self.ids)
        sampling = Sampling(max_tokens=max_tokens, temperature=0, ignore_eos=True, **sampling)
        worker.submit(Submit(self.id, "a", list(prompt), sampling), self.take)

    def take(self, output):
        self.outputs.append(output)
        self.started.set()
        if output.finish:
            self.ended.set()

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.token_ids]

    async def finish(self):
        await self.ended.wait()
        [finish] = [output.finish for output in self.outputs if output.finish]
        return finish


def test_sequences_sent_together_share_their_steps(run, worker):
    async def check():
        before = await stats(worker)
        sequences = [Sequence(worker, [first, 6, 7]) for first in range(10, 18)]
        for sequence in sequences:
            assert (await sequence.finish()).reason == "length"
            assert len(sequence.tokens) == 4
        assert (await stats(worker)).steps - before.steps == 4

    run(check())


@pytest.mark.parametrize("once_started", [False, True])
def test_a_cancel_ends_a_sequence_once_and_frees_its_pages(run, worker, once_started):
    async def check():
        sequence = Sequence(worker, max_tokens=4000)
        if once_started:
            await sequence.started.wait()
        worker.cancel(sequence.id)
        worker.cancel(sequence.id)
        await sequence.ended.wait()
        worker.cancel(sequence.id)
        assert (await stats(worker)).held_tokens == 0
        assert (await sequence.finish()).reason == "cancelled"

    run(check())


def test_full_sockets_in_both_directions_do_not_deadlock(run, worker):
    async def check():
        # Each is refused for its length, so megabytes flow both ways with no model work.
        sequences = []
        for _ in range(4):
            sequences += [Sequence(worker, [300] * 50, max_tokens=10**6) for _ in range(5000)]
            await asyncio.sleep(0)
        assert {(await sequence.finish()).reason for sequence in sequences} == {"error"}
        assert worker.alive

    run(check())


def test_one_requests_fault_spares_the_others(run, worker):
    class Broken(Sequence):
        def take(self, output):
            super().take(output)
            raise RuntimeError("a broken sink")

    async def check():
        broken, healthy = Broken(worker, max_tokens=4000), Sequence(worker)
        with pytest.raises(OverflowError):
            Sequence(worker, top_k=2**70)
        abandoned = asyncio.create_task(stats(worker))
        await asyncio.sleep(0)
        abandoned.cancel()
        assert (await healthy.finish()).reason == "length"
        assert (await broken.finish()).reason == "cancelled"

    run(check())


def test_an_idle_worker_sleeps(run, process, worker):
    run(stats(worker))
    child = psutil.Process(process.pid)
    wait_until(lambda: child.cpu_percent(0.3) == 0, "the worker to use no CPU")
    assert child.status() == psutil.STATUS_SLEEPING


def test_a_worker_has_no_port_and_no_admin_key(process, worker):
    child = psutil.Process(process.pid)
    assert child.net_connections("inet") == []
    assert "KVGROVE_ADMIN_KEY" not in child.environ()


def test_a_worker_leaves_stop_signals_to_the_gateway(run, process, worker):
    async def check():
        os.kill(process.pid, signal.SIGINT)
        os.kill(process.pid, signal.SIGTERM)
        assert (await Sequence(worker).finish()).reason == "length"

    run(check())


def test_a_workers_death_ends_everything_that_was_open(run, tiny_model):
    process = WorkerProcess()
    worker = start(run, process, tiny_model)

    async def check():
        running = Sequence(worker, max_tokens=4000)
        await running.started.wait()
        process.kill()
        unsent = Sequence(worker)
        with pytest.raises(WorkerUnavailable):
            await stats(worker)
        assert "memory ran out" in await worker.died()
        for sequence in (running, unsent):
            finish = await sequence.finish()
            assert (finish.reason, finish.output_tokens) == ("error", len(sequence.tokens))
        assert not worker.alive
        with pytest.raises(WorkerUnavailable):
            Sequence(worker)

    run(check())


def test_the_engines_refusal_reaches_the_gateway(run, tmp_path):
    process = WorkerProcess()
    with pytest.raises(StartError, match=r"has no config\.json"):
        start(run, process, tmp_path)
    assert not psutil.pid_exists(process.pid)


def test_a_worker_killed_while_loading_is_explained(run, tiny_model):
    process = WorkerProcess()
    os.kill(process.pid, signal.SIGKILL)
    with pytest.raises(StartError, match=r"While loading the model, the worker was killed"):
        start(run, process, tiny_model)


def test_a_crash_while_loading_is_explained(run, tmp_path, tiny_model, monkeypatch, capfd):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(StartError, match="exited with status 1"):
        start(run, WorkerProcess(), tiny_model)
    assert "a broken install" in capfd.readouterr().err


def test_a_worker_that_is_still_loading_exits_with_its_gateway(tmp_path, monkeypatch):
    loading = tmp_path / "loading"
    endless = f"import time; open({str(loading)!r}, 'w').close(); time.sleep(3600)"
    (tmp_path / "torch.py").write_text(endless)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    process = WorkerProcess()
    try:
        wait_until(loading.exists, "the load to begin")
        process.socket.close()
        assert process.cause_of_death().startswith("exited with status 0")
    finally:
        process.kill()


def test_a_worker_that_loaded_other_weights_is_refused_and_ended(run, tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    process = WorkerProcess()
    loaded, expected = (CheckpointHash(folder).result() for folder in (other, tiny_model))
    with pytest.raises(StartError, match=f"loaded the checkpoint {loaded} .* expects {expected}"):
        start(run, process, other, expected_folder=tiny_model)
    assert not psutil.pid_exists(process.pid)
