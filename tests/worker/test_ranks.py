import ipaddress
import queue

import pytest

from kvgrove.protocol import EngineSettings
from kvgrove.worker.tensor_parallel import Followers
from tests.cluster.parallel import (
    FLAGS,
    assert_answers_as,
    body,
    client_of,
    paused,
    ranks_of,
    wait_until_ended,
)
from tests.engine.driving import Driver
from tests.models.running import random_tokens
from tests.serving import PATIENCE_SECONDS, serve, wait_until

PROMPTS = [random_tokens(40) + random_tokens(9, seed) for seed in range(1, 5)]


def test_two_ranks_answer_as_one_until_one_is_killed(tiny_model, tmp_path):
    flags = ("--tensor-parallel-size", 2, "--async-scheduling", "--max-num-batched-tokens", 32)
    driver = Driver(tiny_model)
    with serve(tiny_model, tmp_path, *FLAGS, *flags) as server, client_of(server) as client:
        leader, follower = ranks_of(server, 2)
        addresses = [
            each.laddr.ip for rank in (leader, follower) for each in rank.net_connections()
        ]
        assert addresses
        assert all(ipaddress.ip_address(each).is_loopback for each in addresses)

        assert_answers_as(driver, client, PROMPTS[:1], 8)
        usage = assert_answers_as(driver, client, PROMPTS[1:2], 8)
        assert usage["prompt_tokens_details"]["cached_tokens"] == 40  # it ends inside a page

        assert_answers_as(driver, client, PROMPTS, 40)
        admin = {"Authorization": f"Bearer {server.admin_key}"}
        assert client.get("/admin/cache", headers=admin).json()["preemptions"] > 0

        long = body(PROMPTS[2], 100, stream=True)
        with paused(follower):
            with client.stream("POST", "/v1/completions", json=long) as reply:
                record = f"/v1/requests/{reply.headers['x-request-id']}"
            client.get("/live")  # the gateway has seen the hang-up before it answers this
        wait_until(lambda: "cancelled" in client.get(record).text, "the cancel")
        with client.stream("POST", "/v1/completions", json=long) as reply:
            next(reply.iter_lines())
        assert_answers_as(driver, client, PROMPTS[2:], 8)

        follower.kill()
        server.wait_for_log(r"Replica shared-0: Tensor-parallel rank 1 was killed \(SIGKILL\)")
        wait_until_ended([leader])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("from kvgrove.errors import *; raise StartError('No room.')", "could not start. No room."),
        ("import os; os.kill(os.getpid(), 9)", "was killed (SIGKILL)"),
        ("raise ImportError('a broken install')", "exited with status 1"),
    ],
)
def test_a_follower_that_ends_while_loading_is_named(tmp_path, monkeypatch, program, message):
    (tmp_path / "torch.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    failures = queue.SimpleQueue()
    Followers(failures.put).start(EngineSettings(model_folder="", tensor_parallel_size=2))
    assert failures.get(timeout=PATIENCE_SECONDS).startswith(f"Tensor-parallel rank 1 {message}")
