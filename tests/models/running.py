"""Runs a model folder without the engine."""

import random

import pytest
import torch

from kvgrove.engine.packing import pack
from kvgrove.engine.plan import Chunk, ChunkState, page_table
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


def new_pool(decoder, pages, frees_windows=False, formats=()):
    """Every byte is a leftover that reads as NaN."""
    shapes = decoder.kv_shapes(PAGE_TOKENS, formats)
    layout = decoder.page_layout(shapes, 2**30 * frees_windows)
    pool = KVCache(decoder.backend, shapes, pages, layout)
    pool.memory.pages.fill_(0xFF)
    return pool


class Pages:
    """One sequence's pages of every kind, for up to so many tokens, taken from the list `free`."""

    def __init__(self, layout, tokens, free):
        blocks = -(-tokens // PAGE_TOKENS)
        self.kv = [free.pop() for _ in range(blocks)]
        self._id = self.kv[0]
        self.recurrent = [free.pop() for _ in range(layout.recurrent_pages)]
        self.windows = [free.pop() for _ in range(blocks * layout.block_pages)]

    def chunk(self, start, token_ids, draft=(), saves=()):
        """Each of `saves` is a position, and the pages that get the recurrent state there."""
        saved = tuple((position, page_table(pages)) for position, pages in saves)
        state = ChunkState(page_table(self.recurrent), page_table(self.windows), 0, saved)
        table = page_table(self.kv)
        return Chunk(self._id, start, list(token_ids), table, True, draft=tuple(draft), state=state)


def pool_for(decoder, sequences, tokens, frees_windows=False, formats=()):
    """A pool, and the shuffled `Pages` of so many sequences in it."""
    layout = new_pool(decoder, 1, frees_windows, formats).layout
    pages_each = -(-tokens // PAGE_TOKENS) * (1 + layout.block_pages) + layout.recurrent_pages
    free = random.Random(0).sample(range(sequences * pages_each), sequences * pages_each)
    pool = new_pool(decoder, len(free), frees_windows, formats)
    return pool, [Pages(layout, tokens, free) for _ in range(sequences)]


def run_chunks(decoder, pool, chunks):
    """One step. For each chunk, the logits of all its rows, those of its draft too."""
    batch, token_ids, *_ = pack(chunks, PAGE_TOKENS, pool.layout.state_size())
    logits = decoder.forward(torch.from_numpy(token_ids), batch, pool, torch.arange(len(token_ids)))
    return logits.cpu().split([chunk.new_tokens for chunk in chunks])


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(384), k=count)


def all_logits(decoder, prompts, chunk_tokens=None, frees_windows=False, formats=()):
    """Every position's logits for each prompt, with all prompts in one batch on shuffled pages."""
    longest = max(map(len, prompts))
    pool, pages = pool_for(decoder, len(prompts), longest, frees_windows, formats)
    chunk_tokens = chunk_tokens or longest
    results = [[] for _ in prompts]
    for start in range(0, longest, chunk_tokens):
        chunks = {
            index: pages[index].chunk(start, prompt[start : start + chunk_tokens])
            for index, prompt in enumerate(prompts)
            if start < len(prompt)
        }
        for index, rows in zip(chunks, run_chunks(decoder, pool, [*chunks.values()]), strict=True):
            results[index].append(rows)
    return [torch.cat(rows) for rows in results]
