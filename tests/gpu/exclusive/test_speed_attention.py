"""Benchmarks of attention. Results are checked; speeds are only printed, beside their targets."""

from random import Random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvgrove.kernels.formats import DENSE, Fp8KV, Int8KV
from kvgrove.kernels.interface import Batch, HeadNorm, KVShape, Rotary
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.reference import ReferenceBackend
from tests.gpu.exclusive.timing import seconds
from tests.gpu.trial import LONG, PAGE_TOKENS, SERVING_DTYPE, needs_fp8
from tests.kernels.backends import DEVICE, ON_GPU, triton_backend
from tests.kernels.stepping import FixedRunner

pytestmark = LONG

DTYPE = getattr(torch, SERVING_DTYPE)
if ON_GPU:
    HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
    SEQUENCES, CONTEXT_TOKENS = 64, 4096
    LAYERS = 8  # a timing goes through all, which together outgrow the GPU's cache
else:
    HEADS, KV_HEADS, HEAD_DIM = 2, 1, 16
    SEQUENCES, CONTEXT_TOKENS = 2, 128
    LAYERS = 1
SCALE = HEAD_DIM**-0.5
KV_FORMATS = {
    "16-bit": DENSE,
    "fp8": Fp8KV(*torch.full((2, LAYERS, KV_HEADS), 1 / 32)),
    "int8": Int8KV(torch.ones(LAYERS, KV_HEADS, HEAD_DIM)),
}


class Pools:
    """Random KV on shuffled pages. The reference reads the same memory."""

    def __init__(self, tokens, kv_format="16-bit"):
        shape = KVShape(LAYERS, HEADS, KV_HEADS, HEAD_DIM, PAGE_TOKENS, KV_FORMATS[kv_format])
        pages = tokens // PAGE_TOKENS
        cache = KVCache(triton_backend(DTYPE), [shape], pages)
        [self.pool] = cache.pools
        self.reference = ReferenceBackend(DEVICE, DTYPE).kv_pool(shape, cache.memory.pages)
        self.layer_token_bytes = cache.page_bytes // LAYERS // PAGE_TOKENS
        self._free = Random(0).sample(range(pages), pages)

    def fill(self, tokens, behind=()):
        """The page table of a sequence that goes on from the pages `behind`."""
        table = [*behind, *(self._free.pop() for _ in range(tokens // PAGE_TOKENS))]
        batch = Batch.pack([(len(behind) * PAGE_TOKENS, tokens, table)], PAGE_TOKENS)
        self.qkv = torch.randn(tokens, HEADS + 2 * KV_HEADS, HEAD_DIM, device=DEVICE, dtype=DTYPE)
        attention, rotary = self.pool.attention(batch), no_rotation(tokens)
        for layer in range(LAYERS):
            attention.rotate_and_write(layer, self.qkv.flatten(1), rotary, None)
        return table

    def step_seconds(self, tables, new_tokens=1):
        """Of one layer, with the launches of a graph. The new tokens end each table."""
        chunks = [(len(table) * PAGE_TOKENS - new_tokens, new_tokens, table) for table in tables]
        batch, tokens = Batch.pack(chunks, PAGE_TOKENS), len(tables) * new_tokens
        sequences = None if new_tokens == 1 else len(tables)
        attention = FixedRunner(self.pool, tokens, max(map(len, tables)), sequences).load(batch)
        queries = torch.randn(tokens, HEADS, HEAD_DIM, device=DEVICE, dtype=DTYPE)
        expected = self.reference.attention(batch).attend(LAYERS - 1, queries, SCALE)
        assert_near(attention.attend(LAYERS - 1, queries, SCALE), expected)
        return layer_seconds(lambda layer: attention.attend(layer, queries, SCALE))


def no_rotation(tokens):
    angles = torch.zeros(tokens, HEAD_DIM // 2, device=DEVICE)
    return Rotary(angles.cos(), angles.sin())


def layer_seconds(run_layer):
    return seconds(lambda: [run_layer(layer) for layer in range(LAYERS)], repeats=8) / LAYERS


def assert_near(actual, expected):
    assert (actual.float() - expected.float()).norm() < 0.03 * expected.float().norm()


def attention_flops(past_tokens, new_tokens):
    return 4 * HEADS * HEAD_DIM * new_tokens * (past_tokens + (new_tokens + 1) / 2)


@pytest.mark.parametrize(
    ("sequences", "tokens", "kv_format", "target"),
    [
        (SEQUENCES, CONTEXT_TOKENS, "16-bit", 0.8),
        (1, CONTEXT_TOKENS, "16-bit", None),
        (1, 8 * CONTEXT_TOKENS, "16-bit", None),
        pytest.param(SEQUENCES, CONTEXT_TOKENS, "fp8", None, marks=needs_fp8),
        (SEQUENCES, CONTEXT_TOKENS, "int8", None),
    ],
)
def test_decode_attention(report, bandwidth, sequences, tokens, kv_format, target):
    pools = Pools(sequences * tokens, kv_format)
    taken = pools.step_seconds([pools.fill(tokens) for _ in range(sequences)])
    reached = sequences * tokens * pools.layer_token_bytes / taken
    name = f"Decode attention, {sequences} x {tokens:,} tokens, {kv_format}"
    figures = f"{taken * 1e6:,.1f} us, {reached / 1e9:,.0f} GB/s"
    report(name, f"{figures} against a copy's {bandwidth / 1e9:,.0f}", reached / bandwidth, target)


@pytest.mark.parametrize("tokens", [CONTEXT_TOKENS // 2, 2 * CONTEXT_TOKENS])
def test_prefill_attention(report, tokens):
    pools = Pools(tokens)
    attention = pools.pool.attention(Batch.pack([(0, tokens, pools.fill(tokens))], PAGE_TOKENS))
    parts = [part.contiguous() for part in pools.qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)]
    by_head = [part.transpose(0, 1)[None] for part in parts]
    taken = layer_seconds(lambda layer: attention.attend(layer, parts[0], SCALE))
    figures = f"{taken * 1e6:,.0f} us, {attention_flops(0, tokens) / taken / 1e12:,.0f} TFLOP/s"

    def unpaged(_):
        return scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)

    rivals = [("flash attention", SDPBackend.FLASH_ATTENTION, 0.8)]
    if ON_GPU:
        rivals.append(("cuDNN", SDPBackend.CUDNN_ATTENTION, None))
    for rival, backend, target in rivals:
        with sdpa_kernel(backend):
            expected = unpaged(0)[0].transpose(0, 1).flatten(1)
            rival_taken = layer_seconds(unpaged)
        assert_near(attention.attend(0, parts[0], SCALE), expected)
        against = f"{figures}, against {rival}'s {rival_taken * 1e6:,.0f} us"
        report(f"Prefill attention, {tokens:,} tokens", against, rival_taken / taken, target)


@pytest.mark.parametrize("tokens", [CONTEXT_TOKENS, 8 * CONTEXT_TOKENS])
def test_attention_after_a_hit(report, tokens):
    pools = Pools(tokens)
    table = pools.fill(tokens)
    for new_tokens in (20, 500) if ON_GPU else (20,):
        taken = pools.step_seconds([table], new_tokens)
        rate = attention_flops(tokens - new_tokens, new_tokens) / taken
        name = f"Attention of {new_tokens} new tokens in a context of {tokens:,}"
        report(name, f"{taken * 1e6:,.1f} us, {rate / 1e12:,.0f} TFLOP/s")


def test_shared_prefix_decode(report):
    """Both read the same pages, so the unshared kernel has the GPU's cache on its side."""
    own_tokens = 2 * PAGE_TOKENS
    pools = Pools(CONTEXT_TOKENS + SEQUENCES * own_tokens)
    prefix = pools.fill(CONTEXT_TOKENS)
    tables = [pools.fill(own_tokens, behind=prefix) for _ in range(SEQUENCES)]
    shared = pools.step_seconds(tables)
    assert pools.pool.cutter.max_shared_depth > 0
    pools.pool.cutter.max_shared_depth = 0
    unshared = pools.step_seconds(tables)
    name = f"Shared-prefix decode, {SEQUENCES} sequences on {CONTEXT_TOKENS:,} tokens"
    figures = f"{shared * 1e6:,.0f} us against {unshared * 1e6:,.0f} unshared"
    report(name, figures, unshared / shared, 4)


@pytest.mark.parametrize("tokens", [1, 2 * CONTEXT_TOKENS])
def test_rotate_and_write(report, bandwidth, tokens):
    pools = Pools(2 * CONTEXT_TOKENS)
    batch = Batch.pack([(0, tokens, pools.fill(2 * CONTEXT_TOKENS))], PAGE_TOKENS)
    qkv, rotary = pools.qkv[:tokens].flatten(1), no_rotation(tokens)
    norm = HeadNorm(*torch.rand(2, HEAD_DIM, device=DEVICE), 1e-6)
    attention = pools.pool.attention(batch)
    expected = pools.reference.attention(batch).rotate_and_write(0, qkv.clone(), rotary, norm)
    assert_near(attention.rotate_and_write(0, qkv, rotary, norm), expected)
    taken = layer_seconds(lambda layer: attention.rotate_and_write(layer, qkv, rotary, norm))
    reached = 2 * qkv.nbytes / taken
    figures = f"{taken * 1e6:,.1f} us, {reached / 1e9:,.0f} GB/s"
    report(f"Norm, RoPE and KV write, batch of {tokens:,}", figures, reached / bandwidth)
