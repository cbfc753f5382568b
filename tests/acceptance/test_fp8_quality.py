"""What fp8 KV costs the quickstart model. docs/fp8.md has the figures."""

import json
import math
import time

import pytest
import torch
from torch.nn.functional import cross_entropy

from kvgrove.engine.kv_scales import find_scales
from kvgrove.kernels.interface import Batch, KVShape
from kvgrove.kernels.selection import select_backend
from kvgrove.models.checkpoint import load_decoder
from kvgrove.models.config import read_config
from kvgrove.protocol import EngineSettings
from kvgrove.tokenizer import load_tokenizer

pytestmark = pytest.mark.acceptance

TEXT_TOKENS = 1700
CHUNK_TOKENS = 256
PAGE_TOKENS = 16


@torch.inference_mode()
def perplexity(decoder, texts, scales):
    """Attention reads every key and value from the pool, those of its own chunk too."""
    config, pages = decoder.config, range(-(-TEXT_TOKENS // PAGE_TOKENS))
    shape = KVShape(
        config.layers, config.heads, config.kv_heads, config.head_dim, PAGE_TOKENS, scales
    )
    pool, losses = decoder.backend.kv_pool(shape, len(pages)), []
    for text in texts:
        for start in range(0, len(text) - 1, CHUNK_TOKENS):
            window = torch.tensor(text[start : start + CHUNK_TOKENS + 1])
            tokens = len(window) - 1
            batch = Batch.pack([(start, tokens, pages)], PAGE_TOKENS)
            logits = decoder.forward(window[:-1], batch, pool, torch.arange(tokens))
            losses += cross_entropy(logits.cpu(), window[1:], reduction="none").tolist()
    return math.exp(sum(losses) / len(losses))


def test_fp8_kv_raises_perplexity_by_under_two_percent(real_model, shared_data):
    policy = (shared_data / "tau-bench/airline_wiki.md").read_text()
    lines = (shared_data / "mt-bench/question.jsonl").read_text().splitlines()
    questions = "\n\n".join(json.loads(line)["turns"][0] for line in lines[::2])
    tokenizer = load_tokenizer(real_model)
    texts = [tokenizer.encode(text).ids[:TEXT_TOKENS] for text in (policy, questions)]
    config = read_config(real_model)
    backend, _ = select_backend(EngineSettings(model_folder="", device="cpu"), config.dtype)
    decoder = load_decoder(real_model, config, backend)

    started = time.process_time()
    scales = find_scales(real_model, decoder)
    calibration_seconds = time.process_time() - started
    plain, fp8 = perplexity(decoder, texts, None), perplexity(decoder, texts, scales)
    print(
        f"\n{backend.name}, {backend.dtype}, texts of {[len(text) for text in texts]} tokens: "
        f"perplexity {plain:.3f}, and {fp8:.3f} with fp8 KV ({fp8 / plain - 1:+.2%}). "
        f"Calibration took {calibration_seconds:.1f} CPU seconds."
    )
    assert fp8 != plain
    assert fp8 < plain * 1.02
