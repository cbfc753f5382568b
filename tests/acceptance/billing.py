"""Clients that note what they receive, and the comparison of that with what was billed."""

import json
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx

from tests.api.calls import GREEDY, bearer, ok, token_ids
from tests.serving import PATIENCE_SECONDS

PROMPT_TOKENS = 40
# Logprobs count what a client receives only if each token is whole text, as this letter is.
ONE_LETTER = {"67": 100}


@dataclass(frozen=True)
class Payer:
    """Who a request is billed to. A budget is its tenant's, its key's or its end user's."""

    tenant: str
    api_key: str
    budget: int | None = None


@dataclass
class Call:
    payer: Payer
    request_id: str
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # (time, output tokens)
    is_complete: bool = False  # the client has its final usage
    ended_at: float = 0.0

    @property
    def output_tokens(self):
        return sum(tokens for _, tokens in self.arrivals)

    def tokens_before(self, moment):
        return sum(tokens for arrived, tokens in self.arrivals if arrived < moment)


class Traffic:
    """Threads that send completions to any of `urls`, for any of `payers`. Both may change."""

    def __init__(self, urls, payers):
        self.urls = urls
        self.payers = payers
        self.calls = []
        self.refusals = Counter()  # by status and code
        self._stopping = threading.Event()

    @contextmanager
    def running(self, clients):
        threads = [threading.Thread(target=self._send, args=(seed,)) for seed in range(clients)]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            self._stopping.set()
            for thread in threads:
                thread.join()

    def _send(self, seed):
        rng = random.Random(seed)
        with httpx.Client(timeout=PATIENCE_SECONDS) as http:
            while not self._stopping.wait(0.1):
                url, payer = rng.choice(self.urls), rng.choice(self.payers)
                streams = rng.random() < 0.8
                body = {
                    **GREEDY,
                    "prompt": token_ids(PROMPT_TOKENS, rng.randrange(50)),
                    "max_tokens": rng.choice([5, 30, 100, 400]) if streams else 20,
                    "ignore_eos": True,
                    "user": "end-user",
                }
                if streams:
                    body |= {"stream": True, "logprobs": 0, "logit_bias": ONE_LETTER}
                    body["stream_options"] = {"include_usage": True}
                options = {"json": body, "headers": bearer(payer.api_key)}
                with (
                    suppress(httpx.TransportError),
                    http.stream("POST", f"{url}/v1/completions", **options) as reply,
                ):
                    self._read(payer, reply, streams)

    def _read(self, payer, reply, streams):
        if reply.status_code != 200:
            self.refusals[reply.status_code, json.loads(reply.read())["error"]["code"]] += 1
            return
        call = Call(payer, reply.headers["x-request-id"])
        self.calls.append(call)
        try:
            if streams:
                _read_stream(call, reply)
            else:
                tokens = json.loads(reply.read())["usage"]["completion_tokens"]
                call.arrivals.append((time.monotonic(), tokens))
                call.is_complete = True
        finally:
            call.ended_at = time.monotonic()


def _read_stream(call, reply):
    for line in reply.iter_lines():
        if not line.startswith("data: {"):
            continue
        event = json.loads(line[6:])
        for choice in event.get("choices", ()):
            if choice["logprobs"] and choice["logprobs"]["tokens"]:
                call.arrivals.append((time.monotonic(), len(choice["logprobs"]["tokens"])))
        if event.get("usage"):
            call.is_complete = True


def usage_rows(admin):
    rows, query = [], {"limit": 1000}
    while True:
        page = ok(admin.get("/admin/usage/requests", params=query))
        rows += page["data"]
        if not page["has_more"]:
            return rows
        query["cursor"] = page["next_cursor"]


def billed_tokens(row):
    return row["cached_tokens"] + row["computed_tokens"] + row["output_tokens"]


def assert_billed_as_received(calls, rows):
    """Exactly for a reply that was completed, and to within its last second for a broken one."""
    by_id = {row["request_id"]: row for row in rows}
    assert len(by_id) == len(rows), "a request was billed twice"
    tokens_a_second = max(
        call.output_tokens - call.tokens_before(call.ended_at - 1) for call in calls
    )
    for call in calls:
        row = by_id.pop(call.request_id, None)
        if call.is_complete:
            assert row, f"a complete reply was not billed: {call}"
            assert billed_tokens(row) == PROMPT_TOKENS + call.output_tokens, (call, row)
            continue
        billed = row["output_tokens"] if row else 0
        assert billed >= call.tokens_before(call.ended_at - 1), (call, row)
        assert billed <= call.output_tokens + tokens_a_second, (call, row)
        if billed:
            assert billed_tokens(row) == PROMPT_TOKENS + billed, (call, row)
    # The rest are requests whose gateway died before their clients had a header.
    assert all(row["output_tokens"] <= tokens_a_second for row in by_id.values()), by_id


def assert_no_budget_is_passed(calls, rows):
    """Neither by what was billed nor by what was received before a broken stream's last second.

    Returns each budget's spent share.
    """
    billed, received = Counter(), Counter()
    for row in rows:
        billed[row["tenant_name"]] += billed_tokens(row)
    for call in calls:
        tokens = call.output_tokens if call.is_complete else call.tokens_before(call.ended_at - 1)
        if tokens:
            received[call.payer.tenant] += PROMPT_TOKENS + tokens
    budgets = {call.payer.tenant: call.payer.budget for call in calls if call.payer.budget}
    for tenant, budget in budgets.items():
        assert billed[tenant] <= budget, tenant
        assert received[tenant] <= budget, tenant
    return [billed[tenant] / budget for tenant, budget in budgets.items()]
