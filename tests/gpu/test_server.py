"""`kvgrove serve` over HTTP on the triton kernels, with its tiers on, as it is by default."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from tests.gpu.trial import LONG, OUTPUT_TOKENS, Trial, generate, random_prompt
from tests.kernels.backends import DEVICE, ON_GPU
from tests.tiny import make_model

pytestmark = LONG

PROMPT_TOKENS, STREAMS = (2048, 12) if ON_GPU else (256, 2)
# Float32 and little KV, so that restoring is much quicker than computing and is always chosen.
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1}
if ON_GPU:
    SHAPE = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128}
    SHAPE |= {"hidden_size": 1024, "intermediate_size": 32768, "num_hidden_layers": 3}
SCHEMA = {
    "type": "object",
    "properties": {"sky": {"enum": ["clear", "grey"]}},
    "required": ["sky"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, **SHAPE)


class Client:
    """One tenant of a running server."""

    def __init__(self, server, key, model):
        self._server, self._key, self._model = server, key, str(model)

    def post(self, path, **body):
        import httpx

        reply = httpx.post(
            f"{self._server.url}/v1/{path}",
            headers={"Authorization": f"Bearer {self._key}"},
            json={"model": self._model, **body},
            timeout=120,
        )
        assert reply.status_code == 200, f"{reply.text}\n{self._server.log()}"
        return reply

    def complete(self, prompt):
        """The log-probability of each greedy token, and the tokens that were cached."""
        options = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body = self.post("completions", prompt=prompt, **options).json()
        cached_tokens = body["usage"]["prompt_tokens_details"]["cached_tokens"]
        return body["choices"][0]["logprobs"]["token_logprobs"], cached_tokens

    def stream_json(self, seed):
        reply = self.post(
            "chat/completions",
            messages=[{"role": "user", "content": f"What is the weather like? {seed}"}],
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
            stream=True,
            seed=seed,
            top_p=0.9,
            frequency_penalty=0.5,
            max_tokens=200,
        )
        events = [json.loads(line[6:]) for line in reply.text.splitlines() if line[:7] == "data: {"]
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        return json.loads("".join(delta.get("content") or "" for delta in deltas))


@contextmanager
def gpu_server(folder, tmp_path):
    from tests.serving import serve

    flags = ["--device", DEVICE, "--kernels", "triton", "--dtype", "float32"]
    flags += ["--kv-cache-tokens", PROMPT_TOKENS * 3 // 2, "--max-num-seqs", 8]
    flags += ["--max-num-batched-tokens", 512, "--gpu-memory-utilization", 1]
    with serve(folder, tmp_path, *flags, "--host-cache-gb", 0.25, "--disk-cache-gb", 1) as server:
        yield server


def restored_tokens(server, tier):
    with server.admin_client() as admin:
        return admin.get("cache").raise_for_status().json()["tiers"][tier]["restored_tokens"]


def test_tenants_get_the_references_reply_from_the_pool_and_each_tier(folder, tmp_path):
    prompt = random_prompt(10, PROMPT_TOKENS)
    (reply,) = generate(Trial(folder, "float32").start(kernels="reference"), [prompt])
    expected = pytest.approx([max(top.values()) for top in reply.logprobs], abs=2e-3)

    with gpu_server(folder, tmp_path) as server:
        key = server.new_tenant("acme", persist_cache=True)
        acme, other = Client(server, key, folder), Client(server, server.new_tenant(), folder)
        assert acme.complete(prompt) == (expected, 0)
        assert acme.complete(prompt) == (expected, PROMPT_TOKENS - 1)
        assert other.complete(prompt) == (expected, 0)
        other.complete(random_prompt(11, PROMPT_TOKENS))

        logprobs, cached_tokens = acme.complete(prompt)
        assert logprobs == expected
        assert cached_tokens > 0.9 * PROMPT_TOKENS
        assert restored_tokens(server, "host") > 0
        with ThreadPoolExecutor(STREAMS) as threads:
            for answer in threads.map(other.stream_json, range(STREAMS)):
                assert answer in ({"sky": "clear"}, {"sky": "grey"})

    with gpu_server(folder, tmp_path) as server:
        logprobs, cached_tokens = Client(server, key, folder).complete(prompt)
        assert logprobs == expected
        assert cached_tokens > 0.9 * PROMPT_TOKENS
        assert restored_tokens(server, "disk") > 0
