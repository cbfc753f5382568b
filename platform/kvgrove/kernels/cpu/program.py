"""A run of a model's operations as one native call. See native/program.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.cpu.attention import CpuAttention, head_norm_fields, rotary_fields
from kvgrove.kernels.cpu.library import PANEL_COLUMNS, Library, ffi, floats
from kvgrove.kernels.cpu.matrix import NativeMatrix
from kvgrove.kernels.cpu.schedule import Storage, cut_into_stages, place_values
from kvgrove.kernels.interface import KVShape, StepInputs, Weights
from kvgrove.kernels.ops import Op, Value

# The operations that have a native kernel, with their names in native/abi.h.
KINDS: dict[type[Op], str] = {
    ops.AddNorm: "kAddNorm",
    ops.Scale: "kScale",
    ops.SelectRows: "kSelectRows",
    ops.Attend: "kAttend",
    ops.Matmul: "kMatmul",
    ops.Logits: "kMatmul",
    ops.WriteKV: "kWriteKV",
}


def has_native_kernel(op: Op, weights: Weights) -> bool:
    if isinstance(op, ops.Matmul | ops.Logits) and _matrix(op, weights) is None:
        return False  # such as a vocabulary that is split among ranks
    return type(op) in KINDS


class NativeProgram:
    def __init__(
        self,
        library: Library,
        run: Sequence[Op],
        weights: Weights,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        self._library = library
        self._weights = weights  # the native side holds only addresses
        self._tensors = [*inputs, *outputs]
        self._outputs = outputs
        self._kv_ops = [op for op in run if isinstance(op, ops.WriteKV | ops.Attend)]
        self._checked_shape: KVShape | None = None

        stages = cut_into_stages(run)
        self._places = place_values(run, stages, self._tensors)
        self._operations = ffi().new("Operation[]", [self._operation(op) for op in run])
        self._stages = ffi().new(
            "Stage[]",
            [(each.start, each.stop, run[each.start].output.is_sampled) for each in stages],
        )
        self._program = ffi().new("Program *")
        self._program.operations = self._operations
        self._program.stages = self._stages
        self._program.stage_count = len(stages)
        self._describe_scratch()
        self._describe_matrices(run)

    def __call__(self, step: StepInputs, *inputs: Tensor) -> list[Tensor]:
        attention = step.attention
        if not isinstance(attention, CpuAttention):
            raise TypeError("fused operations need a pool of the cpu back end")
        shape, tokens = attention.pool.shape, attention.tokens
        self._check_pool(shape)
        rows = list(range(tokens)) if step.sample_rows is None else step.sample_rows.tolist()
        if len({row for row in rows if 0 <= row < tokens}) != len(rows):
            raise ValueError(f"the rows to sample must differ and be below {tokens}, got {rows}")

        def row_count(value: Value) -> int:
            return len(rows) if value.is_sampled else tokens

        outputs = [
            torch.empty(row_count(value), value.width, dtype=torch.float32)
            for value in self._outputs
        ]
        pointers = [
            floats(tensor, row_count(value) * value.width)
            for value, tensor in zip(self._tensors, [*inputs, *outputs], strict=True)
        ]
        rotaries = [rotary_fields(rotary, tokens, shape.head_dim) for rotary in step.rotaries]
        pool, batch = attention.pool.layout, attention.layout
        self._library.kvgrove_run(self._program, pool, batch, pointers, rotaries, rows, len(rows))
        return outputs

    def _operation(self, op: Op) -> dict[str, Any]:
        """The fields of abi.h's Operation, but for its matrices."""
        fields = {"kind": getattr(self._library, KINDS[type(op)]), "output": self._place(op.output)}
        for name, value in zip(("input", "second_input"), op.inputs, strict=False):
            fields[name] = self._place(value)
        match op:
            case ops.AddNorm():
                weight = floats(self._weights.vectors[op.weight], op.output.width)
                fields |= {"weight": weight, "eps": op.eps}
            case ops.Scale():
                fields |= {"factor": op.factor}
            case ops.Attend():
                fields |= {"layer": op.layer, "factor": op.scale}
            case ops.WriteKV():
                head_norm = head_norm_fields(self._weights.head_norm(op))
                fields |= {"layer": op.layer, "rotary": op.rope, "head_norm": head_norm}
        return fields

    def _place(self, value: Value) -> tuple[int, int, int]:
        storage, slot = self._places[value]
        return getattr(self._library, storage.value), slot, value.width

    def _describe_scratch(self) -> None:
        program = self._program
        for value, (storage, slot) in self._places.items():
            if storage is not Storage.TENSOR:
                kind = getattr(self._library, storage.value)
                width = value.width + -value.width % PANEL_COLUMNS  # whole cache lines
                program.slots[kind] = max(program.slots[kind], slot + 1)
                program.slot_width[kind] = max(program.slot_width[kind], width)

    def _describe_matrices(self, run: Sequence[Op]) -> None:
        program = self._program
        found = [
            (index, matrix.layout)
            for index, op in enumerate(run)
            if (matrix := _matrix(op, self._weights)) is not None
        ]
        for nth, (index, layout) in enumerate(found):
            op = run[index]
            if (layout.inputs, layout.outputs) != (op.inputs[0].width, op.output.width):
                raise ValueError(f"{op} does not fit its matrix")
            self._operations[index].matrix = layout
            self._operations[index].next_matrix = found[(nth + 1) % len(found)][1]
            program.most_inputs = max(program.most_inputs, layout.inputs)
            if isinstance(op, ops.Matmul):
                program.most_weights = max(program.most_weights, layout.inputs * layout.outputs)

    def _check_pool(self, shape: KVShape) -> None:
        if shape is self._checked_shape:
            return
        query_width = shape.heads * shape.head_dim
        qkv_width = query_width + 2 * shape.kv_heads * shape.head_dim
        for op in self._kv_ops:
            input_width = qkv_width if isinstance(op, ops.WriteKV) else query_width
            fits = (op.inputs[0].width, op.output.width) == (input_width, query_width)
            if not fits or op.layer >= shape.layers:
                raise ValueError(f"a pool of {shape} is not for this model")
        self._checked_shape = shape


def _matrix(op: Op, weights: Weights) -> NativeMatrix | None:
    matrix: object = None
    if isinstance(op, ops.Matmul):
        matrix = weights.matrices[op.matrix]
    elif isinstance(op, ops.Logits):
        matrix = weights.tables[op.table]
    return matrix if isinstance(matrix, NativeMatrix) else None
