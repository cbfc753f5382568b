import ipaddress
import queue
import re

import pytest
from tokenizers import Tokenizer

from kvgrove.engine.speculation.drafts import LONGEST_DRAFT_TOKENS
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
from tests.models.twins import make_twin, save_twin, twin_logits
from tests.serving import PATIENCE_SECONDS, serve, wait_until

PROMPTS = [random_tokens(40) + random_tokens(9, seed) for seed in range(1, 5)]


def test_two_ranks_answer_as_one_until_one_is_killed(tiny_model, tmp_path):
    flags = ("--tensor-parallel-size", 2, "--async-scheduling", "--max-num-batched-tokens", 32)
    flags += ("--host-cache-gb", 0.1)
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
        cache = client.get("/admin/cache", headers=admin).json()
        assert cache["preemptions"] > 0
        assert cache["tiers"]["host"]["restored_tokens"] > 0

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


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("overlap", "first_bias", "temperature"),
    # A draft behind a token in flight needs two right guesses, so there one token is favoured.
    [("--no-async-scheduling", 40, 1), ("--async-scheduling", 47, 2)],
)
def test_two_ranks_resume_a_session_from_snapshots_and_roll_back_drafts(
    tmp_path, overlap, first_bias, temperature
):
    model = make_twin("qwen3.5")
    folder = save_twin(model, tmp_path / "model")
    flags = (*FLAGS[:4], "--tensor-parallel-size", 2, "--enable-speculation", overlap)
    # With three tokens to choose from, a random model repeats itself now and then.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = {tokenizer.decode([each]): each for each in (10, 11, 12)}
    options = {
        "logit_bias": {10: first_bias, 11: 40, 12: 40},
        "temperature": temperature,
        "seed": 1,
    }
    with serve(folder, tmp_path, *flags) as server, client_of(server) as client:
        prompt, least_cached_tokens = PROMPTS[0], 0
        for _ in range(3):
            request = body(prompt, 60, logprobs=0, **options)
            reply = client.post("/v1/completions", json=request, headers={"x-session-id": "s"})
            assert reply.status_code == 200, reply.text
            [choice], usage = reply.json()["choices"], reply.json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= least_cached_tokens
            output = [ids[text] for text in choice["logprobs"]["tokens"]]
            whole = prompt + output
            rows = twin_logits(model, whole[:-1])[len(prompt) - 1 :].log_softmax(1)
            expected = rows[range(60), output].tolist()
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)
            prompt, least_cached_tokens = [*whole, 7], len(whole) - 1 - LONGEST_DRAFT_TOKENS
        admin = {"Authorization": f"Bearer {server.admin_key}"}
        metrics = client.get("/metrics", headers=admin).text
        counts = dict(re.findall(r"spec_decode_num_(\w+)_tokens_total\S* (\S+)$", metrics, re.M))
        assert float(counts["draft"]) > float(counts["accepted"]) > 0
        assert client.delete("/v1/sessions/s").is_success
        reply = client.post("/v1/completions", json=body(prompt, 1))
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
