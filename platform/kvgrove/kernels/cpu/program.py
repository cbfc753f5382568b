"""A run of a model's operations as one native call. See native/program.h."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from kvgrove.kernels import ops
from kvgrove.kernels.cpu.attention import CpuAttention, head_norm_fields, rotary_fields
from kvgrove.kernels.cpu.library import PANEL_COLUMNS, Library, activation_number, ffi, floats
from kvgrove.kernels.cpu.matrix import NativeExperts, NativeMatrix
from kvgrove.kernels.cpu.recurrence import StateBinder, recurrence_fields
from kvgrove.kernels.cpu.schedule import Storage, cut_into_stages, place_values
from kvgrove.kernels.interface import KVShape, Rotary, StepInputs, Weights
from kvgrove.kernels.ops import Op, Value

# The operations that have a native kernel, with their names in native/abi.h.
KINDS: dict[type[Op], str] = {
    ops.AddNorm: "kAddNorm",
    ops.NormColumns: "kNormColumns",
    ops.NormGroups: "kNormGroups",
    ops.Add: "kAdd",
    ops.Scale: "kScale",
    ops.SoftCap: "kSoftCap",
    ops.Gate: "kGate",
    ops.Slice: "kSlice",
    ops.Route: "kRoute",
    ops.Experts: "kExperts",
    ops.Convolve: "kConvolve",
    ops.DeltaRule: "kScan",
    ops.Mamba2: "kScan",
    ops.SelectRows: "kSelectRows",
    ops.Attend: "kAttend",
    ops.Matmul: "kMatmul",
    ops.Logits: "kMatmul",
    ops.WriteKV: "kWriteKV",
}


def has_native_kernel(op: Op, weights: Weights) -> bool:
    if isinstance(op, ops.Matmul | ops.Logits) and _matrix(op, weights) is None:
        return False  # such as a vocabulary that is split among ranks
    if isinstance(op, ops.Experts) and _experts(op, weights) is None:
        return False
    if isinstance(op, ops.NormColumns) and op.is_split:
        return False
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
        self._checked_shapes: list[KVShape] | None = None
        self._state = StateBinder([op for op in run if isinstance(op, ops.Recurrence)])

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
        self._describe_experts(run)

    def __call__(self, step: StepInputs, *inputs: Tensor) -> list[Tensor]:
        groups = [each for each in step.attention if isinstance(each, CpuAttention)]
        if len(groups) != len(step.attention):
            raise TypeError("fused operations need pools of the cpu back end")
        tokens = len(step.token_ids)
        if any(each.tokens != tokens for each in groups):
            raise ValueError(f"the step has {tokens} tokens, and its attention has another number")
        self._check_pools([each.pool.shape for each in groups], step.rotaries)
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
        # A struct does not keep its arrays alive.
        arrays = {
            "layouts": ffi().new("PoolLayout *[]", [each.pool.layout for each in groups]),
            "steps": ffi().new("Step *[]", [each.layout for each in groups]),
            "tensors": ffi().new("float *[]", pointers),
            "rotaries": ffi().new(
                "Rotary[]", [rotary_fields(rotary, tokens) for rotary in step.rotaries]
            ),
            "state": self._state.bind(step.state, tokens),
            "sample_rows": ffi().new("int64_t[]", rows),
        }
        counts = {"groups": len(groups), "tokens": tokens, "samples": len(rows)}
        self._library.kvgrove_run(self._program, ffi().new("Arguments *", arrays | counts))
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
            case ops.NormColumns():
                vector = self._weights.vectors[op.weight]
                weight = floats(vector, min(len(vector), op.output.width - op.start))
                fields |= {"weight": weight, "eps": op.eps}
                fields |= {"start": op.start, "columns": len(vector)}
            case ops.NormGroups():
                if op.output.width % op.group_size:
                    raise ValueError(f"{op} does not have whole groups")
                weight = floats(self._weights.vectors[op.weight], op.output.width)
                fields |= {"weight": weight, "eps": op.eps, "columns": op.group_size}
            case ops.Recurrence():
                fields |= recurrence_fields(self._library, op, self._weights)
            case ops.Scale():
                fields |= {"factor": self._weights.scalar(op.factor)}
            case ops.SoftCap():
                fields |= {"factor": op.cap}
            case ops.Gate():
                fields |= {"activation": activation_number(self._library, op.activation)}
            case ops.Slice():
                fields |= {"start": op.start}
            case ops.Route():
                fields |= {"router": self._router(op)}
            case ops.Attend():
                fields |= {"group": op.group, "layer": op.layer, "factor": op.scale}
                if (sinks := self._weights.optional_vector(op.sinks)) is not None:
                    fields |= {"weight": floats(sinks, len(sinks))}
            case ops.WriteKV():
                head_norm = head_norm_fields(self._weights.head_norm(op))
                fields |= {"group": op.group, "layer": -1 if op.layer is None else op.layer}
                fields |= {"rotary": op.rope, "head_norm": head_norm}
        return fields

    def _router(self, op: ops.Route) -> dict[str, Any]:
        """The fields of abi.h's Router."""
        experts, vector = op.inputs[0].width, self._weights.optional_vector
        return asdict(op.routing) | {
            "selection_bias": floats(vector(op.selection_bias), experts),
            "expert_scales": floats(vector(op.expert_scales), experts),
        }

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

    def _describe_experts(self, run: Sequence[Op]) -> None:
        program = self._program
        for operation, op in zip(self._operations, run, strict=True):
            if (experts := _experts(op, self._weights)) is not None:
                down = experts.layout.downs[0]
                if down.outputs != op.output.width:
                    raise ValueError(f"{op} does not fit its experts")
                operation.experts = experts.layout
                program.widest_expert = max(program.widest_expert, down.inputs, down.outputs)
                program.most_weights = max(program.most_weights, down.inputs * down.outputs)

    def _check_pools(self, shapes: list[KVShape], rotaries: Sequence[Rotary]) -> None:
        if shapes == self._checked_shapes:
            return
        for op in self._kv_ops:
            if op.group >= len(shapes) or not _fits(op, shapes[op.group], rotaries):
                raise ValueError(f"pools of {shapes} are not for this model")
        self._checked_shapes = shapes


def _fits(op: ops.WriteKV | ops.Attend, shape: KVShape, rotaries: Sequence[Rotary]) -> bool:
    input_heads = shape.heads
    if isinstance(op, ops.WriteKV):
        input_heads += 0 if op.layer is None else 2 * shape.kv_heads
        if rotaries[op.rope].cos.shape[1] != shape.rotary_pairs:
            return False
    widths = (input_heads * shape.head_dim, shape.heads * shape.head_dim)
    return (op.inputs[0].width, op.output.width) == widths and (op.layer or 0) < shape.layers


def _experts(op: Op, weights: Weights) -> NativeExperts | None:
    experts = weights.experts[op.experts] if isinstance(op, ops.Experts) else None
    return experts if isinstance(experts, NativeExperts) else None


def _matrix(op: Op, weights: Weights) -> NativeMatrix | None:
    matrix: object = None
    if isinstance(op, ops.Matmul):
        matrix = weights.matrices[op.matrix]
    elif isinstance(op, ops.Logits):
        matrix = weights.tables[op.table]
    return matrix if isinstance(matrix, NativeMatrix) else None
