"""A step's layers and logits as one native call. See native/forward.h."""

import ctypes
from collections.abc import Sequence

from torch import Tensor

from kvgrove.kernels.cpu import library as native
from kvgrove.kernels.cpu.attention import CpuAttention, head_norm_layout
from kvgrove.kernels.cpu.library import address
from kvgrove.kernels.cpu.matrix import PackedMatrix
from kvgrove.kernels.interface import Attention, FusedLayers, Layer, Rotary, Vocabulary


class CpuLayers(FusedLayers):
    def __init__(
        self,
        library: native.Library,
        layers: Sequence[Layer],
        final_norm: Tensor,
        output: Vocabulary,
        eps: float,
    ) -> None:
        self._forward = library.forward
        self._weights = (layers, final_norm, output)  # the native side holds only addresses
        self._model = model = native.Model(
            layers=(native.Layer * len(layers))(*map(_layer_layout, layers)),
            final_norm=address(final_norm, len(final_norm)),
            output=_matrix_layout(output),
            layer_count=len(layers),
            eps=eps,
        )
        self._hidden, self._vocabulary = model.output.inputs, model.output.outputs
        first = model.layers[0]
        self._sizes = (len(layers), first.attention_output.inputs, first.qkv.outputs)

    def serves(self, attention: Attention) -> bool:
        return isinstance(attention, CpuAttention)

    def run(
        self, residual: Tensor, rotary: Rotary, attention: Attention, sample_rows: Tensor | None
    ) -> Tensor:
        assert isinstance(attention, CpuAttention)
        shape, tokens = attention.pool.shape, attention.tokens
        dim = shape.head_dim
        if self._sizes != (
            shape.layers,
            shape.heads * dim,
            (shape.heads + 2 * shape.kv_heads) * dim,
        ):
            raise ValueError(f"a pool of {shape} is not for this model")
        rows = range(tokens) if sample_rows is None else sample_rows.tolist()
        if len({row for row in rows if 0 <= row < tokens}) != len(rows):
            raise ValueError(f"the rows to sample must differ and be below {tokens}, got {rows}")
        logits = residual.new_empty(len(rows), self._vocabulary)
        self._forward(
            ctypes.byref(self._model),
            attention.pool_address,
            attention.step_address,
            address(residual, tokens * self._hidden),
            address(rotary.cos, tokens * dim // 2),
            address(rotary.sin, tokens * dim // 2),
            (ctypes.c_int64 * len(rows))(*rows),
            len(rows),
            logits.data_ptr(),
        )
        return logits


def _layer_layout(layer: Layer) -> native.Layer:
    hidden, norm = len(layer.attention_norm), layer.head_norm
    return native.Layer(
        attention_norm=address(layer.attention_norm, hidden),
        mlp_norm=address(layer.mlp_norm, hidden),
        head_norm=head_norm_layout(norm, len(norm.key_weight) if norm else 0),
        qkv=_matrix_layout(layer.qkv),
        attention_output=_matrix_layout(layer.attention_output),
        gate_up=_matrix_layout(layer.gate_up),
        down=_matrix_layout(layer.down),
    )


def _matrix_layout(matrix: object) -> native.Matrix:
    if not isinstance(matrix, PackedMatrix):
        raise TypeError(f"{matrix} is not a matrix of the cpu back end")
    return matrix.layout
