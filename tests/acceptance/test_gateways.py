"""Two real servers on one PostgreSQL."""

import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

from tests.api.calls import GREEDY, bearer, cached_tokens, chat, complete, error_of, ok, token_ids
from tests.serving import ADMIN_KEY, launch, wait_until

pytestmark = pytest.mark.acceptance

MASTER_KEY, NEXT_KEY = "ab" * 32, "cd" * 32


@contextmanager
def started(model, url, folders):
    flags = ["--served-model-name", "tiny", "--kv-cache-tokens", "16384", "--database-url", url]
    with ExitStack() as stack:
        servers = [stack.enter_context(launch(model, folder, *flags)) for folder in folders]
        for server in servers:
            server.wait_until_healthy()
        yield servers
        assert not any("Traceback" in server.log() for server in servers)


@pytest.fixture(scope="module")
def fleet(tiny_model, postgres, tmp_path_factory):
    url, folders = postgres.new_database(), [tmp_path_factory.mktemp(name) for name in "ab"]
    for folder in folders:
        (folder / "data").mkdir()
        (folder / "data/master.key").write_text(MASTER_KEY)
    with started(tiny_model, url, folders) as servers, ExitStack() as stack:

        def clients(key):
            options = {"headers": bearer(key), "timeout": 120}
            return [stack.enter_context(httpx.Client(base_url=s.url, **options)) for s in servers]

        def tenant(**fields):
            name = f"tenant-{uuid.uuid4().hex}"
            return name, *clients(servers[0].new_tenant(name, **fields))

        admins = clients(ADMIN_KEY)
        yield SimpleNamespace(servers=servers, tenant=tenant, admins=admins, url=url, dirs=folders)


@contextmanager
def running(http):
    """A request that takes minutes. Yields its id, and the future error that ends it.

    A thread reads it meanwhile, or the server would end it for a stalled client.
    """
    leaving = threading.Event()

    def read(reply):
        return next(line for line in reply.iter_lines() if '"error"' in line or leaving.is_set())

    body = {**GREEDY, "prompt": [5], "max_tokens": 4000, "n": 128, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json={**body, "stream": True}) as reply:
        assert reply.status_code == 200
        with ThreadPoolExecutor(1) as reader:
            try:
                yield reply.headers["x-request-id"], reader.submit(read, reply)
            finally:
                leaving.set()


def remaining(http, limit):
    return ok(http.get("/v1/usage"))["limits"]["tenant"][limit]["remaining"]


def test_a_record_is_found_on_either_gateway_and_only_by_its_tenant(fleet):
    (_, here, there), (_, _, stranger) = fleet.tenant(), fleet.tenant()
    path = f"/v1/requests/{complete(here).headers['x-request-id']}"
    assert ok(there.get(path)) == ok(here.get(path))
    error_of(stranger.get(path), 404)
    error_of(there.get("/v1/requests/req_unknown"), 404)


def test_the_operator_lists_and_cancels_a_request_of_the_other_gateway(fleet):
    (name, here, there), admin = fleet.tenant(max_concurrent_requests=1), fleet.admins[1]
    with running(here) as (request_id, error):
        listed = ok(admin.get("/admin/requests"))
        assert [(each["id"], each["tenant"]) for each in listed["data"]] == [(request_id, name)]
        assert listed["unanswered_gateways"] == 0
        error_of(complete(there), 429)
        assert admin.delete(f"/admin/requests/{request_id}").status_code == 204
        assert "The operator cancelled" in error.result()
    error_of(admin.delete(f"/admin/requests/{request_id}"), 404)


def test_a_client_with_one_place_may_change_gateways_between_requests(fleet):
    _, here, there = fleet.tenant(max_concurrent_requests=1)
    for busy, idle in [(here, there), (there, here)] * 2:
        with running(busy):
            wait_until(lambda: not remaining(idle, "max_concurrent_requests"), "the news")  # noqa: B023
        ok(complete(idle))


def test_a_purge_reaches_the_other_gateway_which_explains_the_miss(fleet):
    _, here, there = fleet.tenant()
    prompt = token_ids(200)
    ok(complete(there, prompt))
    assert ok(here.delete("/v1/cache"))["purged_tokens"] >= 200
    again = complete(there, prompt)
    assert cached_tokens(again) == 0
    record = ok(here.get(f"/v1/requests/{again.headers['x-request-id']}"))
    assert record["cache"]["miss_reason"] == "purged"


def test_a_warmup_a_response_and_a_retried_creation_are_shared(fleet):
    _, here, there = fleet.tenant()
    system = [{"role": "system", "content": "Answer briefly. " * 20}]
    assert here.post("/v1/warmup", json={"name": "s", "prompts": [{"messages": system}]}).is_success
    wait_until(lambda: there.get("/v1/warmup/s").json().get("state") == "warm", "the warmup")
    assert cached_tokens(chat(there, messages=[*system, {"role": "user", "content": "Hi"}])) > 100

    body = {"model": "tiny", "input": "Hi", "max_output_tokens": 16}
    response = ok(here.post("/v1/responses", json=body))
    assert ok(there.get(f"/v1/responses/{response['id']}")) == response

    signup = {"json": {"name": "once"}, "headers": {"Idempotency-Key": "signup"}}
    first, second = (admin.post("/admin/tenants", **signup).json() for admin in fleet.admins)
    assert first["api_key"] == second["api_key"]


def test_deleting_a_tenant_ends_its_work_on_the_other_gateway_and_erases_it(fleet, postgres):
    name, _, there = fleet.tenant()
    ok(complete(there, user="somebody"))
    with running(there) as (_, error):
        assert name in fleet.admins[1].get("/metrics").text
        assert fleet.admins[0].delete(f"/admin/tenants/{name}").status_code == 204
        assert "The tenant was deleted." in error.result()

    def billed_requests():
        groups = ok(fleet.admins[0].get("/admin/usage"))["data"]
        return sum(each["requests"] for each in groups if each["tenant_name"] == name)

    wait_until(lambda: billed_requests() == 2, "the cancelled request's usage")
    dump = ["pg_dump", "--exclude-table-data=usage_days", fleet.url]
    wait_until(lambda: name not in postgres.run(*dump), "the erasure")
    for path in ("/metrics", "/admin/cache", "/admin/cache/trace", "/admin/requests"):
        reply = fleet.admins[1].get(path)
        assert reply.is_success
        assert name not in reply.text


def test_a_restart_of_postgresql_loses_no_usage_and_charges_none_twice(fleet, postgres):
    _, *clients = fleet.tenant(monthly_token_budget=10**6)
    replies = [complete(http) for http in clients]
    with postgres.stopped():
        replies += [complete(http) for http in clients * 5]
        path = f"/v1/requests/{replies[0].headers['x-request-id']}"
        ok(clients[0].get(path))
        error_of(clients[1].get(path), 503)
    replies += [complete(http) for http in clients]
    left = 10**6 - sum(ok(reply)["usage"]["total_tokens"] for reply in replies)
    for http in clients:
        wait_until(lambda: http.get("/v1/usage").is_success, "the database")  # noqa: B023
    wait_until(lambda: {remaining(h, "monthly_token_budget") for h in clients} == {left}, "totals")
    assert ok(clients[0].get("/v1/usage"))["total"]["requests"] == len(replies)
    wait_until(lambda: clients[1].get(path).is_success, "the gateways to meet again")


def test_the_master_key_is_rotated_while_both_serve(fleet):
    _, here, there = fleet.tenant()
    body = {"model": "tiny", "input": "Hi", "max_output_tokens": 16}
    response = ok(here.post("/v1/responses", json=body))
    for folder in fleet.dirs:
        (folder / "data/master.key").write_text(f"{NEXT_KEY},{MASTER_KEY}")
    flags = ["--data-dir", fleet.dirs[0] / "data", "--database-url", fleet.url]
    clean = {name: text for name, text in os.environ.items() if not name.startswith("KVGROVE_")}
    command = [sys.executable, "-m", "kvgrove", "db", "rotate-key", *flags]
    subprocess.run(command, check=True, env=clean)

    for http in fleet.tenant()[1:]:
        ok(complete(http))
    assert ok(there.get(f"/v1/responses/{response['id']}")) == response
    assert not any("lacks" in server.log() for server in fleet.servers)


def test_one_request_to_each_gateway_spends_a_budget_once(fleet):
    _, *clients = fleet.tenant(monthly_token_budget=5000)
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda http: complete(http, token_ids(2000), max_tokens=2000), clients)
    served = sum(ok(reply)["usage"]["total_tokens"] for reply in replies)
    assert 4000 < served <= 5000
    for http in reversed(clients):  # each stores its own usage before it reports
        billed = ok(http.get("/v1/usage"))["total"]["quota_tokens"]
    assert billed == served


def test_a_killed_gateway_frees_its_places_and_holds_its_lease_of_a_budget(fleet):
    """Last, since it leaves one server."""
    _, survivor, doomed = fleet.tenant(max_concurrent_requests=1, monthly_token_budget=10**7)
    with running(doomed):
        wait_until(lambda: not remaining(survivor, "max_concurrent_requests"), "the lease")
        error_of(complete(survivor), 429)
        fleet.servers[1].process.kill()
    wait_until(lambda: remaining(survivor, "max_concurrent_requests"), "the expiry")
    assert 10**7 // 2 <= remaining(survivor, "monthly_token_budget") < 10**7
    ok(complete(survivor))
