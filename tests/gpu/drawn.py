"""Models of real sizes, whose random weights are drawn on the device and never touch the disk."""

import json
import zlib
from dataclasses import dataclass

import torch

from benchmarks.shapes.checkpoints import SHAPES
from kvgrove.models.config import read_config
from kvgrove.models.layers.model import EMBEDDING
from kvgrove.models.sharding import Shard
from kvgrove.models.weights import checkpoint
from tests.kernels.backends import DEVICE
from tests.tiny import EOS_TOKEN_ID, make_model

# The tokenizer knows only the first ids, as where a vocabulary is padded.
_COMMON = {"vocab_size": 151936, "eos_token_id": EOS_TOKEN_ID, "torch_dtype": "bfloat16"}
QWEN3_8B = SHAPES["Qwen3-8B"] | _COMMON | {"num_hidden_layers": 36}
QWEN3_30B_A3B = SHAPES["Qwen3-30B-A3B"] | _COMMON | {"num_hidden_layers": 48}
QWEN3_5_35B_A3B = (
    SHAPES["Qwen3.5-35B-A3B"] | _COMMON | {"num_hidden_layers": 40, "vocab_size": 248320}
)
# Attention is peaked, and each layer adds little, so that rounding does not snowball.
_GAINS = {
    "q_proj": 1.5,
    "k_proj": 1.5,
    "o_proj": 0.5,
    "out_proj": 0.25,
    "down_proj": 0.25,
    "lm_head": 2,
}


@dataclass(frozen=True)
class DrawnTensor:
    """Stands in for a stored weight. Each read draws the same values again."""

    name: str
    shape: tuple[int, ...]
    mean: float = 0
    std: float = 0.1
    dtype = "BF16"

    def check_shape(self, shape):
        assert self.shape == tuple(shape)

    def read(self):
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(self.name.encode()))
        values = torch.empty(self.shape, device=DEVICE, dtype=torch.bfloat16)
        return values.normal_(self.mean, self.std, generator=generator)


def drawn_model(folder, config, monkeypatch):
    """Make `folder` load as a model of this config, in this process. Nothing is quantised."""
    file = make_model(folder) / "config.json"
    file.write_text(json.dumps(config))
    tensors = {each.name: each for each in drawn_tensors(folder)}
    list_tensors = checkpoint.list_tensors
    monkeypatch.setattr(
        checkpoint, "list_tensors", lambda path: tensors if path == folder else list_tensors(path)
    )
    return folder


def drawn_tensors(folder):
    graph = Shard(read_config(folder)).graph
    projections = [part.projection for part in graph.tables.values()]
    projections += [part.projection for each in graph.matrices.values() for part in each.parts]
    for experts, held in graph.experts.values():
        projections += [each for index in held for each in experts.projections(index)]
    for each in projections:
        std = _GAINS.get(each.name.split(".")[-1], 1) * each.inputs**-0.5
        shape = (each.outputs, each.inputs)
        yield DrawnTensor(f"{each.name}.weight", shape, std=1 if each.name == EMBEDDING else std)
        if each.has_bias:
            yield DrawnTensor(f"{each.name}.bias", (each.outputs,))
    for vector, _ in graph.vectors.values():
        if vector.taps:
            yield DrawnTensor(vector.name, vector.stored_shape, std=vector.taps**-0.5)
        elif vector.name and vector.name.endswith(("A_log", "dt_bias")):
            # Heads remember a few tokens, or hundreds.
            yield DrawnTensor(vector.name, vector.stored_shape, mean=-1.5, std=1)
        elif vector.name:
            yield DrawnTensor(vector.name, vector.stored_shape, mean=1 - vector.offset)
