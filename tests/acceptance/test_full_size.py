"""gpt-oss-20b's full shape, with random MXFP4 weights, through a real server.

It needs 14 GB of disk and 16 GB of memory.
"""

import json
import shutil
import time

import httpx
import psutil
import pytest
import torch
from safetensors.torch import save_file

from kvgrove.models.config import read_config
from tests.api.calls import bearer
from tests.serving import PATIENCE_SECONDS, serve
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, save_tokenizer

pytestmark = pytest.mark.acceptance

LAYERS, EXPERTS, HIDDEN = 24, 32, 2880
POOL_TOKENS = 4096
POOL_BYTES = POOL_TOKENS * LAYERS // 2 * 2 * 8 * 64 * 2  # half the layers have full attention
CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": LAYERS,
    "num_local_experts": EXPERTS,
    "eos_token_id": EOS_TOKEN_ID,
    "quantization_config": {"quant_method": "mxfp4"},
}


def normal(*shape, std):
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=std)


def layer_weights():
    weights = {"self_attn.sinks": normal(64, std=1)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"{name}.weight"] = 1 + normal(HIDDEN, std=0.1)
    for name, outputs, inputs in [
        ("self_attn.q_proj", 4096, HIDDEN),
        ("self_attn.k_proj", 512, HIDDEN),
        ("self_attn.v_proj", 512, HIDDEN),
        ("self_attn.o_proj", HIDDEN, 4096),
        ("mlp.router", EXPERTS, HIDDEN),
    ]:
        weights[f"{name}.weight"] = normal(outputs, inputs, std=inputs**-0.5)
        weights[f"{name}.bias"] = normal(outputs, std=0.02)
    for name, outputs in (("gate_up_proj", 2 * HIDDEN), ("down_proj", HIDDEN)):
        shape = (EXPERTS, outputs, HIDDEN // 32)
        words = torch.empty((*shape, 2), dtype=torch.int64).random_(-(2**63), None)
        weights[f"mlp.experts.{name}_blocks"] = words.view(torch.uint8)
        weights[f"mlp.experts.{name}_scales"] = torch.randint(118, 121, shape, dtype=torch.uint8)
        weights[f"mlp.experts.{name}_bias"] = normal(EXPERTS, outputs, std=0.02)
    return weights


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_tokenizer(folder, VOCAB_SIZE)
    torch.manual_seed(0)
    table, layer = normal(read_config(folder).vocab_size, HIDDEN, std=1), layer_weights()
    shards = [
        {"model.embed_tokens.weight": table, "model.norm.weight": normal(HIDDEN, std=0.02)},
        {"lm_head.weight": table},
        *(
            {f"model.layers.{i}.{name}": each for name, each in layer.items()}
            for i in range(LAYERS)
        ),
    ]
    files = {}
    for index, shard in enumerate(shards):
        save_file(shard, folder / f"part-{index}.safetensors")
        files |= dict.fromkeys(shard, f"part-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    del table, layer, shards, shard
    yield folder
    shutil.rmtree(folder)


def stream(server, prompt_tokens, output_tokens):
    """The log-probabilities that were streamed, and the request's record."""
    body = {
        "model": "full",
        "prompt": torch.randint(201_088, (prompt_tokens,)).tolist(),
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "logprobs": 0,
        "stream": True,
    }
    options = {"headers": bearer(server.new_tenant()), "timeout": PATIENCE_SECONDS}
    with httpx.Client(base_url=server.url, **options) as client:
        with client.stream("POST", "/v1/completions", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            lines = [line for line in reply.iter_lines() if line.startswith("data: {")]
        record = client.get(f"/v1/requests/{reply.headers['x-request-id']}").json()
    chunks = [json.loads(line[6:])["choices"][0]["logprobs"] or {} for line in lines]
    return [each for chunk in chunks for each in chunk.get("token_logprobs", ())], record


def test_it_starts_within_its_packed_size_and_streams_on_the_native_kernels(folder, tmp_path):
    packed_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    flags = ("--served-model-name", "full", "--device", "cpu", "--kv-cache-tokens", POOL_TOKENS)
    flags += ("--no-enable-speculation",)
    began = time.monotonic()
    with serve(folder, tmp_path, *flags) as server:
        start_seconds = time.monotonic() - began
        assert "cpu (" in server.log()
        stream(server, 16, 1)  # the first step makes its scratch memory
        logprobs, record = stream(server, 512, 33)
        gateway = psutil.Process(server.process.pid)
        processes = [gateway, *gateway.children(recursive=True)]
        resident_bytes = sum(each.memory_info().rss for each in processes)
    beyond_mb = (resident_bytes - packed_bytes - POOL_BYTES) / 1e6
    timings = record["timings"]
    print(
        f"Ready in {start_seconds:.0f} s. Weights {packed_bytes / 1e9:.2f} GB; resident beyond "
        f"weights and pool {beyond_mb:.0f} MB. Prefill {512_000 / timings['prefill_ms']:.0f} "
        f"tokens/s, decode {32_000 / timings['output_ms']:.1f} tokens/s."
    )
    assert len(logprobs) == 33
    assert all(-30 < each < 0 for each in logprobs)
    assert beyond_mb < 700
