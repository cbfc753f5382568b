"""A real server with several workers, which are killed, stopped and stuck."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.cluster.parallel import body, wait_until_ended
from tests.serving import PATIENCE_SECONDS, launch, serve, wait_until

pytestmark = pytest.mark.acceptance

FLAGS = ("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", 8192)
SYSTEM = "You are a careful assistant. " * 8
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hello"}]

# While the file `trouble` is there, the worker's next step does what it says.
TROUBLE = """
import pathlib, sys, time
if "kvgrove.worker.main" in sys.orig_argv:
    from kvgrove.worker.core import WorkerCore
    step = WorkerCore.step
    def troubled(self):
        if self.engine.has_work and (file := pathlib.Path("trouble")).exists():
            kind = file.read_text()
            file.unlink()
            time.sleep(3600 * (kind == "stuck"))
            until = time.monotonic() + 9
            while time.monotonic() < until:
                sum(range(100_000))
                time.sleep(0.005)
        return step(self)
    WorkerCore.step = troubled
"""


@contextmanager
def clients(server):
    options = {"base_url": server.url, "timeout": PATIENCE_SECONDS}
    keys = server.admin_key, server.new_tenant("acme")
    admin, tenant = ({"Authorization": f"Bearer {key}"} for key in keys)
    with httpx.Client(headers=admin, **options) as a, httpx.Client(headers=tenant, **options) as t:
        yield a, t


def ask(tenant, first, max_tokens=4):
    reply = tenant.post("/v1/completions", json=body([first, *range(10, 60)], max_tokens))
    assert reply.status_code == 200, reply.text
    record = tenant.get(f"/v1/requests/{reply.headers['x-request-id']}").json()
    return record["replica"], reply.json()["choices"][0]["text"]


def replicas(admin):
    return {each["name"]: each for each in admin.get("/admin/replicas").json()["data"]}


def wait_for(admin, name, restarts):
    def is_back():
        state = replicas(admin)[name]
        return (state["state"], state["restarts"]) == ("serving", restarts) and state

    return wait_until(is_back, f"{name} to serve")


def test_replicas_through_a_stop_a_rolling_restart_a_move_and_the_gateways_death(
    tiny_model, tmp_path, workers
):
    script = f'name = "all"\n[[prompts]]\nsystem = "{SYSTEM}"\npublish = true\npin = true\n'
    (tmp_path / "all.toml").write_text(script)
    flags = (*FLAGS, "--replicas", 2, "--hang-seconds", 5, "--warmup", tmp_path / "all.toml")
    flags += workers.flags
    with serve(tiny_model, tmp_path, *flags) as server, clients(server) as (admin, tenant):
        gateway = psutil.Process(server.process.pid)
        (warm_tokens,) = {each["cached_tokens"] for each in replicas(admin).values()}
        assert warm_tokens > 0
        name, text = ask(tenant, 1)
        assert (name, ask(tenant, 2)[0], ask(tenant, 1)[0]) == ("shared-0", "shared-1", "shared-0")

        stopped = workers.processes(server)[0]
        stopped.suspend()
        assert ask(tenant, 1) == ("shared-1", text)
        assert admin.get("/health").status_code == 200
        state = wait_for(admin, "shared-0", 1)
        assert "no sign of life" in state["error"]
        assert state["cached_tokens"] == warm_tokens
        assert not stopped.is_running()

        with ThreadPoolExecutor(4) as threads:
            asked = [threads.submit(ask, tenant, 100 + each, 60) for each in range(24)]
            wait_until(lambda: replicas(admin)["shared-1"]["running_sequences"], "load")
            admin.post("/admin/replicas/shared-1/restart").raise_for_status()
            for each in asked:
                each.result()
        wait_for(admin, "shared-1", 1)

        admin.patch("/admin/tenants/acme", json={"isolation": "dedicated"}).raise_for_status()
        name, again = ask(tenant, 1)
        assert (replicas(admin)[name]["tenant"], again) == ("acme", text)
        chat = {"model": "tiny", "messages": CHAT, "max_tokens": 1}
        usage = tenant.post("/v1/chat/completions", json=chat).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > warm_tokens - 16
        assert [replicas(admin)[f"shared-{n}"]["cached_tokens"] for n in (0, 1)] == [
            warm_tokens
        ] * 2

        processes = workers.processes(server)
        assert len(processes) == 3
        for process in processes:
            process.suspend()
        gateway.kill()
        workers.stop()
        wait_until_ended(processes)
    assert "Traceback" not in server.log()

    with serve(tiny_model, tmp_path, *FLAGS, *workers.flags) as server:
        headers = {"Authorization": f"Bearer {server.admin_key}"}
        with httpx.Client(base_url=server.url, headers=headers) as admin:
            assert wait_for(admin, name, 0)["tenant"] == "acme"


def test_a_stuck_step_is_a_hang_and_a_long_one_is_not(tiny_model, tmp_path, workers):
    site, trouble = workers.folder / "site", workers.folder / "trouble"
    site.mkdir()
    (site / "sitecustomize.py").write_text(TROUBLE)
    env = {"PYTHONPATH": os.pathsep.join([str(site), os.getenv("PYTHONPATH", "")])}
    flags = (*FLAGS, *workers.flags, "--hang-seconds", 4)
    with serve(tiny_model, tmp_path, *flags, env=env) as server, clients(server) as (admin, tenant):
        expected = ask(tenant, 1)
        for kind, restarts in (("long", 0), ("stuck", 1)):
            trouble.write_text(kind)
            assert ask(tenant, 1) == expected
            assert not trouble.exists()
            state = wait_for(admin, "shared-0", restarts)
        assert "stuck in a step for 4 s" in state["error"]


def test_dedicated_gpus_must_be_free_and_fit_the_ranks(tmp_path):
    for flags, message in [
        (("--replicas", 2, "--dedicated-gpus", "1,2"), "cuda:1, which a shared replica takes"),
        (("--tensor-parallel-size", 2, "--dedicated-gpus", "2,4"), "must be runs of 2"),
    ]:
        with launch(tmp_path, tmp_path, *flags) as server:
            assert server.process.wait(PATIENCE_SECONDS) == 1
        assert message in server.log()
