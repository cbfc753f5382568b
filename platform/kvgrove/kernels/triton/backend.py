"""The Triton back end."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence

import torch
import triton
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.kernels.formats import DENSE, Float32, Int8, Int8KV, WeightFormat
from kvgrove.kernels.interface import (
    ExpertLayer,
    KVPool,
    KVShape,
    Launch,
    Linear,
    Vocabulary,
    Weight,
    Weights,
)
from kvgrove.kernels.ops import GLU, Activation, NormGroups, Op, Recurrence, Route, Value
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.kernels.triton import chain
from kvgrove.kernels.triton.attention import MAX_HEAD_DIM
from kvgrove.kernels.triton.matmul.experts import GroupedExperts
from kvgrove.kernels.triton.matmul.linear import TritonLinear, TritonVocabulary
from kvgrove.kernels.triton.matmul.matrix import Matrix
from kvgrove.kernels.triton.matmul.tilings import most_split_tiles
from kvgrove.kernels.triton.pool import TritonInt8Pool, TritonPool
from kvgrove.kernels.triton.recurrence import TritonRecurrence
from kvgrove.kernels.triton.routing import route
from kvgrove.kernels.weight_only import round_weight


class TritonBackend(ReferenceBackend):
    """Launches on torch's current CUDA device, which the caller sets to `device`.

    A kernel is compiled as soon as the weight or the pool that sets its sizes arrives.
    """

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
            raise StartError(
                "Triton's interpreter multiplies bfloat16 wrongly. "
                "Unset TRITON_INTERPRET, or use --dtype float16 or float32."
            )
        super().__init__(device, dtype)
        self._compiled: set[Hashable] = set()
        self._arrivals = torch.zeros(most_split_tiles(device), dtype=torch.int32, device=device)

    def linear(self, weight: Weight, bias: Tensor | None, format: WeightFormat = DENSE) -> Linear:
        return self._linear(weight, bias, format, None)

    def gated_linear(
        self,
        weight: Weight,
        bias: Tensor | None,
        format: WeightFormat = DENSE,
        glu: GLU = Activation.SILU,
    ) -> Linear:
        return self._linear(weight, bias, format, glu)

    def vocabulary(self, weight: Weight, format: WeightFormat = DENSE) -> Vocabulary:
        matrix = self._upload(weight, None, format, None, self.dtype, torch.float32)
        vocabulary = TritonVocabulary(TritonLinear(matrix, self._arrivals))
        self._compile(("vocabulary", matrix.kind), vocabulary.warm_up)
        return vocabulary

    def experts(
        self,
        gate_ups: Sequence[Linear],
        downs: Sequence[Linear],
        first_expert: int,
        self_gate: Activation | None = None,
    ) -> ExpertLayer:
        """Stacks the matrices, so they are in memory twice until the caller drops the `Linear`s."""
        gate_up_matrices, down_matrices = _uniform_matrices(gate_ups), _uniform_matrices(downs)
        if not gate_up_matrices or not down_matrices:
            return super().experts(gate_ups, downs, first_expert, self_gate)
        layer = GroupedExperts(gate_up_matrices, down_matrices, first_expert, self_gate)
        self._compile((layer.gate_ups.kind, layer.downs.kind), layer.warm_up)
        return layer

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        return chain.add_norm(residual, update, weight, eps)

    def norm_groups(self, op: NormGroups, weight: Tensor) -> Callable[[Tensor], Tensor]:
        def norm(x: Tensor) -> Tensor:
            return chain.norm_groups(x, op.group_size, weight, op.eps)

        width = len(weight)
        self._compile(("norm_groups", width, op.group_size), lambda: norm(self._row(op.output)))
        return norm

    def recurrence(self, op: Recurrence, vectors: Mapping[str, Tensor]) -> Callable[..., Tensor]:
        recurrence = TritonRecurrence(op, vectors)
        self._compile(recurrence.kind, lambda: recurrence.warm_up(self.device, self.dtype))
        return recurrence

    def can_fuse(self, op: Op, weights: Weights) -> bool:
        return isinstance(op, chain.ChainOp | Route)

    def fused_length(self, run: Sequence[Op]) -> int:
        return 1 if isinstance(run[0], Route) else chain.chain_length(run)

    def fuse(
        self,
        run: Sequence[Op],
        weights: Weights,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        dead: Container[Value] = (),
    ) -> Launch:
        if isinstance(run[0], Route):
            return self._router(run[0], weights)
        launch = chain.Chain(run, weights, inputs, outputs, dead)
        self._compile(launch.kind, lambda: launch(None, *map(self._row, inputs)))
        return launch

    def kv_pool(self, shape: KVShape, memory: Tensor) -> KVPool:
        if shape.head_dim > MAX_HEAD_DIM:
            raise StartError(
                f"The model's head_dim is {shape.head_dim}, and the triton kernels take at most "
                f"{MAX_HEAD_DIM}. Use --kernels reference."
            )
        pool_type = TritonInt8Pool if isinstance(shape.format, Int8KV) else TritonPool
        pool = pool_type(shape, memory, self.dtype)
        self._compile((shape, memory.stride(0), memory.storage_offset()), pool.warm_up)
        return pool

    def _linear(
        self, weight: Weight, bias: Tensor | None, format: WeightFormat, glu: GLU | None
    ) -> Linear:
        dtype = result_dtype = torch.float32 if isinstance(format, Float32) else self.dtype
        if isinstance(weight, Tensor) and weight.dtype == self.dtype:
            dtype = self.dtype  # products of 16-bit operands are exact in float32
        matrix = self._upload(weight, bias, format, glu, dtype, result_dtype)
        linear = TritonLinear(matrix, self._arrivals)
        self._compile(matrix.kind, linear.warm_up)
        return linear

    def _upload(
        self,
        weight: Weight,
        bias: Tensor | None,
        format: WeightFormat,
        glu: GLU | None,
        dtype: torch.dtype,
        result_dtype: torch.dtype,
    ) -> Matrix:
        if isinstance(weight, Tensor) and isinstance(format, Int8):
            weight = round_weight(weight, format, self.device)
        return Matrix.upload(weight, bias, glu, self.device, dtype, result_dtype)

    def _router(self, op: Route, weights: Weights) -> Launch:
        bias = weights.optional_vector(op.selection_bias)
        scales = weights.optional_vector(op.expert_scales)

        def launch(step: object, logits: Tensor) -> list[Tensor]:
            return [route(logits, op.routing, bias, scales)]

        [logits] = op.inputs
        kind = op.routing, logits.width, bias is None, scales is None
        self._compile(kind, lambda: launch(None, self._row(logits)))
        return launch

    def _row(self, value: Value) -> Tensor:
        dtype = torch.float32 if value.is_float32 else self.dtype
        return torch.zeros((1, value.width), dtype=dtype, device=self.device)

    def _compile(self, sizes: Hashable, launch: Callable[[], object]) -> None:
        if sizes in self._compiled or triton.knobs.runtime.interpret:
            return
        try:
            launch()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # from Triton, the C compiler that it calls, or the driver
            raise StartError(
                f"The triton kernels failed to build or launch: {error}\n"
                "--kernels reference runs without them."
            ) from error
        self._compiled.add(sizes)


def _uniform_matrices(linears: Sequence[Linear]) -> list[Matrix] | None:
    """None unless each is one matrix and all are of one kind."""
    matrices = [each.matrix for each in linears if isinstance(each, TritonLinear)]
    is_uniform = len(matrices) == len(linears) and len({each.kind for each in matrices}) == 1
    return matrices if is_uniform else None
