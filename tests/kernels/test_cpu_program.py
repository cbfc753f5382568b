"""The one native call for a step's operations, against the same kernels called one by one."""

from dataclasses import replace

import pytest
import torch

from kvgrove.kernels.cpu import library, program
from kvgrove.kernels.cpu.library import ISAS
from kvgrove.kernels.formats import DENSE, INT8
from kvgrove.kernels.interface import Batch
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from tests.kernels.cpu_builds import cpu_backend
from tests.tiny import VOCAB_SIZE, make_model

# More rows than one block, then decodes on a shared path beside a chunk.
STEPS = [
    ([(0, 272, range(17))], []),
    ([(0, 290, range(20, 39))], range(289, 3, -1)),
    ([(272, 1, range(18)), (290, 9, range(20, 39)), (272, 2, [*range(17), 19])], [11, 0, 9]),
    ([(273, 1, range(18))], [0]),
]


# Biases; head norms and wider heads; scaling between the kernels.
@pytest.fixture(scope="module", params=["qwen2", "qwen3", "granite"])
def folder(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), request.param, intermediate_size=75)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def load(folder, backend, weight_format=DENSE):
    return load_decoder(folder, read_config(folder), backend, weight_format=weight_format)


def new_pool(decoder, **changes):
    return decoder.backend.kv_pool(replace(decoder.kv_shape(16), **changes), 40)


def forward(decoder, pool, chunks, rows):
    batch = Batch.pack(chunks, 16)
    token_ids = torch.from_numpy(batch.slots * 7 % VOCAB_SIZE)
    return decoder.forward(token_ids, batch, pool, torch.tensor(rows, dtype=torch.int64))


def assert_fusing_changes_no_logit(fused):
    apart = fused.unfused()
    fused_pool, other_pool = new_pool(fused), new_pool(apart)
    for chunks, rows in STEPS:
        expected = forward(apart, other_pool, chunks, rows)
        assert torch.equal(forward(fused, fused_pool, chunks, rows), expected)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("weight_format", [DENSE, INT8], ids=["dense", "int8"])
@pytest.mark.parametrize("isa", ISAS)
def test_fusing_changes_no_logit(folder, isa, weight_format):
    assert_fusing_changes_no_logit(load(folder, cpu_backend(isa, torch.bfloat16), weight_format))


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("kind", program.KINDS, ids=lambda kind: kind.__name__)
def test_an_operation_with_no_native_kernel_runs_between_native_calls(folder, kind, monkeypatch):
    monkeypatch.delitem(program.KINDS, kind)
    assert_fusing_changes_no_logit(load(folder, cpu_backend("portable", torch.float32)))


def test_a_step_is_one_native_call(folder, monkeypatch):
    calls, run = [], program.NativeProgram.__call__
    monkeypatch.setattr(
        program.NativeProgram, "__call__", lambda *given: calls.append(given) or run(*given)
    )
    decoder = load(folder, cpu_backend("portable", torch.float32))
    forward(decoder, new_pool(decoder), [(0, 2, [0])], [1])
    assert len(calls) == 1


def test_steps_that_the_native_call_would_misread_are_refused(folder):
    decoder = load(folder, cpu_backend("portable", torch.float32))
    for rows in ([2], [-1], [1, 1]):
        with pytest.raises(ValueError, match="must differ and be below 2"):
            forward(decoder, new_pool(decoder), [(0, 2, [0])], rows)
    for changes in ({"layers": 1}, {"kv_heads": 1}):
        with pytest.raises(ValueError, match="not for this model"):
            forward(decoder, new_pool(decoder, **changes), [(0, 2, [0])], [1])


def test_python_packs_by_the_sizes_of_the_native_interface():
    native = library.load(library.supported_builds()["portable"])
    assert native.kAbiPanelColumns == library.PANEL_COLUMNS
    assert native.kAbiStripColumns == library.STRIP_COLUMNS
