"""Clients that leave, wait or stop reading, on real sockets and a real worker.

The gateway runs in this process, so that tests can shorten its timeouts and shrink its socket
buffers. Pausing the worker stands in for a long queue, without a race.
"""

import asyncio
import json
import os
import secrets
import signal
import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import httpx
import openai
import pytest
import uvicorn
import uvloop
from msgspec.structs import force_setattr

from kvgrove.api.openai.completions import CompletionReply
from kvgrove.cluster.local import LocalLauncher
from kvgrove.gateway.authentication import Authenticator
from kvgrove.gateway.limits import Limits
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import Purge, Purged
from kvgrove.settings import Settings
from kvgrove.worker.process import WorkerProcess
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.db.database import Database
from kvgrove_tenants.directory.admin_keys import SUPPLIED_ADMIN
from kvgrove_tenants.directory.store import TenantStore
from kvgrove_tenants.usage.ledger import Ledger
from tests.api.calls import GREEDY, bearer, cached_tokens, complete, error_of, events, ok, token_ids
from tests.cluster.fleets import start_fleet
from tests.gateway.wiring import begin_serving, wired
from tests.serving import wait_until
from tests.tenants.usage.entries import report

POOL_TOKENS = 2048
# Each choice needs nearly the whole pool, so this outlasts any test on the fastest machine.
LONG = {**GREEDY, "prompt": [5, 6, 7], "max_tokens": 2000, "n": 8}
LONG_TOKENS = LONG["max_tokens"] * LONG["n"]


class Rig:
    """A store and a worker on an event loop in another thread, with a gateway for each test."""

    def __init__(self, model, folder):
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.process = WorkerProcess()
        sizes = {"kv_cache_tokens": POOL_TOKENS, "max_num_batched_tokens": 64}
        launcher = LocalLauncher([self.process])
        # Drafts from its own earlier choices would make LONG short.
        options = {"hang_seconds": 3600, "enable_speculation": False, **sizes}
        self.worker = self.run(start_fleet(model, launcher, **options))
        self.renderer = Renderer(model)
        self.database = self.run(Database.open(f"sqlite:///{folder}/tenants.db"))
        self.store = TenantStore(self.database, Vault(bytes(32)))
        self.ledger = Ledger(self.database)
        self.tenant = self.run(self.store.tenants.create(SUPPLIED_ADMIN, "first", {}))
        self.key = self.tenant.api_key
        self.other_key = self.run(self.store.tenants.create(SUPPLIED_ADMIN, "other", {})).api_key

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(240)

    def drain(self, seconds=200):
        self.run(self.gateway.tracker.drain(seconds, self.gateway.limits.last_step_seconds))

    def close(self):
        self.run(self.worker.close())
        self.run(self.database.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    @contextmanager
    def serving(self, *, loaded=True, caches_prompts=True, **limits):
        settings = Settings(served_model_name=("tiny",), enable_prefix_caching=caches_prompts)
        authenticator = Authenticator(self.store, "admin")
        self.run(authenticator.start())
        wiring = wired(
            self.store, authenticator, settings, limits=Limits(**limits), ledger=self.ledger
        )
        self.gateway = wiring.gateway
        if loaded:
            self.run(begin_serving(wiring, self.worker, self.renderer))
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        self.address = listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        app = wiring.app
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        done = asyncio.run_coroutine_threadsafe(server.serve([listener]), self.loop)
        try:
            # Plain HTTP needs no certificates, which are slow to load.
            options = {"headers": bearer(self.key), "timeout": 120, "verify": False}
            with httpx.Client(base_url=self.url, **options) as http:
                yield http
        finally:
            server.should_exit = True
            done.result(240)
            self.run(authenticator.close())

    @contextmanager
    def paused(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)

    @contextmanager
    def posted(self, **fields):
        """A connection with a small window that has sent a long request and read nothing."""
        connection = HTTPConnection(*self.address)
        with socket.socket() as connection.sock:
            connection.sock.settimeout(120)
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.sock.connect(self.address)
            body = json.dumps({**LONG, **fields})
            connection.request("POST", "/v1/completions", body, bearer(self.key))
            try:
                yield connection
            finally:
                connection.close()

    def records(self, count, status):
        """Wait until this gateway has `count` records, all with `status`."""

        async def look():
            found = list(self.gateway.telemetry.records._by_tenant[self.tenant.id].values())
            return [record.status for record in found] == [status] * count and found

        return wait_until(lambda: self.run(look()), f"{count} {status} requests")

    def assert_idle(self):
        stats = self.run(self.worker.stats())
        assert (stats.running_sequences, stats.waiting_sequences, stats.held_tokens) == (0, 0, 0)
        assert stats.free_tokens + stats.cached_tokens == POOL_TOKENS


@pytest.fixture(scope="module")
def shared_rig(tiny_model, tmp_path_factory):
    rig = Rig(tiny_model, tmp_path_factory.mktemp("delivery"))
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig):
    """Its worker is idle, and its pool is empty."""

    def is_idle():
        stats = shared_rig.run(shared_rig.worker.stats())
        return not (stats.running_sequences or stats.waiting_sequences)

    wait_until(is_idle, "the requests of earlier tests")
    shared_rig.run(shared_rig.worker.ask(lambda query_id: Purge(query_id, None), Purged))
    return shared_rig


@pytest.fixture(autouse=True)
def _nothing_is_logged_as_an_error(caplog):
    yield
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelname == "ERROR"] == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_before_the_first_token_cancels_every_choice(rig, stream):
    with rig.serving() as http:
        with rig.paused():
            with rig.posted(stream=stream, n=2, prompt=token_ids(1900, seed=stream)):
                rig.records(1, "running")
            ok(http.get("/live"))  # by now the gateway has seen the close
        (record,) = rig.records(1, "cancelled")

    assert (record.error_code, record.output_tokens) == ("client_disconnected", 0)
    assert record.cache.computed_tokens < 1900
    rig.assert_idle()


def test_a_disconnect_in_mid_stream_stops_the_work_and_keeps_the_prompt(rig):
    prompt = token_ids(40, seed=2)
    with rig.serving() as http:
        with (
            rig.posted(stream=True, prompt=prompt) as connection,
            connection.getresponse() as reply,
        ):
            next(line for line in reply if line.startswith(b"data: "))
        (record,) = rig.records(1, "cancelled")

        assert 0 < record.output_tokens < LONG_TOKENS
        rig.assert_idle()
        assert cached_tokens(complete(http, prompt)) == 39


def test_a_waiting_stream_gets_keep_alives_and_is_not_taken_for_stalled(rig):
    with rig.serving(keep_alive_seconds=0.01, stall_seconds=0.2), ExitStack() as stack:
        with rig.paused():
            reply = stack.enter_context(rig.posted(stream=True, max_tokens=2, n=1)).getresponse()
            assert [reply.readline() for _ in range(80)] == [b": keep-alive\n", b"\n"] * 40
        assert events(reply.read().decode())[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"stall_seconds": 0.3, "backlog_tokens": 10**9}, "read nothing for 0.3 seconds"),
        ({"stall_seconds": 9999, "backlog_tokens": 100}, "more than 100 tokens behind"),
    ],
)
def test_readers_that_stop_lose_their_pages_and_others_carry_on(rig, limits, cause):
    with rig.serving(keep_alive_seconds=0.05, **limits) as http, ExitStack() as stack:
        stalled = [stack.enter_context(rig.posted(stream=True, logprobs=20)) for _ in range(3)]
        records = rig.records(3, "cancelled")

        assert all(record.output_tokens < LONG_TOKENS for record in records)
        rig.assert_idle()
        assert "error" not in events(complete(http, stream=True).text)[-1]
        *chunks, last = events(stalled[0].getresponse().read().decode())
        assert cause in last["error"]["message"]
        assert len(chunks) < max(record.output_tokens for record in records)


def test_a_reader_that_stops_loses_its_backlog_after_the_work_has_ended_too(rig):
    with (
        rig.serving(keep_alive_seconds=0.05, stall_seconds=9999, backlog_tokens=10**6),
        rig.posted(stream=True, logprobs=20, n=8, max_tokens=150) as stalled,
    ):
        rig.records(1, "completed")
        (caller,) = rig.gateway.tracker.callers.values()
        assert caller.stream.backlog_tokens()
        force_setattr(rig.gateway.limits, "stall_seconds", 0.01)
        wait_until(lambda: not caller.stream.backlog_tokens(), "the backlog to be dropped")
        assert (
            events(stalled.getresponse().read().decode())[-1]["error"]["code"] == "client_stalled"
        )


def test_a_body_that_stops_coming_is_refused(rig):
    with rig.serving(stall_seconds=0.05):
        connection = HTTPConnection(*rig.address, timeout=120)
        connection.request("POST", "/v1/completions", "{", {**bearer(rig.key), "Content-Length": 9})
        assert connection.getresponse().status == 408
        connection.close()


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_runs(rig):
    with rig.serving() as http:
        error = error_of(complete(http, token_ids(3000)), 400)
        assert error["code"] == "context_length_exceeded"
        assert all(part in error["message"] for part in ("2048", "pool", "4096", "3000"))
        assert ok(complete(http, token_ids(10)))["usage"]["completion_tokens"] == 8


def test_nothing_is_reported_as_written_when_the_cache_is_off(rig):
    with rig.serving(caches_prompts=False) as http:
        assert ok(complete(http))["usage"]["prompt_tokens_details"]["cache_write_tokens"] == 0


def test_only_what_needs_no_worker_answers_while_the_model_loads(rig):
    with rig.serving(loaded=False) as http:
        ok(http.get("/live"))
        for path in ("/metrics", "/admin/tenants", "/admin/requests", "/admin/warmup"):
            assert http.get(path, headers=bearer("admin")).status_code == 200
        for reply in (http.get("/health"), http.get("/v1/models"), complete(http)):
            assert error_of(reply, 503)["code"] == "model_loading"


def test_a_drain_lets_admitted_requests_finish_and_admits_no_more(rig):
    with rig.serving() as http, ExitStack() as stack:
        with rig.paused():
            admitted = stack.enter_context(rig.posted(max_tokens=4, n=1))
            rig.records(1, "running")
            rig.gateway.state.begin_drain()
            for reply in (http.get("/health"), complete(http)):
                assert error_of(reply, 503)["code"] == "shutting_down"
        rig.drain()
        assert json.load(admitted.getresponse())["usage"]["completion_tokens"] == 4


def test_a_drain_deadline_ends_what_is_left_with_an_error(rig):
    with rig.serving(last_step_seconds=0.05):
        sdk = openai.OpenAI(base_url=f"{rig.url}/v1", api_key=rig.key, max_retries=0)
        with sdk, rig.paused(), rig.posted() as whole:
            messages = [{"role": "user", "content": "Hi"}]
            stream = sdk.chat.completions.create(model="tiny", messages=messages, stream=True)
            rig.records(2, "running")
            rig.gateway.state.begin_drain()
            rig.drain(0)

            assert whole.getresponse().status == 503
            with pytest.raises(openai.APIError, match="shut down before the reply was complete"):
                list(stream)
        rig.records(2, "failed")
    rig.assert_idle()


def rejections(rig, cause):
    name = "kvgrove_request_rejections_total"
    return rig.gateway.telemetry.metrics.registry.get_sample_value(name, {"cause": cause})


def test_one_tenant_cannot_fill_the_queue_and_a_deadline_frees_its_place(rig):
    with rig.serving(queued_requests=4) as http, ExitStack() as stack:
        with rig.paused():
            for _ in range(3):
                stack.enter_context(rig.posted(n=1, max_tokens=2))
            rig.records(3, "running")
            full = complete(http)
            assert (error_of(full, 503)["code"], full.headers["retry-after"]) == ("queue_full", "1")
            error_of(complete(http, temperature=9), 400)
            ok(http.get("/health"))
            http.headers.update(bearer(rig.other_key))
            error_of(complete(http, deadline_seconds=0.2), 504)
        rig.records(3, "completed")
        ok(complete(http))
        assert [rejections(rig, cause) for cause in ("queue_full", "invalid", "deadline")] == [
            1
        ] * 3
    rig.assert_idle()


def test_a_full_queue_sheds_the_newest_request_of_lower_priority(rig, monkeypatch):
    tenant = rig.run(rig.store.tenants.create(SUPPLIED_ADMIN, "shed", {"requests_per_minute": 4}))
    monkeypatch.setattr(rig, "tenant", tenant)
    monkeypatch.setattr(rig, "key", tenant.api_key)
    with rig.serving(queued_requests=4) as http, ExitStack() as stack:
        with rig.paused():
            posted = []
            for priority in (0, 0, 1):
                short = rig.posted(n=1, max_tokens=2, stream=False, priority=priority)
                posted.append(stack.enter_context(short))
                rig.records(len(posted), "running")
            assert error_of(complete(http), 503)["code"] == "queue_full"
            assert error_of(complete(http, priority=1001), 400)["param"] == "priority"
            posted.append(stack.enter_context(rig.posted(n=1, max_tokens=2, priority=1)))
            shed = posted.pop(1).getresponse()
            assert (shed.status, b"higher priority" in shed.read()) == (503, True)
        assert [each.getresponse().status for each in posted] == [200] * 3
        rig.drain()
        ok(complete(http))  # the one that was shed took nothing from the minute's four
    rig.assert_idle()


def test_slow_uploads_hold_only_their_tenants_share_of_what_has_come(rig):
    large = {"ignored": "x" * 70_000}
    with rig.serving(upload_bytes=400_000) as http, ExitStack() as stack:
        slow = HTTPConnection(*rig.address, timeout=120)
        stack.callback(slow.close)
        slow.request("POST", "/v1/completions", "{", {**bearer(rig.key), "Content-Length": 390_000})
        ok(complete(http, **large))
        slow.send(b" " * 290_000)
        caller = next(iter(rig.gateway.tracker.callers.values()))
        wait_until(lambda: caller.body_bytes > 290_000, "the bytes to arrive")
        assert error_of(complete(http, **large), 503)["code"] == "queue_full"
        ok(complete(http))
        http.headers.update(bearer(rig.other_key))
        ok(complete(http, **large))


def test_the_servers_deadline_caps_a_requests_and_covers_its_upload(rig):
    with rig.serving(deadline_seconds=0.05):
        connection = HTTPConnection(*rig.address, timeout=120)
        headers = {**bearer(rig.key), "Content-Length": 9, "x-deadline-seconds": 999}
        connection.request("POST", "/v1/completions", "{", headers)
        assert b"deadline of 0.05 seconds" in connection.getresponse().read()
        connection.close()


def test_the_queue_counts_choices_too(rig):
    many = {"prompt": [[5]] * 8, "n": 128}
    with rig.serving(queued_requests=16) as http, rig.paused(), rig.posted(**many):
        rig.records(1, "running")
        assert error_of(complete(http, **many, deadline_seconds=100), 503)["code"] == "queue_full"
        http.headers.update(bearer(rig.other_key))
        error_of(complete(http, deadline_seconds=0.1), 504)
    rig.drain()
    rig.assert_idle()


def test_the_queue_counts_text_that_is_held_and_never_tokenised(rig):
    large = {"n": 1, "max_tokens": 1, "ignored": "x" * 40_000}
    with rig.serving(queued_tokens=10_000) as http, rig.paused(), rig.posted(**large):
        rig.records(1, "running")
        assert error_of(complete(http, **large), 503)["code"] == "queue_full"
    rig.drain()
    rig.assert_idle()


@pytest.fixture
def own_tenant(rig, monkeypatch):
    """Makes the rig's tenant a new one, for a test that changes it."""
    name = f"own-{secrets.token_hex(4)}"
    tenant = rig.run(rig.store.tenants.create(SUPPLIED_ADMIN, name, {}))
    monkeypatch.setattr(rig, "tenant", tenant)
    monkeypatch.setattr(rig, "key", tenant.api_key)
    return lambda **config: rig.run(rig.store.tenants.update(SUPPLIED_ADMIN, name, config))


@pytest.mark.parametrize(("before", "after"), [(None, 23), (1000, 23), (23, 300)])
def test_a_changed_budget_holds_for_an_admitted_request(rig, own_tenant, before, after):
    own_tenant(monthly_token_budget=before)
    with rig.serving(), ExitStack() as stack:
        with rig.paused():
            admitted = stack.enter_context(rig.posted(n=1))
            rig.records(1, "running")
            own_tenant(monthly_token_budget=after)
        assert json.load(admitted.getresponse())["usage"]["total_tokens"] == after


@pytest.mark.parametrize(
    ("config", "status"), [({"requests_per_minute": 1}, 429), ({"suspended": True}, 403)]
)
def test_a_slow_upload_meets_the_terms_of_its_admission(rig, own_tenant, config, status):
    body = json.dumps({**GREEDY, "prompt": "Hello"}).encode()
    with rig.serving() as http, closing(HTTPConnection(*rig.address, timeout=120)) as slow:
        headers = {**bearer(rig.key), "Content-Length": len(body)}
        slow.request("POST", "/v1/completions", body[:1], headers)
        wait_until(lambda: rig.gateway.tracker.callers, "the upload to begin")
        own_tenant(**config)
        complete(http)
        slow.send(body[1:])
        assert slow.getresponse().status == status
        error_of(complete(http), status)


def test_deleting_a_tenant_cancels_its_work_and_bills_what_ran(rig, own_tenant):
    with rig.serving() as http, rig.posted(stream=True) as streamed:
        reply = streamed.getresponse()
        first = next(line for line in reply if line.startswith(b"data: "))
        rig.run(rig.store.tenants.delete(SUPPLIED_ADMIN, rig.tenant.name))

        last = events((first + reply.read()).decode())[-1]
        assert last["error"]["message"] == "The tenant was deleted."
        rig.drain()
        assert (
            rig.gateway.telemetry.records.find(rig.tenant.id, reply.headers["x-request-id"]) is None
        )
        error_of(complete(http), 401)
    rig.assert_idle()
    rig.run(rig.ledger.flush())
    (row,) = rig.run(report(rig.ledger, "outcome", tenant_id=rig.tenant.id)).data
    assert (row.outcome, row.computed_tokens) == ("cancelled", 3)
    assert 0 < row.output_tokens < LONG_TOKENS


def test_a_full_usage_buffer_refuses_requests_until_it_is_written(rig, monkeypatch):
    monkeypatch.setattr(rig, "ledger", Ledger(rig.database, most_buffered=2))
    with rig.serving() as http:
        ok(complete(http))
        ok(complete(http))
        for reply in (complete(http), http.get("/health")):
            assert error_of(reply, 503)["code"] == "database_unavailable"
            assert reply.headers["retry-after"] == "1"
        rig.run(rig.ledger.flush())
        ok(complete(http))


def test_other_requests_are_served_while_a_large_reply_is_written(rig, monkeypatch):
    whole, probes = CompletionReply.whole, []

    def probing(*arguments):
        probes.append(httpx.get(f"{rig.url}/live", timeout=30).status_code)
        return whole(*arguments)

    monkeypatch.setattr(CompletionReply, "whole", probing)
    with rig.serving() as http:
        choices = ok(complete(http, n=8, max_tokens=20, logprobs=20))["choices"]
    assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [20] * 8
    assert probes == [200]


def test_usage_and_overhead_add_up_to_what_the_engine_ran(rig, monkeypatch):
    entries = []
    monkeypatch.setattr(rig.ledger, "record", lambda entry, levels: entries.append(entry))
    before = rig.run(rig.worker.stats())
    with rig.serving() as http:
        outgrowing_the_pool = {"n": 8, "max_tokens": 300, "temperature": 1, "ignore_eos": True}
        ok(complete(http, token_ids(30, seed=7), **outgrowing_the_pool))
        for seed in range(6):
            with rig.posted(stream=True, prompt=token_ids(40, seed)) as connection:
                connection.getresponse().read(300 * seed)
        rig.drain()
    after = rig.run(rig.worker.stats())

    assert len(entries) == len({entry.request_id for entry in entries}) == 7
    assert after.preemptions > before.preemptions
    assert after.forward_tokens - before.forward_tokens == sum(
        each.computed_tokens + each.output_tokens + each.overhead_tokens - each.sampled_choices
        for each in entries
    )


@pytest.mark.acceptance
def test_two_hundred_stalled_clients_lose_their_pages_and_quota(rig):
    with rig.serving(keep_alive_seconds=0.05, stall_seconds=0.5) as http, ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(rig.posted(stream=True, logprobs=20, n=1))
        http.headers.update(bearer(rig.other_key))
        assert "error" not in events(complete(http, stream=True).text)[-1]

        def statuses():
            return [
                record.status
                for record in rig.gateway.telemetry.records._by_tenant[rig.tenant.id].values()
            ]

        wait_until(lambda: "running" not in statuses(), "every request to end")
        assert "cancelled" in statuses()
        assert not rig.gateway.tracker._unsettled
        rig.assert_idle()
