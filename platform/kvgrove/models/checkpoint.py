"""Checks a checkpoint against its config and hands it to a back end, one matrix at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from kvgrove.errors import StartError
from kvgrove.kernels.interface import Backend, HeadNorm
from kvgrove.models.config import ModelConfig
from kvgrove.models.decoder import Decoder, Layer
from kvgrove.models.weights import StoredTensor, list_tensors

_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"
_FINAL_NORM = "model.norm.weight"
_FLOAT_TYPES = ("F32", "BF16", "F16")
# Old versions of transformers saved the rotary frequencies, which follow from the config.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")


def load_decoder(folder: Path, config: ModelConfig, backend: Backend) -> Decoder:
    """Raises StartError, before loading anything, unless the weights are those of the config."""
    tensors = list_tensors(folder)
    if config.tied_embeddings and (either := tensors.get(_EMBEDDING) or tensors.get(_OUTPUT)):
        tensors = {_EMBEDDING: either, _OUTPUT: either} | tensors
    _check(folder, config, tensors)

    # The largest matrices go first, while their second copy fits under the finished model's size.
    shared = config.tied_embeddings and _same(tensors[_EMBEDDING], tensors[_OUTPUT])
    embedding = backend.vocabulary(tensors[_EMBEDDING].read())
    output = embedding if shared else backend.vocabulary(tensors[_OUTPUT].read())
    layers = [_load_layer(index, tensors, config, backend) for index in range(config.layers)]
    final_norm = backend.vector(tensors[_FINAL_NORM].read())
    return Decoder(config, backend, embedding, layers, final_norm, output)


def _same(first: StoredTensor, second: StoredTensor) -> bool:
    """A fine-tune may keep the tied flag and save two different matrices. Both are then used."""
    return first is second or (
        first.dtype == second.dtype and torch.equal(first.read(), second.read())
    )


def _load_layer(
    index: int, tensors: dict[str, StoredTensor], config: ModelConfig, backend: Backend
) -> Layer:
    prefix = f"model.layers.{index}"

    def vector(name: str) -> Tensor:
        return backend.vector(tensors[f"{prefix}.{name}.weight"].read())

    def stacked(kind: str, names: tuple[str, ...]) -> Tensor:
        parts = [tensors[f"{prefix}.{name}.{kind}"].read() for name in names]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def fused(*names: str) -> tuple[Tensor, Tensor | None]:
        has_bias = f"{prefix}.{names[0]}.bias" in tensors
        return stacked("weight", names), stacked("bias", names) if has_bias else None

    head_norm = None
    if config.head_norm:
        head_norm = HeadNorm(
            vector("self_attn.q_norm"), vector("self_attn.k_norm"), config.norm_eps
        )
    return Layer(
        attention_norm=vector("input_layernorm"),
        qkv=backend.linear(*fused("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
        head_norm=head_norm,
        attention_output=backend.linear(*fused("self_attn.o_proj")),
        mlp_norm=vector("post_attention_layernorm"),
        gate_up=backend.gated_linear(*fused("mlp.gate_proj", "mlp.up_proj")),
        down=backend.linear(*fused("mlp.down_proj")),
    )


def _check(folder: Path, config: ModelConfig, tensors: dict[str, StoredTensor]) -> None:
    unexpected = {name for name in tensors if not name.endswith(_DERIVED)}
    for name, shape in _expected_shapes(config):
        stored = tensors.get(name)
        if stored is None:
            raise StartError(f"The weight {name}, which config.json needs, is missing in {folder}.")
        if stored.dtype not in _FLOAT_TYPES:
            raise StartError(
                f"The weight {name} in {stored.path} has the type {stored.dtype}. "
                f"Supported: {', '.join(_FLOAT_TYPES)}."
            )
        if stored.shape != shape:
            raise StartError(
                f"The weight {name} in {stored.path} has the shape {list(stored.shape)}, "
                f"but config.json needs {list(shape)}."
            )
        unexpected.remove(name)
    if unexpected:
        names = sorted(unexpected)
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise StartError(
            f"{folder} has weights that this {config.architecture} config does not use, so the "
            f"model would run wrongly: {', '.join(names[:3])}{more}."
        )


def _expected_shapes(config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, inner = config.hidden_size, config.intermediate_size
    query_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
    linears = [
        ("self_attn.q_proj", query_size, hidden, config.qkv_bias),
        ("self_attn.k_proj", kv_size, hidden, config.qkv_bias),
        ("self_attn.v_proj", kv_size, hidden, config.qkv_bias),
        ("self_attn.o_proj", hidden, query_size, config.attention_output_bias),
        ("mlp.gate_proj", inner, hidden, config.mlp_bias),
        ("mlp.up_proj", inner, hidden, config.mlp_bias),
        ("mlp.down_proj", hidden, inner, config.mlp_bias),
    ]
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if config.head_norm:
        norms |= {"self_attn.q_norm": config.head_dim, "self_attn.k_norm": config.head_dim}

    yield _EMBEDDING, (config.vocab_size, hidden)
    yield _OUTPUT, (config.vocab_size, hidden)
    yield _FINAL_NORM, (hidden,)
    for index in range(config.layers):
        for name, outputs, inputs, has_bias in linears:
            yield f"model.layers.{index}.{name}.weight", (outputs, inputs)
            if has_bias:
                yield f"model.layers.{index}.{name}.bias", (outputs,)
        for name, size in norms.items():
            yield f"model.layers.{index}.{name}.weight", (size,)
