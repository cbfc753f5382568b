"""A server of several ranks, and what one rank would have answered."""

from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.serving import PATIENCE_SECONDS, wait_until

FLAGS = ("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", 160)


def ranks_of(server, size):
    """The processes, in the order of their ranks, once all have started."""

    def found():
        for leader in psutil.Process(server.process.pid).children():
            followers = [p for p in leader.children() if "kvgrove.worker.follower" in p.cmdline()]
            if len(followers) == size - 1:
                return [leader, *sorted(followers, key=lambda p: (p.create_time(), p.pid))]
        return None

    return wait_until(found, "the ranks")


def wait_until_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, processes)), "the ranks to exit")


@contextmanager
def paused(process):
    """No step can end while one rank is paused."""
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def client_of(server):
    headers = {"Authorization": f"Bearer {server.new_tenant()}"}
    return httpx.Client(base_url=server.url, headers=headers, timeout=PATIENCE_SECONDS)


def body(prompt, max_tokens, **more):
    greedy = {"model": "tiny", "temperature": 0, "ignore_eos": True}
    return greedy | {"prompt": prompt, "max_tokens": max_tokens, **more}


def assert_answers_as(driver, client, prompts, max_tokens):
    """Returns the usage."""
    reply = client.post("/v1/completions", json=body(prompts, max_tokens, logprobs=0))
    assert reply.status_code == 200, reply.text
    expected = driver.batch(prompts, max_tokens=max_tokens, ignore_eos=True, top_logprobs=2)
    for choice, alone in zip(reply.json()["choices"], expected, strict=True):
        gaps = [each.top[0].logprob - each.top[1].logprob for each in alone.logprobs]
        assert min(gaps) > 1e-4, "a near tie may fork on another machine: choose another prompt"
        assert choice["text"] == alone.text
        logprobs = [each.chosen.logprob for each in alone.logprobs]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)
    return reply.json()["usage"]


def assert_fails_naming(server, words):
    assert server.process.wait(PATIENCE_SECONDS) == 1
    assert f"Error: {words}" in server.log()
    assert "Traceback" not in server.log()
