"""Runs a model folder without the engine."""

import random

import pytest
import torch

from kvgrove.kernels.interface import Batch
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings

PAGE_TOKENS = 16


def load(folder, dtype=torch.float32):
    return load_decoder(folder, read_config(folder), ReferenceBackend(torch.device("cpu"), dtype))


def load_on(folder, kernels):
    settings = EngineSettings(model_folder="", device="cpu", kernels=kernels)
    backend, notes = select_backend(settings, "float32")
    if notes:
        pytest.skip(f"NOT CHECKED: {notes[0]}")
    return load_decoder(folder, read_config(folder), backend)


def new_pool(decoder, pages):
    return KVCache(decoder.backend, decoder.kv_shapes(PAGE_TOKENS), pages)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(384), k=count)


def all_logits(decoder, prompts, chunk_tokens=None):
    """Every position's logits for each prompt, with all prompts in one batch on shuffled pages."""
    pages_each = max(map(len, prompts)) // PAGE_TOKENS + 1
    pages = random.Random(0).sample(range(pages_each * len(prompts)), pages_each * len(prompts))
    pool = new_pool(decoder, len(pages))
    chunk_tokens = chunk_tokens or max(map(len, prompts))
    results = [[] for _ in prompts]
    for start in range(0, max(map(len, prompts)), chunk_tokens):
        parts = {
            index: prompt[start : start + chunk_tokens]
            for index, prompt in enumerate(prompts)
            if start < len(prompt)
        }
        chunks = [(start, len(part), pages[index :: len(prompts)]) for index, part in parts.items()]
        tokens = torch.tensor([token for part in parts.values() for token in part])
        batch = Batch.pack(chunks, PAGE_TOKENS)
        logits = decoder.forward(tokens, batch, pool, torch.arange(len(tokens)))
        for index, rows in zip(parts, logits.split([n for _, n, _ in chunks]), strict=True):
            results[index].append(rows)
    return [torch.cat(rows).cpu() for rows in results]
