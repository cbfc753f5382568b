"""The accounts of a real server, under a long mixed load and through crashes and outages."""

import asyncio
import random
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.api.calls import GREEDY, bearer, complete, error_of, ok, token_ids
from tests.scraping import forward_tokens, scrape, usage_rows
from tests.serving import PATIENCE_SECONDS, launch, serve, wait_until

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]

FLAGS = ("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", 768)
BUDGET = 10**9


@contextmanager
def client(server, key):
    with httpx.Client(base_url=server.url, headers=bearer(key), timeout=PATIENCE_SECONDS) as http:
        yield http


def async_client(server):
    return httpx.AsyncClient(base_url=server.url, timeout=PATIENCE_SECONDS)


async def send_mixed(http, key, seed):
    """Returns how the request went, and its reply if that was read whole."""
    rng = random.Random(seed)
    shared = token_ids(rng.randrange(120), seed=rng.randrange(4))
    body = GREEDY | {
        "prompt": shared + token_ids(rng.randint(1, 60), seed=seed),
        "max_tokens": rng.choice([1, 8, 30, 70]),
        "n": rng.choice([1, 1, 1, 2, 3]),
        "temperature": 1,
        "seed": seed,
        "user": f"user-{rng.randrange(5)}",
    }
    headers = bearer(key)
    kind = rng.choice(["whole"] * 5 + ["leave stream", "leave early", "deadline", "refused"])
    if kind == "deadline":
        body["deadline_seconds"] = rng.uniform(0.005, 0.3)
    if kind == "refused":
        body |= rng.choice([{"temperature": -1}, {"prompt": token_ids(900)}])
    if kind == "leave stream":
        body["stream"] = True
        async with http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
            async for _ in reply.aiter_raw():
                if rng.random() < 0.3:
                    break
        return kind, None
    with suppress(TimeoutError):
        async with asyncio.timeout(rng.uniform(0, 0.2) if kind == "leave early" else None):
            reply = await http.post("/v1/completions", json=body, headers=headers)
            return reply.status_code, reply
    return kind, None


def test_usage_plus_overhead_equals_the_engines_counters(tiny_model, tmp_path):
    async def load(server, keys):
        seeds, results = iter(range(2000)), []

        async def one_client(http):
            for seed in seeds:
                results.append(await send_mixed(http, keys[seed % len(keys)], seed))

        async with async_client(server) as http:
            await asyncio.gather(*(one_client(http) for _ in range(16)))
        return results

    with (
        serve(tiny_model, tmp_path, *FLAGS, "--max-num-batched-tokens", 128) as server,
        client(server, server.admin_key) as admin,
    ):
        keys = [
            server.new_tenant(monthly_token_budget=BUDGET, max_concurrent_requests=most, **fields)
            for most, fields in [(3, {}), (99, {"cached_token_discount": 0.5}), (99, {})]
        ]
        results = asyncio.run(load(server, keys))

        def own_usage(key):
            return ok(admin.get("/v1/usage?start=2000-01-01", headers=bearer(key)))

        def no_request_is_open():
            slots = [own_usage(key)["limits"]["tenant"]["max_concurrent_requests"] for key in keys]
            return all(each["remaining"] == each["limit"] for each in slots)

        wait_until(no_request_is_open, "the last cancellations")
        engine, metrics = ok(admin.get("/admin/cache")), scrape(admin)
        rows = {row["request_id"]: row for row in usage_rows(admin)}
        total = ok(admin.get("/admin/usage?start=2000-01-01"))["total"]
        for usage in map(own_usage, keys):
            budget = usage["limits"]["tenant"]["monthly_token_budget"]
            assert budget["remaining"] == BUDGET - usage["total"]["quota_tokens"]
        assert "Traceback" not in server.log()

    assert forward_tokens(total) == engine["forward_tokens"] == metrics["forward_tokens_total",]
    assert sum(map(forward_tokens, rows.values())) == engine["forward_tokens"]
    assert total["overhead_tokens"] == metrics["overhead_tokens_total",]
    assert min(row["overhead_tokens"] for row in rows.values()) == 0
    assert engine["held_tokens"] == engine["running_sequences"] == engine["waiting_sequences"] == 0
    assert engine["free_tokens"] + engine["cached_tokens"] == engine["capacity_tokens"]
    for status, reply in results:
        if status == 200:
            row, told = rows[reply.headers["x-request-id"]], reply.json()["usage"]
            assert row["cached_tokens"] == told["prompt_tokens_details"]["cached_tokens"]
            assert row["cached_tokens"] + row["computed_tokens"] == told["prompt_tokens"]
            assert row["output_tokens"] == told["completion_tokens"]
        elif status in (400, 429):
            assert reply.headers["x-request-id"] not in rows

    # The load must have reached every path that it is here for.
    ways = Counter(way for way, _ in results)
    assert ways.keys() == {200, 400, 429, 504, "leave stream", "leave early"}, ways
    assert {row["outcome"] for row in rows.values()} == {"completed", "cancelled", "deadline"}
    assert min(engine["preemptions"], total["overhead_tokens"], total["cached_tokens"]) > 0


@pytest.fixture
def database_flags(database_url):
    return (*FLAGS, "--database-url", database_url)


def test_kill_9_loses_no_finished_request(tiny_model, tmp_path, database_flags):
    answered = set()

    async def load_and_kill(server, key):
        async def one_client(http):
            with suppress(httpx.TransportError):
                while True:
                    reply = await complete(http, max_tokens=4)
                    ok(reply)
                    answered.add(reply.headers["x-request-id"])

        async with async_client(server) as http:
            http.headers.update(bearer(key))
            clients = asyncio.gather(*(one_client(http) for _ in range(8)))
            while len(answered) < 200 and not clients.done():
                await asyncio.sleep(0.05)
            await asyncio.sleep(2)
            server.process.kill()
            await clients

    with serve(tiny_model, tmp_path, *database_flags) as server:
        key = server.new_tenant(monthly_token_budget=BUDGET)
        asyncio.run(load_and_kill(server, key))
    with serve(tiny_model, tmp_path, *database_flags) as server, client(server, key) as http:
        usage = ok(http.get("/v1/usage"))
        http.headers.update(bearer(server.admin_key))
        rows = usage_rows(http)

    assert len(answered) >= 200
    assert answered <= {row["request_id"] for row in rows}
    assert usage["total"]["requests"] == len(rows)
    spent = sum(row["quota_tokens"] for row in rows)
    assert usage["limits"]["tenant"]["monthly_token_budget"]["remaining"] == BUDGET - spent


def test_requests_served_during_an_outage_are_billed_after_a_restart(
    tiny_model, tmp_path, postgres
):
    flags = (*FLAGS, "--database-url", postgres.new_database())
    with serve(tiny_model, tmp_path, *flags) as server, client(server, server.new_tenant()) as http:
        replies = [complete(http)]
        ok(http.get("/v1/usage"))
        with postgres.stopped():
            replies += [complete(http) for _ in range(3)]
            assert error_of(http.get("/v1/usage"), 503)["code"] == "database_unavailable"
            http.headers.update(bearer(server.admin_key))
            assert scrape(http)["usage_backlog_requests",] == 3
            server.process.terminate()
            assert server.process.wait(PATIENCE_SECONDS) == 0
    (journal,) = (tmp_path / "data").glob("usage-*.journal")
    assert str(journal) in server.log()

    # With its worker held still, the server stays in the middle of loading.
    with launch(tiny_model, tmp_path, *flags) as server:
        (worker,) = wait_until(psutil.Process(server.process.pid).children, "the worker")
        wait_until(lambda: "kvgrove.worker.main" in worker.cmdline(), "the worker's program")
        worker.suspend()
        try:
            server.wait_until_listening()
            server.wait_for_log(r"Loading ")
            with client(server, server.admin_key) as admin:
                assert admin.get("/health").status_code == 503
                assert scrape(admin)["usage_backlog_requests",] == 0
                stored = [row["request_id"] for row in usage_rows(admin)]
        finally:
            worker.resume()
    assert stored == [reply.raise_for_status().headers["x-request-id"] for reply in replies]
