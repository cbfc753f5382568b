"""Benchmarks of attention. Results are checked; speeds are only printed, beside their targets."""

from random import Random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvgrove.kernels.formats import DENSE, Fp8KV
from kvgrove.kernels.interface import Batch, KVShape, Rotary
from kvgrove.kernels.reference import ReferenceBackend
from tests.gpu.exclusive.timing import seconds
from tests.gpu.trial import LONG, PAGE_TOKENS, SERVING_DTYPE, needs_fp8
from tests.kernels.backends import DEVICE, ON_GPU, triton_backend
from tests.kernels.stepping import new_pool

pytestmark = LONG

DTYPE = getattr(torch, SERVING_DTYPE)
if ON_GPU:
    HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
    SEQUENCES, CONTEXT_TOKENS = 64, 4096
else:
    HEADS, KV_HEADS, HEAD_DIM = 2, 1, 16
    SEQUENCES, CONTEXT_TOKENS = 2, 128
SCALE = HEAD_DIM**-0.5


class Pools:
    """Random KV on shuffled pages, for triton and, in the last layer, for the reference.

    A timing goes through all layers, which together outgrow the GPU's cache.
    """

    def __init__(self, tokens, layers, *, fp8=False):
        self.layers = layers if ON_GPU else 1
        pages, self._backend = tokens // PAGE_TOKENS, triton_backend(DTYPE)
        self._free = Random(0).sample(range(pages), pages)

        def shape(layers):
            scales = Fp8KV(*torch.full((2, layers, KV_HEADS), 1 / 32)) if fp8 else DENSE
            return KVShape(layers, HEADS, KV_HEADS, HEAD_DIM, PAGE_TOKENS, scales)

        self.layer_token_bytes = self._backend.page_bytes(shape(1)) // PAGE_TOKENS
        self.pool = new_pool(self._backend, shape(self.layers), pages)
        self._reference = new_pool(ReferenceBackend(DEVICE, DTYPE), shape(1), pages)

    def fill(self, tokens, behind=()):
        """The page table of a sequence that goes on from the pages `behind`."""
        table = [*behind, *(self._free.pop() for _ in range(tokens // PAGE_TOKENS))]
        batch = Batch.pack([(len(behind) * PAGE_TOKENS, tokens, table)], PAGE_TOKENS)
        self.qkv = torch.randn(tokens, HEADS + 2 * KV_HEADS, HEAD_DIM, device=DEVICE, dtype=DTYPE)
        angles = torch.zeros(tokens, HEAD_DIM // 2, device=DEVICE)
        for pool, layers in ((self.pool, self.layers), (self._reference, 1)):
            attention, unturned = pool.attention(batch), Rotary(angles.cos(), angles.sin())
            for layer in range(layers):
                attention.rotate_and_write(layer, self.qkv.flatten(1).clone(), unturned, None)
        return table

    def decode_seconds(self, tables):
        chunks = [(len(table) * PAGE_TOKENS - 1, 1, table) for table in tables]
        batch = Batch.pack(chunks, PAGE_TOKENS)
        attention = self.pool.fixed_attention(len(tables), max(map(len, tables)))
        attention.load(batch)
        queries = torch.randn(len(tables), HEADS, HEAD_DIM, device=DEVICE, dtype=DTYPE)
        return self.layer_seconds(attention, batch, queries)

    def layer_seconds(self, attention, batch, queries):
        actual = attention.attend(self.layers - 1, queries, SCALE)
        assert_near(actual, self._reference.attention(batch).attend(0, queries, SCALE))
        layers = range(self.layers)
        return (
            seconds(lambda: [attention.attend(layer, queries, SCALE) for layer in layers])
            / self.layers
        )


def assert_near(actual, expected):
    assert (actual.float() - expected.float()).norm() < 0.03 * expected.float().norm()


@pytest.mark.parametrize(
    ("sequences", "tokens", "fp8", "target"),
    [
        (SEQUENCES, CONTEXT_TOKENS, False, 0.8),
        (1, 8 * CONTEXT_TOKENS, False, None),
        pytest.param(SEQUENCES, CONTEXT_TOKENS, True, None, marks=needs_fp8),
    ],
)
def test_decode_attention(report, bandwidth, sequences, tokens, fp8, target):
    pools = Pools(sequences * tokens, layers=4, fp8=fp8)
    taken = pools.decode_seconds([pools.fill(tokens) for _ in range(sequences)])
    reached = sequences * tokens * pools.layer_token_bytes / taken
    name = f"Decode attention, {sequences} x {tokens:,} tokens{', fp8' if fp8 else ''}"
    figures = f"{reached / 1e9:,.0f} GB/s against a copy's {bandwidth / 1e9:,.0f}"
    report(name, figures, reached / bandwidth, target)


@pytest.mark.parametrize("tokens", [CONTEXT_TOKENS // 2, 2 * CONTEXT_TOKENS])
def test_prefill_attention(report, tokens):
    pools = Pools(tokens, layers=4)
    batch = Batch.pack([(0, tokens, pools.fill(tokens))], PAGE_TOKENS)
    parts = [part.contiguous() for part in pools.qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)]
    attention = pools.pool.attention(batch)
    taken = pools.layer_seconds(attention, batch, parts[0])
    by_head = [part.transpose(0, 1)[None] for part in parts]

    def flash():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)

    assert_near(attention.attend(0, parts[0], SCALE), flash()[0].transpose(0, 1).flatten(1))
    flash_taken = seconds(lambda: [flash() for _ in range(pools.layers)]) / pools.layers
    figures = f"{taken * 1e6:,.0f} us against flash attention's {flash_taken * 1e6:,.0f}"
    report(f"Prefill attention, {tokens:,} tokens", figures, flash_taken / taken, 0.8)


def test_shared_prefix_decode(report):
    """Both read the same pages, so the unshared kernel has the GPU's cache on its side."""
    own_tokens = 2 * PAGE_TOKENS
    pools = Pools(CONTEXT_TOKENS + SEQUENCES * own_tokens, layers=16)
    prefix = pools.fill(CONTEXT_TOKENS)
    tables = [pools.fill(own_tokens, behind=prefix) for _ in range(SEQUENCES)]
    shared = pools.decode_seconds(tables)
    assert pools.pool.cutter.max_shared_depth > 0
    pools.pool.cutter.max_shared_depth = 0
    unshared = pools.decode_seconds(tables)
    name = f"Shared-prefix decode, {SEQUENCES} sequences on {CONTEXT_TOKENS:,} tokens"
    figures = f"{shared * 1e6:,.0f} us against {unshared * 1e6:,.0f} unshared"
    report(name, figures, unshared / shared, 4)
