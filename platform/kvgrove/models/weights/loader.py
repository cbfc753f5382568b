"""Checks a checkpoint against its config and hands a rank's parts of it to a back end."""

import operator
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.kernels.formats import DENSE, FLOAT32, WeightFormat
from kvgrove.kernels.interface import Backend, ExpertLayer, Linear, Vocabulary, Weight, Weights
from kvgrove.kernels.ops import Activation
from kvgrove.kernels.packed import Packed
from kvgrove.models.config import ModelConfig
from kvgrove.models.decoder import Decoder
from kvgrove.models.group import Group
from kvgrove.models.layers.model import EMBEDDING, OUTPUT
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.checkpoint import Checkpoint
from kvgrove.models.weights.declarations import ExpertWeights, Indices, Matrix, Part, Vector
from kvgrove.models.weights.experts import find_experts
from kvgrove.models.weights.files import FLOAT_TYPES
from kvgrove.models.weights.matrices import (
    as_index,
    dequantize,
    make_linear,
    take_columns,
    take_rows,
)
from kvgrove.models.weights.precision import Precision
from kvgrove.models.weights.readers.find import find_matrix
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix
from kvgrove.models.weights.split_vocabulary import SplitVocabulary
from kvgrove.models.weights.threads import Map, repacking_threads
from kvgrove.system.heap import give_back_freed_memory

T = TypeVar("T")


def load_decoder(
    folder: Path,
    config: ModelConfig,
    backend: Backend,
    group: Group | None = None,
    weight_format: WeightFormat = DENSE,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Decoder:
    """Raises StartError, before loading anything, unless the weights are those of the config."""
    group = group or Group()
    shard = Shard(config, group.rank, group.size)
    checkpoint = Checkpoint(folder, config)
    weights = _Loader(checkpoint, shard, backend, group, weight_format, on_progress).load()
    give_back_freed_memory()  # the loader's copies
    on_progress(1.0)
    return Decoder(shard, group, backend, weights)


class _Loader:
    """Each `_find` method checks a weight's tensors, and returns the function that loads it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        shard: Shard,
        backend: Backend,
        group: Group,
        weight_format: WeightFormat,
        on_progress: Callable[[float], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._shard = shard
        self._backend = backend
        self._group = group
        self._precision = Precision(weight_format, shard.graph)
        self._on_progress = on_progress
        self._total_values = shard.parameters
        self._loaded_values = 0
        self._counting = threading.Lock()

    def load(self) -> Weights:
        graph = self._shard.graph
        shared_table = self._find_shared_table()
        # The largest go first, while their pages of the file fit under the model's final size.
        largest_first = sorted(graph.tables.items(), key=lambda each: -each[1].values)
        outputs = (OUTPUT, EMBEDDING) if shared_table else (OUTPUT,)
        tables = {name: self._find_table(part, name in outputs) for name, part in largest_first}
        matrices = {name: self._find_matrix(matrix) for name, matrix in graph.matrices.items()}
        vectors = {name: self._find_vector(*each) for name, each in graph.vectors.items()}
        experts = {name: self._find_experts(*each) for name, each in graph.experts.items()}
        self._checkpoint.check_all_claimed(self._shard.config.architecture)

        if shared_table:
            del tables[OUTPUT]
        with repacking_threads(self._backend.device) as parallel_map:
            loaded_tables = _load_all(tables, map)
            loaded_tables.setdefault(OUTPUT, loaded_tables[EMBEDDING])
            return Weights(
                loaded_tables,
                _load_all(matrices, parallel_map),
                _load_all(vectors, map),
                {name: load(parallel_map) for name, load in experts.items()},
            )

    def _find_shared_table(self) -> bool:
        """Whether one matrix is both embedding and output. It may be stored under either name.

        A fine-tune may keep the tied flag and save two different matrices. Both are then used.
        """
        tensors = self._checkpoint.tensors
        names = [f"{EMBEDDING}.weight", f"{OUTPUT}.weight"]
        has_output = any(name.startswith(f"{OUTPUT}.") for name in tensors)
        if not self._shard.config.model.tied_embeddings:
            return False
        if names[0] not in tensors and names[1] in tensors:
            tensors[names[0]] = tensors[names[1]]
        if names[0] in tensors and not has_output:
            tensors[names[1]] = tensors[names[0]]
        first, second = (tensors.get(name) for name in names)
        if first is None or second is None:
            return False
        return first is second or (first.dtype in FLOAT_TYPES and first.has_bytes_of(second))

    def _find_part(self, part: Part) -> Callable[[], Weight]:
        projection = part.projection
        shape = (projection.outputs, projection.inputs)
        read = find_matrix(StoredMatrix(self._checkpoint, projection.name, shape))

        def load() -> Weight:
            self._count(part.values)
            rows = take_rows(read(), as_index(part.rows))
            try:
                return take_columns(rows, part.columns)
            except ValueError as error:
                raise StartError(
                    f"The quantised weight {projection.name} cannot be split among "
                    f"{self._group.size} ranks: {error}. Lower --tensor-parallel-size."
                ) from None

        return load

    def _find_bias(self, part: Part) -> Callable[[], Tensor | None]:
        projection = part.projection
        if not projection.has_bias:
            return lambda: None
        stored = self._checkpoint.claim(f"{projection.name}.bias", (projection.outputs,))
        return lambda: stored.read()[as_index(part.rows)] if part.adds_bias else None

    def _find_table(self, part: Part, gives_logits: bool) -> Callable[[], Vocabulary]:
        read = self._find_part(part)

        def load() -> Vocabulary:
            rows = read()
            is_only_output = part.projection.name == OUTPUT
            if isinstance(rows, Packed) and not (is_only_output and rows.input_order is None):
                rows = dequantize(rows, self._backend.dtype)
            table = self._backend.vocabulary(rows, self._precision.of_table(gives_logits))
            if self._group.size == 1:
                return table
            assert isinstance(part.rows, range)
            return SplitVocabulary(table, part.rows, part.projection.outputs, self._group)

        return load

    def _find_matrix(self, matrix: Matrix) -> Callable[[], Linear]:
        weights = [self._find_part(part) for part in matrix.parts]
        biases = [self._find_bias(part) for part in matrix.parts]

        def load() -> Linear:
            parts = [read() for read in weights]
            if matrix.is_float32:
                parts = [dequantize(each, torch.float32) for each in parts]
            weight_format = FLOAT32 if matrix.is_float32 else self._precision.of_stack(matrix.parts)
            read_biases = [read() for read in biases]
            return make_linear(self._backend, parts, read_biases, weight_format, matrix.glu)

        return load

    def _find_vector(self, vector: Vector, kept: Indices) -> Callable[[], Tensor]:
        stored = self._checkpoint.claim(vector.name, vector.stored_shape) if vector.name else None

        def load() -> Tensor:
            values = stored.read().float().flatten() if stored else torch.zeros(vector.size)
            values = (values + vector.offset) * vector.factor
            return self._backend.vector(values[as_index(kept)])

        return load

    def _find_experts(self, declared: ExpertWeights, kept: range) -> Callable[[Map], ExpertLayer]:
        read = find_experts(self._checkpoint, declared)
        backend = self._backend
        *_, up_format, down_format = map(self._precision.of_projection, declared.projections(0))

        def load_one(index: int) -> tuple[Linear, Linear]:
            weights, biases = read(index)
            gate_up = make_linear(backend, weights[:-1], biases[:-1], up_format, declared.glu)
            down = make_linear(backend, weights[-1:], biases[-1:], down_format)
            self._count(declared.values_of_one)
            return gate_up, down

        def load(parallel_map: Map) -> ExpertLayer:
            gate_ups, downs = zip(*parallel_map(load_one, kept), strict=True)
            if declared.glu is None:
                return backend.experts(gate_ups, downs, kept.start, self_gate=Activation.RELU)
            return backend.experts(gate_ups, downs, kept.start)

        return load

    def _count(self, values: int) -> None:
        with self._counting:
            self._loaded_values += values
            self._on_progress(min(self._loaded_values / self._total_values, 1.0))


def _load_all(loaders: dict[str, Callable[[], T]], parallel_map: Map) -> dict[str, T]:
    return dict(zip(loaders, parallel_map(operator.call, loaders.values()), strict=True))
