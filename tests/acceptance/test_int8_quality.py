"""What int8 costs the quickstart model. docs/performance.md has the figures."""

import json

import pytest
import torch

from kvgrove.kernels.selection import WEIGHT_FORMATS, select_backend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from tests.acceptance.scoring import perplexity, prose, read, tokenize

pytestmark = pytest.mark.acceptance


def conversation(shared_data):
    """A recorded one with its tool calls and results, between the chat template's own markers."""
    messages = json.loads((shared_data / "tau-bench/gpt-4o-airline.json").read_text())[0]["traj"]
    return "".join(
        f"<|im_start|>{each['role']}\n"
        f"{json.dumps(each['tool_calls']) if 'tool_calls' in each else each['content']}<|im_end|>\n"
        for each in messages[1:]
    )


def read_all(folder, texts, quantization):
    config = read_config(folder)
    settings = EngineSettings(model_folder="", device="cpu", quantization=quantization)
    backend, _ = select_backend(settings, config.dtype)
    decoder = load_decoder(folder, config, backend, weight_format=WEIGHT_FORMATS[quantization])
    print(f"\n{decoder.backend.name}, {decoder.backend.dtype}, quantization {quantization}")
    return [read(decoder, text) for text in texts]


def test_int8_raises_perplexity_by_under_two_percent(real_model, shared_data):
    named = prose(shared_data) | {
        "conversation": conversation(shared_data),
        "schemas": (shared_data / "bfcl/BFCL_v4_simple_python.json").read_text()[:10_000],
    }
    texts = tokenize(real_model, named.values())
    plain, int8 = (read_all(real_model, texts, each) for each in ("none", "int8"))

    parts = {name: slice(index, index + 1) for index, name in enumerate(named)}
    for name, part in (parts | {"all": slice(None)}).items():
        before, after = perplexity(plain[part]), perplexity(int8[part])
        pairs = zip(plain[part], int8[part], strict=True)
        agree = torch.cat([first.likeliest == second.likeliest for first, second in pairs])
        print(
            f"{name}, {len(agree)} tokens: perplexity {before:.3f}, and {after:.3f} with int8 "
            f"({after / before - 1:+.2%}). The likeliest token is the same at "
            f"{agree.float().mean():.1%}."
        )
        assert after != before
        assert after < before * 1.02
