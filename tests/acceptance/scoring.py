"""How well a decoder predicts a text."""

import json
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy

from kvgrove.kernels.interface import Batch
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.models.folder.tokenizer import load_tokenizer

TEXT_TOKENS = 1700
CHUNK_TOKENS = 256
PAGE_TOKENS = 16


class Reading(NamedTuple):
    """For each token but the first."""

    losses: torch.Tensor
    likeliest: torch.Tensor


def prose(shared_data):
    lines = (shared_data / "mt-bench/question.jsonl").read_text().splitlines()
    return {
        "policy": (shared_data / "tau-bench/airline_wiki.md").read_text(),
        "questions": "\n\n".join(json.loads(line)["turns"][0] for line in lines[::2]),
    }


def tokenize(folder, texts):
    tokenizer = load_tokenizer(folder)
    return [tokenizer.encode(text).ids[:TEXT_TOKENS] for text in texts]


@torch.inference_mode()
def read(decoder, text, kv_formats=()):
    """Attention reads every key and value from the pool, those of its own chunk too."""
    pages = range(-(-len(text) // PAGE_TOKENS))
    shapes = decoder.kv_shapes(PAGE_TOKENS, kv_formats)
    pool, losses, likeliest = KVCache(decoder.backend, shapes, len(pages)), [], []
    for start in range(0, len(text) - 1, CHUNK_TOKENS):
        window = torch.tensor(text[start : start + CHUNK_TOKENS + 1])
        tokens = len(window) - 1
        batch = Batch.pack([(start, tokens, pages)], PAGE_TOKENS)
        logits = decoder.forward(window[:-1], batch, pool, torch.arange(tokens)).cpu()
        losses.append(cross_entropy(logits, window[1:], reduction="none"))
        likeliest.append(logits.argmax(1))
    return Reading(torch.cat(losses), torch.cat(likeliest))


def perplexity(readings):
    return torch.cat([each.losses for each in readings]).double().mean().exp().item()
