"""These tests need a GPU to themselves: they fill its memory or time it."""

import gc
import json
import zlib
from dataclasses import dataclass

import pytest
import torch

from kvgrove.models.config import read_config
from kvgrove.models.layers.model import EMBEDDING
from kvgrove.models.sharding import Shard
from kvgrove.models.weights import checkpoint
from tests.kernels.backends import DEVICE, ON_GPU
from tests.tiny import make_model

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
# The tokenizer knows only the first ids, as where a vocabulary is padded.
SMALL = {"vocab_size": 500, "num_attention_heads": 2, "num_key_value_heads": 1}


@dataclass(frozen=True)
class DrawnTensor:
    """Stands in for a stored weight. Each read draws the same values again, on the device."""

    name: str
    shape: tuple[int, ...]
    dtype = "BF16"

    def check_shape(self, shape):
        assert self.shape == tuple(shape)

    def read(self):
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(self.name.encode()))
        values = torch.randn(self.shape, generator=generator, device=DEVICE, dtype=torch.bfloat16)
        if len(self.shape) == 1:
            return values.mul_(0.1).add_(1)
        if self.name == f"{EMBEDDING}.weight":
            return values
        # Attention is peaked, and each layer adds little, so that rounding does not snowball.
        gains = {"q_proj": 1.5, "k_proj": 1.5, "o_proj": 0.5, "down_proj": 0.25, "lm_head": 2}
        return values.mul_(gains.get(self.name.split(".")[-2], 1) * self.shape[1] ** -0.5)


@pytest.fixture
def large_model(tmp_path, monkeypatch):
    """The folder of a model of an 8B shape, whose weights never touch the disk."""
    if ON_GPU and torch.cuda.get_device_properties(DEVICE).total_memory < 21 * 2**30:
        pytest.skip("NOT CHECKED: an 8B model needs a GPU of 24 GB")
    file = make_model(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | (LLAMA_3_8B if ON_GPU else SMALL)))
    graph = Shard(read_config(tmp_path)).graph
    parts = [*graph.tables.values()]
    parts += [part for matrix in graph.matrices.values() for part in matrix.parts]
    shapes = {f"{each.name}.weight": (each.outputs, each.inputs) for each, *_ in parts}
    shapes |= {vector.name: (vector.size,) for vector, _ in graph.vectors.values()}
    tensors = {name: DrawnTensor(name, shape) for name, shape in shapes.items()}
    monkeypatch.setattr(checkpoint, "list_tensors", lambda folder: tensors)
    return tmp_path


@pytest.fixture(autouse=True)
def free_memory():
    """Runs before each test. Call it again after dropping an engine."""

    def free():
        gc.collect()
        torch.cuda.empty_cache()

    free()
    return free
