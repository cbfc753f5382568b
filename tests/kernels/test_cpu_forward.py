"""The one native call for all layers, against the same kernels called one by one."""

import pytest
import torch

from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.cpu.int8 import Int8Backend
from kvgrove.kernels.cpu.library import ISAS
from kvgrove.kernels.interface import Batch, KVShape
from kvgrove.models.checkpoint import load_decoder
from kvgrove.models.config import read_config
from tests.kernels.cpu_builds import cpu_backend
from tests.tiny import VOCAB_SIZE, make_model

# More rows than one block, then decodes on a shared path beside a chunk.
STEPS = [
    ([(0, 272, range(17))], []),
    ([(0, 290, range(20, 39))], range(289, 3, -1)),
    ([(272, 1, range(18)), (290, 9, range(20, 39)), (272, 2, [*range(17), 19])], [11, 0, 9]),
    ([(273, 1, range(18))], [0]),
]


@pytest.fixture(scope="module", params=["qwen2", "qwen3"])  # biases; head norms and wider heads
def folder(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), request.param, intermediate_size=75)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def load(folder, backend, layers=2):
    config = read_config(folder)
    shape = KVShape(layers, config.heads, config.kv_heads, config.head_dim, 16)
    return load_decoder(folder, config, backend), backend.kv_pool(shape, 40)


def forward(decoder, pool, chunks, rows):
    batch = Batch.pack(chunks, 16)
    token_ids = torch.from_numpy(batch.slots * 7 % VOCAB_SIZE)
    return decoder.forward(token_ids, batch, pool, torch.tensor(rows, dtype=torch.int64))


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("kind", [CpuBackend, Int8Backend])
@pytest.mark.parametrize("isa", ISAS)
def test_fusing_changes_no_logit(folder, isa, kind, monkeypatch):
    backend = cpu_backend(isa, torch.bfloat16, kind)
    fused = load(folder, backend)
    monkeypatch.setattr(backend, "fuse", lambda *weights: None)
    apart = load(folder, backend)
    for chunks, rows in STEPS:
        assert torch.equal(forward(*fused, chunks, rows), forward(*apart, chunks, rows))


def test_steps_that_the_native_call_would_misread_are_refused(folder):
    backend = cpu_backend("portable", torch.float32)
    for rows in ([2], [-1], [1, 1]):
        with pytest.raises(ValueError, match="must differ and be below 2"):
            forward(*load(folder, backend), [(0, 2, [0])], rows)
    with pytest.raises(ValueError, match="not for this model"):
        forward(*load(folder, backend, layers=1), [(0, 2, [0])], [1])
