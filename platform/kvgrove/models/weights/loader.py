"""Checks a checkpoint against its config and hands a rank's parts of it to a back end."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgrove.errors import StartError
from kvgrove.kernels.formats import DENSE, WeightFormat
from kvgrove.kernels.interface import Backend, Linear, Vocabulary, Weights
from kvgrove.models.config import ModelConfig
from kvgrove.models.decoder import Decoder
from kvgrove.models.group import Group
from kvgrove.models.layers.model import EMBEDDING, OUTPUT
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.declarations import Matrix, Part
from kvgrove.models.weights.files import StoredTensor, list_tensors
from kvgrove.models.weights.split_vocabulary import SplitVocabulary
from kvgrove.system.heap import give_back_freed_memory

_FLOAT_TYPES = ("F32", "BF16", "F16")
# Old versions of transformers saved the rotary frequencies, which follow from the config.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")
_KV_SCALES = (".k_scale", ".v_scale")  # only an fp8 pool reads them


def load_decoder(
    folder: Path,
    config: ModelConfig,
    backend: Backend,
    group: Group | None = None,
    weight_format: WeightFormat = DENSE,
) -> Decoder:
    """Raises StartError, before loading anything, unless the weights are those of the config."""
    group = group or Group()
    shard = Shard(config, group.rank, group.size)
    graph, is_tied = shard.graph, config.model.tied_embeddings
    tensors = list_tensors(folder)
    if is_tied and (either := tensors.get(EMBEDDING) or tensors.get(OUTPUT)):
        tensors = {EMBEDDING: either, OUTPUT: either} | tensors
    _check(folder, shard, tensors)

    def read(*names: str) -> Tensor:
        pieces = [tensors[name].read(graph.parts[name]) for name in names]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def load_table(name: str) -> Vocabulary:
        rows = read(name)
        if group.size == 1:
            return backend.vocabulary(rows, weight_format)
        token_ids = graph.token_ids(config.vocab_size)
        if missing := len(token_ids) - len(rows):
            rows = pad(rows, (0, 0, 0, missing))
        part = backend.vocabulary(rows, weight_format)
        return SplitVocabulary(part, token_ids, config.vocab_size, group)

    def load_matrix(matrix: Matrix) -> Linear:
        make = backend.gated_linear if matrix.is_gated else backend.linear
        bias = read(*matrix.biases) if matrix.biases else None
        return make(read(*matrix.weights), bias, weight_format)

    # The largest matrices go first, while their second copy fits under the finished model's size.
    is_shared = is_tied and _same(tensors[EMBEDDING], tensors[OUTPUT], graph.parts[OUTPUT])
    tables = {name: load_table(name) for name in graph.tables if not (is_shared and name == OUTPUT)}
    tables.setdefault(OUTPUT, tables[EMBEDDING])
    matrices = {name: load_matrix(matrix) for name, matrix in graph.matrices.items()}
    vectors = {name: backend.vector(read(name)) for name in graph.vectors}
    give_back_freed_memory()  # the loader's copies
    return Decoder(shard, group, backend, Weights(tables, matrices, vectors))


def _same(first: StoredTensor, second: StoredTensor, part: Part) -> bool:
    """A fine-tune may keep the tied flag and save two different matrices. Both are then used."""
    return first is second or (
        first.dtype == second.dtype and torch.equal(first.read(part), second.read(part))
    )


def _check(folder: Path, shard: Shard, tensors: dict[str, StoredTensor]) -> None:
    unexpected = {name for name in tensors if not name.endswith(_DERIVED + _KV_SCALES)}
    for name, part in shard.graph.parts.items():
        stored = tensors.get(name)
        if stored is None:
            raise StartError(f"The weight {name}, which config.json needs, is missing in {folder}.")
        if stored.dtype not in _FLOAT_TYPES:
            raise StartError(
                f"The weight {name} in {stored.path} has the type {stored.dtype}. "
                f"Supported: {', '.join(_FLOAT_TYPES)}."
            )
        if stored.shape != part.stored_shape:
            raise StartError(
                f"The weight {name} in {stored.path} has the shape {list(stored.shape)}, "
                f"but config.json needs {list(part.stored_shape)}."
            )
        unexpected.remove(name)
    if unexpected:
        names = sorted(unexpected)
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise StartError(
            f"{folder} has weights that this {shard.config.architecture} config does not use, "
            f"so the model would run wrongly: {', '.join(names[:3])}{more}."
        )
