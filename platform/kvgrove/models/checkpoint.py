"""Checks a checkpoint against its config and hands a rank's parts of it to a back end."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.heap import give_back_freed_memory
from kvgrove.kernels.interface import Backend, HeadNorm, Layer, Vocabulary
from kvgrove.models.config import ModelConfig
from kvgrove.models.decoder import Decoder
from kvgrove.models.group import Group
from kvgrove.models.sharding import EMBEDDING, FINAL_NORM, OUTPUT, Part, Shard
from kvgrove.models.split import added_up, whole_vocabulary
from kvgrove.models.weights import StoredTensor, list_tensors

_FLOAT_TYPES = ("F32", "BF16", "F16")
# Old versions of transformers saved the rotary frequencies, which follow from the config.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")
_KV_SCALES = (".k_scale", ".v_scale")  # only an fp8 pool reads them


def load_decoder(
    folder: Path, config: ModelConfig, backend: Backend, group: Group | None = None
) -> Decoder:
    """Raises StartError, before loading anything, unless the weights are those of the config."""
    group = group or Group()
    shard = Shard(config, group.rank, group.size)
    tensors = list_tensors(folder)
    if config.tied_embeddings and (either := tensors.get(EMBEDDING) or tensors.get(OUTPUT)):
        tensors = {EMBEDDING: either, OUTPUT: either} | tensors
    _check(folder, shard, tensors)
    parts = dict(shard.parts())

    def read(name: str) -> Tensor:
        return tensors[name].read(parts[name])

    def vocabulary(name: str) -> Vocabulary:
        return whole_vocabulary(read(name), backend, shard, group)

    # The largest matrices go first, while their second copy fits under the finished model's size.
    shared = config.tied_embeddings and _same(tensors[EMBEDDING], tensors[OUTPUT], parts[OUTPUT])
    embedding = vocabulary(EMBEDDING)
    output = embedding if shared else vocabulary(OUTPUT)
    layers = [
        _load_layer(f"model.layers.{index}", parts, read, config, backend, group)
        for index in range(config.layers)
    ]
    final_norm = backend.vector(read(FINAL_NORM))
    give_back_freed_memory()  # the loader's copies
    return Decoder(shard, group, backend, embedding, layers, final_norm, output)


def _same(first: StoredTensor, second: StoredTensor, part: Part) -> bool:
    """A fine-tune may keep the tied flag and save two different matrices. Both are then used."""
    return first is second or (
        first.dtype == second.dtype and torch.equal(first.read(part), second.read(part))
    )


def _load_layer(
    prefix: str,
    parts: dict[str, Part],
    read: Callable[[str], Tensor],
    config: ModelConfig,
    backend: Backend,
    group: Group,
) -> Layer:
    def vector(name: str) -> Tensor:
        return backend.vector(read(f"{prefix}.{name}.weight"))

    def stacked(kind: str, names: tuple[str, ...]) -> Tensor:
        pieces = [read(f"{prefix}.{name}.{kind}") for name in names]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def fused(*names: str) -> tuple[Tensor, Tensor | None]:
        bias = parts.get(f"{prefix}.{names[0]}.bias")
        return stacked("weight", names), stacked("bias", names) if bias and bias.kept else None

    head_norm = None
    if config.head_norm:
        head_norm = HeadNorm(
            vector("self_attn.q_norm"), vector("self_attn.k_norm"), config.norm_eps
        )
    return Layer(
        attention_norm=vector("input_layernorm"),
        qkv=backend.linear(*fused("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
        head_norm=head_norm,
        attention_output=added_up(backend.linear(*fused("self_attn.o_proj")), group),
        mlp_norm=vector("post_attention_layernorm"),
        gate_up=backend.gated_linear(*fused("mlp.gate_proj", "mlp.up_proj")),
        down=added_up(backend.linear(*fused("mlp.down_proj")), group),
    )


def _check(folder: Path, shard: Shard, tensors: dict[str, StoredTensor]) -> None:
    unexpected = {name for name in tensors if not name.endswith(_DERIVED + _KV_SCALES)}
    for name, part in shard.parts():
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
