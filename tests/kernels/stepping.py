"""Drives a KV pool through the interface alone, and compares back ends."""

import torch

from kvgrove.kernels.interface import Batch, FixedStep, HeadNorm, Rotary
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.kernels.step_buffer import StepBuffer

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
NORM_EPS = 0.05  # large enough that leaving it out fails


def random(*shape, seed=0):
    """Exact in all three types, so that every back end sees the same input."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.bfloat16().half().float()


def activation(backend, x):
    return x.to(backend.device, backend.activation_dtype, copy=True)


def exact_backend():
    return ReferenceBackend(torch.device("cpu"), torch.float32)


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(
        actual.double().cpu(), expected.double().cpu(), atol=tolerance, rtol=tolerance
    )


def new_pool(backend, shape, pages):
    return KVCache(backend, [shape], pages).pools[0]


class FixedRunner:
    """A pool's `FixedAttention`, with its own buffer. By default each sequence has one token."""

    def __init__(self, pool, tokens, table_pages, sequences=None):
        self._buffer = StepBuffer(pool.storage.device)
        most_rows = 1 if sequences is None else tokens
        step = FixedStep(tokens, sequences or tokens, most_rows, table_pages, self._buffer)
        self.attention = pool.fixed_attention(step)

    def load(self, batch):
        self.attention.load(batch)
        self._buffer.upload()
        return self.attention


def random_qkv(shape, tokens, seed=0):
    return random(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, seed=seed)


def angles_at(positions, head_dim):
    return torch.outer(positions.float(), 0.7 ** torch.arange(head_dim // 2))


def norm_weights(head_dim):
    return (1 + random(2, head_dim, seed=7) / 8).bfloat16().float().unbind()


class Stepper:
    """One back end's pool, with NaN in every slot of `dirty_pages` (by default, all)."""

    def __init__(
        self,
        backend,
        shape,
        pages,
        *,
        head_norm=False,
        dirty_pages=None,
        norms_values=False,
        sinks=False,
        query_scales=False,
        rotates=True,
    ):
        self.backend, self.shape = backend, shape
        self.cache = KVCache(backend, [shape], pages)
        [self.pool] = self.cache.pools
        self.norm = None
        self.sinks = backend.vector(2 * random(shape.heads, seed=8)) if sinks else None
        self._scales_queries = query_scales
        self._rotates = rotates
        dirty_pages = range(pages) if dirty_pages is None else dirty_pages
        tokens = len(dirty_pages) * shape.page_tokens
        leftovers = random_qkv(shape, tokens).fill_(torch.nan)
        for layer in range(shape.layers):
            self.write([(0, tokens, dirty_pages)], leftovers, layer)
        if head_norm:
            weights = map(backend.vector, norm_weights(shape.head_dim))
            self.norm = HeadNorm(*weights, NORM_EPS, norms_values)

    def write(self, chunks, qkv, layer=0):
        """Chunks are (first position, token count, page table)."""
        batch = Batch.pack(chunks, self.shape.page_tokens)
        positions = torch.from_numpy(batch.positions)
        angles = angles_at(positions, 2 * self.shape.rotary_pairs).to(self.backend.device)
        if not self._rotates:
            angles.zero_()
        scales = (0.5 + positions % 5 / 4).to(self.backend.device) if self._scales_queries else None
        rotary = Rotary(angles.cos(), angles.sin(), scales)
        attention = self.pool.attention(batch)
        qkv = activation(self.backend, qkv)
        return attention, attention.rotate_and_write(layer, qkv, rotary, self.norm)

    def attend(self, chunks, qkv, layer=0):
        attention, queries = self.write(chunks, qkv, layer)
        output = attention.attend(layer, queries, self.shape.head_dim**-0.5, self.sinks)
        assert output.dtype == self.backend.activation_dtype
        assert output.is_contiguous()
        return output


class Twins:
    """A back end and the float32 reference, taken through the same steps."""

    def __init__(self, backend, shape, pages, **options):
        self.shape = shape
        self.subject = Stepper(backend, shape, pages, **options)
        self.reference = Stepper(exact_backend(), shape, pages, **options)
        self._seed = 0

    def write(self, chunks, layer=0):
        qkv = self._next_qkv(chunks)
        self.subject.write(chunks, qkv, layer)
        self.reference.write(chunks, qkv, layer)

    def copy_page(self, source, target):
        self.subject.cache.copy_pages([source], [target])
        self.reference.cache.copy_pages([source], [target])

    def assert_same_attention(self, chunks, layer=0):
        qkv = self._next_qkv(chunks)
        actual = self.subject.attend(chunks, qkv, layer)
        assert_close(actual, self.reference.attend(chunks, qkv, layer), self.subject.backend.dtype)

    def _next_qkv(self, chunks):
        self._seed += 1
        return random_qkv(self.shape, sum(count for _, count, _ in chunks), self._seed)
