"""Real gateways that share real workers, on two Ray nodes and one PostgreSQL."""

import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.api.calls import GREEDY, bearer, cached_tokens, complete, error_of, ok, token_ids
from tests.cluster.hosting import ADDRESS, HEAD, SECOND
from tests.cluster.parallel import wait_until_ended
from tests.postgres import PASSWORD
from tests.serving import ADMIN_KEY, PATIENCE_SECONDS, launch, serve, wait_until

pytestmark = pytest.mark.acceptance

MASTER_KEY = "ab" * 32
FLAGS = ("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", 16384)
SCRIPT = (
    f'name = "all"\n[[prompts]]\nsystem = "{"Be careful. " * 20}"\npublish = true\npin = true\n'
)


@pytest.fixture
def site(tiny_model, postgres, ray_workers, tmp_path):
    (tmp_path / "all.toml").write_text(SCRIPT)
    common = (*FLAGS, *ray_workers.flags, "--replicas", 2)
    common += ("--database-url", postgres.new_database(), "--warmup", tmp_path / "all.toml")
    servers = []
    with ExitStack() as stack:

        def start(*flags, model=tiny_model):
            env = {"KVGROVE_MASTER_KEY": MASTER_KEY}
            servers.append(stack.enter_context(launch(model, tmp_path, *common, *flags, env=env)))
            return servers[-1]

        def client(server, key=ADMIN_KEY):
            options = {"headers": bearer(key), "timeout": PATIENCE_SECONDS}
            return stack.enter_context(httpx.Client(base_url=server.url, **options))

        yield SimpleNamespace(start=start, client=client, workers=ray_workers)
        assert not [server.log() for server in servers if "Traceback" in server.log()]


def healthy(*servers):
    for server in servers:
        server.wait_until_healthy()
    return servers


def refusal(server):
    assert server.process.wait(PATIENCE_SECONDS) == 1
    return server.log()


def replicas(admin):
    return ok(admin.get("/admin/replicas"))["data"]


def summed(admin, field):
    return sum(each[field] for each in replicas(admin))


def text(reply):
    return ok(reply)["choices"][0]["text"]


@contextmanager
def running(http, **fields):
    """By default, a request that takes minutes. Yields its lines."""
    body = {**GREEDY, "prompt": [5], "max_tokens": 4000, "n": 32, "ignore_eos": True, **fields}
    with http.stream("POST", "/v1/completions", json={**body, "stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        yield lines


def test_gateways_come_and_go_and_the_workers_stay(site, tiny_model, tmp_path):
    (first,) = healthy(site.start())
    key, prompt, processes = first.new_tenant("acme"), token_ids(200), site.workers.processes()
    here = site.client(first, key)
    here.headers["x-session-id"] = "talk"
    expected = text(complete(here, prompt))
    cached = summed(site.client(first), "cached_tokens")

    # Its folder is another, with the same checkpoint.
    (second,) = healthy(site.start(model=shutil.copytree(tiny_model, tmp_path / "copy")))
    there, admin = site.client(second, key), site.client(second)
    assert summed(admin, "cached_tokens") == cached
    assert ok(there.get("/v1/sessions/talk"))["id"] == "talk"
    again = complete(there, prompt)
    assert (text(again), cached_tokens(again)) == (expected, 199)
    wait_until(lambda: ok(there.get("/v1/usage"))["total"]["requests"] == 2, "two bills")

    with (shutil.copytree(tiny_model, tmp_path / "other") / "config.json").open("a") as config:
        config.write("\n")
    strangers = site.start("--replicas", 3), site.start(model=tmp_path / "other")
    assert "--replicas is 3 here and 2 there" in refusal(strangers[0])
    assert "weights, config or tokenizer differ" in refusal(strangers[1])
    assert "still has gateways (2)" in site.workers.try_to_stop().stderr

    for process in [*processes, *(each.parent() for each in processes)]:
        seen = str([process.environ(), process.cmdline()])
        assert not any(secret in seen for secret in (MASTER_KEY, PASSWORD, ADMIN_KEY))
    jobs = f"import ray; ray.init({ADDRESS!r}); print(ray._private.state.jobs())"
    jobs = subprocess.run([sys.executable, "-c", jobs], capture_output=True, text=True).stdout
    assert "kvgrove (" in jobs
    assert PASSWORD not in jobs
    assert "libtorch" not in Path(f"/proc/{second.process.pid}/maps").read_text()

    with running(here):
        assert summed(admin, "held_tokens")
        first.process.kill()
        wait_until(lambda: not summed(admin, "held_tokens"), "the killed gateway's pages")
    assert not summed(admin, "running_sequences") + summed(admin, "waiting_sequences")
    assert not summed(admin, "restarts")
    second.process.terminate()
    assert second.process.wait(PATIENCE_SECONDS) == 0
    assert site.workers.processes() == processes
    assert site.workers.try_to_stop().stdout == "Stopped shared-0\nStopped shared-1\n"
    wait_until_ended(processes)


def test_each_fault_costs_one_restart_for_both_gateways(site):
    servers = healthy(*(site.start("--hang-seconds", 6) for _ in "ab"))
    admins, key = [site.client(each) for each in servers], servers[0].new_tenant("acme")
    tenants, prompt = [site.client(each, key) for each in servers], token_ids(40)
    (warm_tokens,) = {each["cached_tokens"] for each in replicas(admins[0])}
    expected = text(complete(tenants[0], prompt))
    assert len(site.workers.processes(node=HEAD)) == len(site.workers.processes(node=SECOND)) == 1

    def by_order(victim):
        """The other gateway's request is not cut short."""
        with running(tenants[1], max_tokens=600, n=1) as lines:
            (busy,) = (each for each in replicas(admins[0]) if each["running_sequences"])
            ok(admins[0].post(f"/admin/replicas/{busy['name']}/restart"))
            rest = "".join(lines)
        assert '"length"' in rest
        assert "error" not in rest

    faults = [
        psutil.Process.kill,
        psutil.Process.suspend,
        lambda victim: victim.parent().kill(),
        lambda victim: victim.parent().suspend(),
        lambda victim: site.workers.cluster.kill(SECOND),
        by_order,
    ]
    for count, fault in enumerate(faults, 1):
        before = set(site.workers.processes())
        fault(next(iter(site.workers.processes(node=SECOND)), None) if fault != by_order else None)
        assert [text(complete(each, prompt)) for each in tenants] == [expected] * 2

        def is_over():
            states = [replicas(admin) for admin in admins]
            assert all(sum(r["restarts"] for r in each) <= count + 2 for each in states), states  # noqa: B023
            serves = all(r["state"] == "serving" for each in states for r in each)
            now = set(site.workers.processes())
            return serves and len(now) == 2 and now != before and now  # noqa: B023

        assert len(wait_until(is_over, f"fault {count} to be over") - before) == 1
        assert min(each["cached_tokens"] for each in replicas(admins[1])) >= warm_tokens > 0
        print(count, [[(r["restarts"], r["error"]) for r in replicas(each)] for each in admins])


def test_a_dedicated_worker_is_shared_by_gateways_and_needs_room(site):
    servers = healthy(*(site.start("--replicas", 1, "--ray-worker-cpus", 3) for _ in "ab"))
    admins = [site.client(each) for each in servers]
    key, prompt = servers[0].new_tenant("acme", isolation="dedicated"), token_ids(100)
    here, there = (site.client(each, key) for each in servers)
    expected = text(complete(here, prompt))
    assert cached_tokens(complete(there, prompt)) == 99
    shared, dedicated = site.workers.processes()

    # Each node has a CPU left, and none has three.
    reply = admins[1].post("/admin/tenants", json={"name": "more", "isolation": "dedicated"})
    assert "3 CPU and" in error_of(reply, 409)["message"]

    with running(there, max_tokens=600, n=1) as lines:
        ok(admins[0].patch("/admin/tenants/acme", json={"isolation": "shared"}))
        assert '"length"' in "".join(lines)
    wait_until(lambda: all(len(replicas(each)) == 1 for each in admins), "the worker to leave")
    wait_until_ended([dedicated])
    assert site.workers.processes() == [shared]
    assert [text(complete(each, prompt)) for each in (here, there)] == [expected] * 2
    change = {"json": {"isolation": "dedicated"}}
    wait_until(lambda: admins[1].patch("/admin/tenants/acme", **change).is_success, "its place")


def test_ranks_share_a_place_and_deployments_share_a_cluster(tiny_model, ray_workers, tmp_path):
    texts = []
    with ExitStack() as stack:
        other = stack.enter_context(ray_workers.cluster.deployment())
        for workers, ranks in ((ray_workers, 1), (other, 2)):
            (folder := tmp_path / str(ranks)).mkdir()
            flags = (*FLAGS, *workers.flags, "--tensor-parallel-size", ranks)
            server = stack.enter_context(serve(tiny_model, folder, *flags))
            options = {"headers": bearer(server.new_tenant()), "timeout": PATIENCE_SECONDS}
            with httpx.Client(base_url=server.url, **options) as http:
                texts.append(text(complete(http, list(range(10, 60)))))
        _, leader = other.processes()
        (follower,) = (p for p in leader.children() if "kvgrove.worker.follower" in p.cmdline())
        with launch(tiny_model, tmp_path, *FLAGS, *ray_workers.flags) as stranger:
            assert "the mark of the database's key is" in refusal(stranger)
    assert texts[0] == texts[1]
    wait_until_ended([leader, follower])
    assert len(ray_workers.processes()) == 1


def test_a_start_with_no_room_says_so_and_leaves_nothing(tiny_model, ray_workers, tmp_path):
    flags = (*FLAGS, *ray_workers.flags, "--ray-worker-cpus", 5, "--hang-seconds", 1)
    with launch(tiny_model, tmp_path, *flags) as server:
        assert "It needs 5 CPU free on one node" in refusal(server)
    assert "has no workers" in ray_workers.try_to_stop().stdout
    with launch(tiny_model, tmp_path, "--ray-address", f"{HEAD}:1") as server:
        assert f"Cannot join the Ray cluster at {HEAD}:1" in refusal(server)
