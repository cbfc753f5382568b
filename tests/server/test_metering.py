"""Usage and limits through the ends of a real server: kills, full folders and restarts."""

import json
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import psutil

from tests.api.calls import GREEDY, bearer, complete, error_of, ok, token_ids
from tests.serving import PATIENCE_SECONDS, serve, wait_until

FLAGS = ("--device", "cpu", "--kv-cache-tokens", "8K", "--served-model-name", "tiny")
STREAM = {**GREEDY, "prompt": token_ids(10), "max_tokens": 4000, "stream": True, "logprobs": 0}
# Logprobs count what a client receives only if each token is whole text, as this letter is.
STREAM["logit_bias"] = {"67": 100}


def client(server, key):
    return httpx.Client(base_url=server.url, headers=bearer(key), timeout=PATIENCE_SECONDS)


def billed(server):
    """By request id, its prompt and output tokens."""
    with client(server, server.admin_key) as admin:
        rows = ok(admin.get("/admin/usage/requests"))["data"]
    tokens = {
        row["request_id"]: row["cached_tokens"] + row["computed_tokens"] + row["output_tokens"]
        for row in rows
    }
    assert len(tokens) == len(rows)
    return tokens


def told(replies):
    return {each.headers["x-request-id"]: ok(each)["usage"]["total_tokens"] for each in replies}


def tokens_in(line):
    if not line.startswith("data: {"):
        return 0
    logprobs = json.loads(line[6:])["choices"][0]["logprobs"]
    return len(logprobs["tokens"]) if logprobs else 0


@contextmanager
def locked_database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "data/kvgrove.db", PATIENCE_SECONDS)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def paused_worker(server):
    [worker] = psutil.Process(server.process.pid).children()
    worker.suspend()
    try:
        yield
    finally:
        if server.process.poll() is None:
            worker.resume()


def limit_files(server, size_bytes):
    """The gateway can write no file past this size. It stands in for a full disk."""
    psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (size_bytes, size_bytes))


def test_kill_9_with_a_locked_database_loses_no_usage_and_refills_no_limit(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, *FLAGS) as server:
        by_rate = server.new_tenant(requests_per_minute=1)
        by_user = server.new_tenant(end_user_quota={"monthly_token_budget": 40})
        with client(server, by_user) as http:
            replies = [complete(http, token_ids(10), max_tokens=99, user="ann")]
            with locked_database(tmp_path):
                error_of(complete(http, user="ann"), 429)
                replies.append(complete(http, token_ids(10), user="bob"))
                with http.stream("POST", "/v1/completions", json=STREAM) as stream:
                    lines, received = stream.iter_lines(), 0
                    while received < 50:
                        received += tokens_in(next(lines))
                    http.headers.update(bearer(by_rate))
                    replies.append(complete(http, max_tokens=1))
                    rate_used_at = time.monotonic()
                    with paused_worker(server):
                        time.sleep(1.5)
                        server.process.kill()
                        server.process.wait()
                    with suppress(httpx.TransportError):
                        for line in lines:
                            received += tokens_in(line)

    with serve(tiny_model, tmp_path, *FLAGS) as server:
        with client(server, by_rate) as http:
            limit = ok(http.get("/v1/usage"))["limits"]["tenant"]["requests_per_minute"]
            assert limit["reset_seconds"] >= 55 - (time.monotonic() - rate_used_at)
        with client(server, by_user) as http:
            assert error_of(complete(http, user="ann"), 429)["code"] == "insufficient_quota"
        assert billed(server) == told(replies) | {stream.headers["x-request-id"]: 10 + received}


def test_a_full_folder_keeps_usage_and_a_failed_journal_stops_the_work(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, *FLAGS) as server:
        key = server.new_tenant()
        limit_files(server, (tmp_path / "data/kvgrove.db-wal").stat().st_size)
        with client(server, key) as http:
            replies = [complete(http) for _ in range(5)]
            error_of(http.get("/v1/usage"), 503)
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 0

    with serve(tiny_model, tmp_path, *FLAGS) as server, client(server, key) as http:
        assert billed(server) == told(replies)
        with ExitStack() as stack:
            with paused_worker(server):
                sending = http.stream("POST", "/v1/completions", json=STREAM | {"max_tokens": 8})
                stream = stack.enter_context(sending)
                limit_files(server, 0)
            assert sum(map(tokens_in, stream.iter_lines())) == 8
        wait_until(lambda: http.get("/health").status_code == 503, "the refusal")
        for reply in (http.get("/health"), complete(http)):
            assert "cannot record usage" in error_of(reply, 503)["message"]
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 1
