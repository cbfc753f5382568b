"""Rounds of faults under load: no wrong output, hung client, leaked page or double charge."""

import csv
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from random import Random

import httpx
import pytest

from tests.acceptance.chaos import Gateway, damage, filled, patiently, small_disk
from tests.api.calls import GREEDY, bearer, ok, token_ids
from tests.cluster.parallel import wait_until_ended
from tests.serving import PATIENCE_SECONDS

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]

ROUNDS = int(os.environ.get("KVGROVE_TEST_ROUNDS", 100))
# How many of 100 rounds have each. Those that start processes cost the most.
FAULTS = {
    "killed worker": 20,
    "stopped worker": 10,
    "killed gateway": 5,
    "database restart": 15,
    "full disk": 25,
    "damaged entries": 25,
}
TENANTS = {
    "first": {"persist_cache": True},
    "second": {"persist_cache": True},
    "forgetful": {},
    "dedicated": {"persist_cache": True, "isolation": "dedicated"},
}
CLIENTS, BUDGET_TOKENS, WORKERS = 12, 10**8, 3
SHORT_TOKENS, LONG_TOKENS = 24, 256


@dataclass(frozen=True)
class Question:
    tenant: str
    prompt: list[int]
    output_tokens: int
    answer: str


@dataclass
class Reply:
    question: Question
    gateway: Gateway
    streamed: bool
    id: str = ""
    text: str = ""
    usage: dict | None = None
    error: str = ""  # the error's code, or "connection"
    may_be_unbilled: bool = False


class Trial:
    def __init__(self, gateways, postgres, disk, threads):
        self.gateways, self.postgres, self.disk, self.threads = gateways, postgres, disk, threads
        self.rng, self.replies, self.bites, self.round = Random(8), [], Counter(), 0
        self.keys = {
            name: gateways[0].server.new_tenant(name, monthly_token_budget=BUDGET_TOKENS, **fields)
            for name, fields in {**TENANTS, "oracle": {}}.items()
        }
        for gateway in gateways:
            gateway.wait_until_serving(WORKERS)
        names = list(TENANTS)
        self.short = [self.question(names[n % 4], n, SHORT_TOKENS) for n in range(CLIENTS)]
        self.long = [self.question(names[n], CLIENTS + n, LONG_TOKENS) for n in range(4)]
        assert len({each.answer for each in self.short}) == CLIENTS

    def question(self, tenant, code_word, most_tokens):
        """All prompts begin and end alike. The uncached answer stops before any near tie."""
        prompt = token_ids(70, "start") + token_ids(100, code_word) + token_ids(10, "end")
        body = {**GREEDY, "prompt": prompt, "cache_store": False, "logprobs": 2}

        def ask(tokens):
            options = {
                "json": body | {"max_tokens": tokens},
                "headers": bearer(self.keys["oracle"]),
            }
            reply = ok(self.gateways[0].http.post("/v1/completions", **options))
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            return reply["choices"][0]

        tops = [list(each.values()) for each in ask(most_tokens)["logprobs"]["top_logprobs"]]
        ties = [n for n, top in enumerate(tops) if len(top) > 1 and abs(top[0] - top[1]) < 1e-4]
        tokens = min(ties, default=most_tokens)
        return Question(tenant, prompt, tokens, ask(tokens)["text"])

    def send(self, question, gateway, streamed, salt, session="", on_token=lambda: None):
        self.replies.append(reply := Reply(question, gateway, streamed))
        body = {**GREEDY, "prompt": question.prompt, "max_tokens": question.output_tokens}
        body |= {"cache_salt": salt, "stream": streamed, "stream_options": {"include_usage": True}}
        headers = bearer(self.keys[question.tenant]) | (
            {"x-session-id": session} if session else {}
        )
        try:
            with gateway.http.stream("POST", "/v1/completions", json=body, headers=headers) as got:
                reply.id = got.headers["x-request-id"]
                for line in got.iter_lines():
                    if (data := line.removeprefix("data: ")).startswith("{"):
                        event = json.loads(data)
                        reply.text += "".join(each["text"] for each in event.get("choices", ()))
                        reply.usage = event.get("usage") or reply.usage
                        reply.error = event["error"]["code"] if "error" in event else reply.error
                        on_token()
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            reply.error = "connection"
        return reply

    def load(self, target, strike=lambda: None, long=None, salt=""):
        """Every client asks. `strike` comes at the first token of a long stream at the target."""
        rng, start, strikes = self.rng, self.threads.submit, [strike]
        long, session = long or rng.choice(self.long), f"round-{self.round}"
        asked = [
            start(self.send, long, target, False, "", session),
            start(self.send, long, target, True, "", session, lambda: strikes and strikes.pop()()),
        ]
        for question in self.short:
            # An old salt finds what is left of earlier rounds, and a new one makes new entries.
            own_salt = salt or rng.choice(["", "", session])
            gateway = rng.choice([target, *self.gateways])
            asked.append(start(self.send, question, gateway, rng.random() < 0.5, own_salt))
        replies = [each.result(PATIENCE_SECONDS) for each in asked]
        assert not strikes
        return replies

    def play(self, fault):
        """One round. Each fault's method returns whether it was seen to bite."""
        self.round += 1
        first, target = len(self.replies), self.rng.choice(self.gateways)
        before = self.restarts()
        self.bites[fault] += bool(getattr(self, fault.replace(" ", "_"))(target))
        for gateway in self.gateways:
            gateway.wait_until_serving(WORKERS)
            patiently(lambda: is_idle(gateway.get("/admin/cache")), "idle pools")  # noqa: B023
        has_lost_worker = self.restarts() != before
        for reply in self.replies[first:]:
            where = f"round {self.round}, {fault}: {reply}"
            if not reply.error:
                assert reply.text == reply.question.answer, where
                assert reply.usage["completion_tokens"] == reply.question.output_tokens, where
                continue
            assert reply.question.answer.startswith(reply.text), where
            if reply.error == "connection":
                assert (fault, reply.gateway) == ("killed gateway", target), where
            else:
                assert (reply.error, reply.streamed) == ("engine_failed", True), where
                assert has_lost_worker, where

    def restarts(self):
        return [[each["restarts"] for each in g.replicas().values()] for g in self.gateways]

    def killed_worker(self, target, signal="kill", cause="SIGKILL"):
        long = self.rng.choice(self.long)
        scout = self.send(
            self.short[self.long.index(long)], target, False, "", f"round-{self.round}"
        )
        headers = bearer(self.keys[long.tenant])
        name = ok(target.http.get(f"/v1/requests/{scout.id}", headers=headers))["replica"]
        worker, restarts = target.workers()[name], target.replicas()[name]["restarts"]
        replies = self.load(target, getattr(worker, signal), long)
        patiently(lambda: target.replicas()[name]["restarts"] > restarts, "a new worker")
        assert cause in target.replicas()[name]["error"]
        wait_until_ended([worker])
        return any(each.error for each in replies)

    def stopped_worker(self, target):
        return self.killed_worker(target, "suspend", "no sign of life")

    def killed_gateway(self, target):
        wait_until_billed(target)
        workers = list(target.workers().values())
        replies = self.load(target, target.server.process.kill)
        (other,) = (each for each in self.gateways if each is not target)
        for reply in replies:
            reply.may_be_unbilled = reply.gateway is target
            if reply.error:
                self.send(reply.question, other, reply.streamed, "")
        wait_until_ended(workers)
        target.start()
        return any(each.error for each in replies)

    def database_restart(self, target):
        try:
            self.load(target, self.postgres.stop)
            status = target.http.get("/admin/usage").status_code
        finally:
            self.postgres.start()
        return status == 503

    def full_disk(self, target):
        before = disk_report(target)["dropped_tokens"]
        with filled(self.disk, target.workers().values()):
            self.load(target, salt=f"full-{self.round}")
            return disk_report(target)["dropped_tokens"] > before

    def damaged_entries(self, target):
        before = disk_report(target)["damaged_tokens"]
        damage(target.entries(), Random(self.round))
        self.load(target)
        return disk_report(target)["damaged_tokens"] > before

    def check_bills(self, database_url):
        for gateway in self.gateways:
            wait_until_billed(gateway)
        query = "SELECT * FROM usage_requests"
        rows = list(
            csv.DictReader(
                self.postgres.run("psql", "-X", "--csv", "-c", query, database_url).splitlines()
            )
        )
        by_id = {row["request_id"]: row for row in rows}
        assert len(by_id) == len(rows)
        for reply in self.replies:
            if (row := by_id.pop(reply.id, None)) is None:
                assert reply.may_be_unbilled, reply
                continue
            cached, computed, output = (
                int(row[f"{n}_tokens"]) for n in ("cached", "computed", "output")
            )
            needed = len(reply.question.prompt), reply.question.output_tokens
            assert cached + computed <= needed[0], (reply, row)
            assert output <= needed[1], (reply, row)
            if not reply.error:
                assert (cached + computed, output) == needed, (reply, row)
                assert cached == reply.usage["prompt_tokens_details"]["cached_tokens"]
        # A gateway may die between writing a row and sending the reply that has its id.
        unknown = [row for row in by_id.values() if row["tenant_name"] != "oracle"]
        assert len(unknown) <= sum(not reply.id for reply in self.replies)

        for name in TENANTS:
            own = [row for row in rows if row["tenant_name"] == name]
            left = BUDGET_TOKENS - sum(int(row["quota_tokens"]) for row in own)
            expected = len(own), sum(int(row["output_tokens"]) for row in own), left
            for gateway in self.gateways:
                patiently(lambda: self.totals(gateway, name) == expected, f"{name}'s totals")  # noqa: B023

    def totals(self, gateway, tenant):
        usage = ok(gateway.http.get("/v1/usage", headers=bearer(self.keys[tenant])))
        left = usage["limits"]["tenant"]["monthly_token_budget"]["remaining"]
        return usage["total"]["requests"], usage["total"]["output_tokens"], left


def is_idle(pool):
    cached_tokens = sum(each["cached_tokens"] for each in pool["tenants"].values())
    return (
        not pool["held_tokens"] and pool["free_tokens"] + cached_tokens == pool["capacity_tokens"]
    )


def disk_report(gateway):
    return gateway.get("/admin/cache")["tiers"]["disk"]


def wait_until_billed(gateway):
    written = "kvgrove_usage_backlog_requests 0.0"
    patiently(lambda: written in gateway.http.get("/metrics").text, "usage to be written")


def test_rounds_of_faults_under_load(tiny_model, postgres, tmp_path, capsys):
    url = postgres.new_database()
    faults = [
        name for name, share in FAULTS.items() for _ in range(round(share * ROUNDS / 100) or 1)
    ]
    Random(8).shuffle(faults)
    with ExitStack() as stack:
        disk = stack.enter_context(small_disk(tmp_path / "disk"))
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS + 2))
        gateways = [Gateway(tiny_model, url, tmp_path / name, disk / name) for name in "ab"]
        for gateway in gateways:
            stack.callback(gateway.stop)
        list(threads.map(Gateway.start, gateways))
        trial = Trial(gateways, postgres, disk, threads)
        for gateway in gateways:
            trial.load(gateway)
        for fault in faults:
            trial.play(fault)
        trial.check_bills(url)

        restored_tokens = sum(disk_report(each)["restored_tokens"] for each in gateways)
        ok(gateways[0].http.delete("/admin/cache"))
        for gateway in gateways:
            pool = gateway.get("/admin/cache")
            assert pool["free_tokens"] == pool["capacity_tokens"] == WORKERS * 1024
            assert "Traceback" not in gateway.logs()
        with capsys.disabled():
            print(f"\n{len(faults)} rounds, {len(trial.replies)} requests, ended by", end=" ")
            print(dict(Counter(each.error or "their answer" for each in trial.replies)))
            print({name: f"bit in {trial.bites[name]} of {faults.count(name)}" for name in FAULTS})
            if not disk.is_mount():
                print("NOT CHECKED: a really full disk. A limit on file sizes stood in for it.")
    assert restored_tokens
    assert all(trial.bites[name] for name in FAULTS)


def test_a_tenant_that_moves_leaves_no_entries_behind(tiny_model, postgres, tmp_path):
    gateway = Gateway(tiny_model, postgres.new_database(), tmp_path / "a", tmp_path / "cache")

    def ask(seed):
        body = {**GREEDY, "prompt": token_ids(200, seed)}
        reply = ok(gateway.http.post("/v1/completions", json=body, headers=bearer(key)))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    def move(isolation):
        ok(gateway.http.patch("/admin/tenants/acme", json={"isolation": isolation}))

    with ExitStack() as stack:
        stack.callback(gateway.stop)
        gateway.start()
        key = gateway.server.new_tenant("acme", persist_cache=True)
        cold = [ask(0), ask(1)]
        patiently(lambda: gateway.entries("shared-0") and gateway.entries("shared-1"), "entries")

        gateway.workers()["shared-1"].kill()  # so it does not hear of the move
        move("dedicated")
        assert ask(0) == cold[0]
        patiently(lambda: gateway.entries("dedicated-*"), "the dedicated worker's entries")
        patiently(lambda: not gateway.entries("shared-*"), "the shared entries to go")

        (own,) = (each for name, each in gateway.workers().items() if "dedicated" in name)
        own.suspend()  # so it cannot erase its own
        move("shared")
        patiently(lambda: not list(gateway.cache.glob("dedicated-*")), "its folder to go")
        assert [ask(0), ask(1)] == cold
    assert "Traceback" not in gateway.logs()
