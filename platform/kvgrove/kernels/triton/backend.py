"""Attention and the KV write in Triton. Products, norms and page layout are the reference's."""

import torch
import triton
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.kernels.interface import Attention, Batch, KVPool, KVShape, Rotary
from kvgrove.kernels.reference import ReferenceAttention, ReferenceBackend, ReferencePool
from kvgrove.kernels.triton.attention import MAX_HEAD_DIM, PagedAttention, tilings
from kvgrove.kernels.triton.write import write_kv


class TritonBackend(ReferenceBackend):
    """Launches on torch's current CUDA device, which the caller sets to `device`."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
            raise StartError(
                "Triton's interpreter multiplies bfloat16 wrongly. "
                "Unset TRITON_INTERPRET, or use --dtype float16 or float32."
            )
        super().__init__(device, dtype)

    def kv_pool(self, shape: KVShape, pages: int) -> KVPool:
        if shape.head_dim > MAX_HEAD_DIM:
            raise StartError(
                f"The model's head_dim is {shape.head_dim}, and the triton kernels take at most "
                f"{MAX_HEAD_DIM}. Use --kernels reference."
            )
        pool = TritonPool(shape, pages, self.device, self.dtype)
        try:
            pool.warm_up()
        except Exception as error:  # from Triton, the C compiler that it calls, or the driver
            raise StartError(
                f"The triton kernels failed to build or launch: {error}\n"
                "--kernels reference runs without them."
            ) from error
        return pool


class TritonPool(ReferencePool):
    def attention(self, batch: Batch) -> Attention:
        return TritonAttention(self, batch)

    def warm_up(self) -> None:
        """Compile every kernel that a batch can need, so that no request waits. Uses page 0."""
        shape, storage = self.shape, self.storage
        small, _ = tilings(shape, storage.dtype)
        for tokens in (1, small.rows + 1):
            attention = self.attention(Batch.pack([(0, tokens, [0] * tokens)], shape.page_tokens))
            qkv = storage.new_zeros((tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim))
            angles = storage.new_zeros((tokens, shape.head_dim // 2), dtype=torch.float32)
            attention.attend(0, attention.rotate_and_write(0, qkv, Rotary(angles, angles), None))


class TritonAttention(ReferenceAttention):
    def __init__(self, pool: TritonPool, batch: Batch) -> None:
        super().__init__(pool, batch)
        self._paged = PagedAttention(batch, pool.shape, pool.storage.dtype, pool.storage.device)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self._paged(queries, self._pool.keys[layer], self._pool.values[layer]).flatten(1)

    def _write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        pool = self._pool
        write_kv(keys, values, self._slots, pool.keys[layer], pool.values[layer], pool.shape)
