"""A real server with a prefill replica, whose workers run beside it or on Ray."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.acceptance.test_replicas import FLAGS, clients, wait_for
from tests.cluster.hosting import LocalWorkers
from tests.cluster.parallel import body
from tests.engine.driving import Driver
from tests.scraping import forward_tokens, scrape, usage_rows
from tests.serving import PATIENCE_SECONDS, launch, serve, wait_until

pytestmark = pytest.mark.acceptance

SPLIT = ("--replicas", 2, "--prefill-replicas", 1, "--min-remote-prefill-tokens", 64)
PROMPT_TOKENS = 1500  # several steps, and several pieces


def prompt(first):
    return [first, *(3 + index * 7 % 300 for index in range(PROMPT_TOKENS - 1))]


def ask(tenant, first):
    reply = tenant.post("/v1/completions", json=body(prompt(first), 6))
    assert reply.status_code == 200, reply.text
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    return reply.json()["choices"][0]["text"]


def pieces(processes):
    """The files of KV that these processes or their parents have open."""
    names = []
    for pid in {pid for each in processes for pid in (each.pid, each.ppid())}:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.append(os.readlink(link))
    return [name for name in names if name.startswith("/memfd:kvgrove-") and len(name) > 50]


def check_serving(tiny_model, server, workers):
    reference = Driver(tiny_model, device="cpu", dtype="float32")

    def expected(first):
        return reference.one(prompt(first), max_tokens=6, ignore_eos=True).text

    with clients(server) as (admin, tenant), ThreadPoolExecutor(3) as threads:
        texts = list(threads.map(lambda first: ask(tenant, first), range(10, 13)))
        assert [text.strip() for text in texts] == [expected(n).strip() for n in range(10, 13)]
        metrics = scrape(admin)
        assert metrics["remote_prefills_total", "completed"] == 3
        assert metrics[("remote_prefill_moved_tokens_total",)] == 3 * (PROMPT_TOKENS - 1)
        rows = wait_until(lambda: len(rows := usage_rows(admin)) == 3 and rows, "the usage")
        assert {row["computed_tokens"] for row in rows} == {PROMPT_TOKENS}
        ran = sum(map(forward_tokens, rows))
        wait_until(lambda: scrape(admin)[("forward_tokens_total",)] == ran, "the counters")
        wait_until(lambda: admin.get("/admin/cache").json()["held_tokens"] == 0, "free pages")
        wait_until(lambda: not pieces(workers.processes(server)), "the pieces to be closed")

        admin.post("/admin/replicas/shared-1/restart").raise_for_status()
        assert ask(tenant, 20).strip() == expected(20).strip()
        wait_for(admin, "shared-1", 1)
        before = scrape(admin)["remote_prefills_total", "completed"]
        assert ask(tenant, 21).strip() == expected(21).strip()
        assert scrape(admin)["remote_prefills_total", "completed"] == before + 1


def test_replies_and_usage_are_those_of_one_replica(tiny_model, tmp_path, workers):
    with serve(tiny_model, tmp_path, *FLAGS, *SPLIT, *workers.flags) as server:
        check_serving(tiny_model, server, workers)


def test_each_rank_gets_its_part_of_a_page(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, *FLAGS, *SPLIT, "--tensor-parallel-size", 2) as server:
        check_serving(tiny_model, server, LocalWorkers(tmp_path))


def test_a_request_outlasts_a_prefill_worker_that_hangs(tiny_model, tmp_path):
    flags = (*FLAGS, *SPLIT, "--hang-seconds", 5)
    with serve(tiny_model, tmp_path, *flags) as server, clients(server) as (admin, tenant):
        LocalWorkers(tmp_path).processes(server)[1].suspend()
        ask(tenant, 10)
        wait_for(admin, "shared-1", 1)
        assert scrape(admin)["remote_prefills_total", "completed"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--prefill-replicas", 1), "leaves none to decode"),
        (("--replicas", 2, "--min-remote-prefill-tokens", 64), "without --prefill-replicas"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, flags, message):
    with launch(tmp_path, tmp_path, *flags) as server:
        assert server.process.wait(PATIENCE_SECONDS) == 1
    assert message in server.log()
