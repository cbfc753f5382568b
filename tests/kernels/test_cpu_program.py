"""The one native call for a step's operations, against the same kernels called one by one."""

from dataclasses import replace

import pytest
import torch

from kvgrove.kernels.cpu import library, program
from kvgrove.kernels.cpu.library import ISAS
from kvgrove.kernels.formats import DENSE, INT8
from kvgrove.kernels.interface import Batch
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from tests.kernels.cpu_builds import cpu_backend
from tests.models.running import all_logits, random_tokens
from tests.models.twins import make_twin, save_twin
from tests.tiny import VOCAB_SIZE, make_model

# More rows than one block, then decodes on a shared path beside a chunk.
STEPS = [
    ([(0, 272, range(17))], []),
    ([(0, 290, range(20, 39))], range(289, 3, -1)),
    ([(272, 1, range(18)), (290, 9, range(20, 39)), (272, 2, [*range(17), 19])], [11, 0, 9]),
    ([(273, 1, range(18))], [0]),
]


# Between them, they have every operation.
@pytest.fixture(scope="module", params=["gpt-oss", "gemma4-small", "laguna", "minimax-m2"])
def folder(request, tmp_path_factory):
    return save_twin(make_twin(request.param), tmp_path_factory.mktemp("model"))


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def load(folder, backend, weight_format=DENSE):
    return load_decoder(folder, read_config(folder), backend, weight_format=weight_format)


def new_pool(decoder, **changes):
    shapes = [replace(shape, **changes) for shape in decoder.kv_shapes(16)]
    return KVCache(decoder.backend, shapes, 40)


def forward(decoder, pool, chunks, rows):
    batch = Batch.pack(chunks, 16)
    token_ids = torch.from_numpy(batch.slots * 7 % VOCAB_SIZE)
    return decoder.forward(token_ids, batch, pool, torch.tensor(rows, dtype=torch.int64))


def assert_fusing_changes_no_logit(fused, tolerance=0):
    apart = fused.unfused()
    fused_pool, other_pool = new_pool(fused), new_pool(apart)
    for chunks, rows in STEPS:
        expected = forward(apart, other_pool, chunks, rows)
        actual = forward(fused, fused_pool, chunks, rows)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("weight_format", [DENSE, INT8], ids=["dense", "int8"])
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "granite"])  # biases, head norms, scaling
def test_fusing_changes_no_logit(tmp_path, family, isa, weight_format):
    folder = make_model(tmp_path, family, intermediate_size=75)
    assert_fusing_changes_no_logit(load(folder, cpu_backend(isa, torch.bfloat16), weight_format))


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("isa", ISAS)
def test_native_operations_equal_their_torch_twins(folder, isa):
    assert_fusing_changes_no_logit(load(folder, cpu_backend(isa, torch.float32)), 1e-4)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("kind", program.KINDS, ids=lambda kind: kind.__name__)
def test_an_operation_with_no_native_kernel_runs_between_native_calls(folder, kind, monkeypatch):
    monkeypatch.delitem(program.KINDS, kind)
    assert_fusing_changes_no_logit(load(folder, cpu_backend("portable", torch.float32)), 1e-4)


def test_a_step_is_one_native_call(folder, monkeypatch):
    calls, run = [], program.NativeProgram.__call__
    monkeypatch.setattr(
        program.NativeProgram, "__call__", lambda *given: calls.append(given) or run(*given)
    )
    decoder = load(folder, cpu_backend("portable", torch.float32))
    forward(decoder, new_pool(decoder), [(0, 2, [0])], [1])
    assert len(calls) == len(decoder.weights.tables) - 1  # it starts anew after an embedding


def test_steps_that_the_native_call_would_misread_are_refused(folder):
    decoder = load(folder, cpu_backend("portable", torch.float32))
    for rows in ([2], [-1], [1, 1]):
        with pytest.raises(ValueError, match="must differ and be below 2"):
            forward(decoder, new_pool(decoder), [(0, 2, [0])], rows)
    for changes in ({"kv_heads": 1}, {"unrotated_dim": 2}):
        with pytest.raises(ValueError, match="not for this model"):
            forward(decoder, new_pool(decoder, **changes), [(0, 2, [0])], [1])


def test_python_packs_by_the_sizes_of_the_native_interface():
    native = library.load(library.supported_builds()["portable"])
    assert native.kAbiPanelColumns == library.PANEL_COLUMNS
    assert native.kAbiStripColumns == library.STRIP_COLUMNS


# Between them, they have every operation of the models that keep a recurrent state.
@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("name", ["qwen3.5-moe", "nemotron-h-latent", "lfm2"])
def test_a_hybrid_models_step_is_one_native_call_with_the_logits_of_torch(
    tmp_path, name, monkeypatch
):
    calls, run = [], program.NativeProgram.__call__
    monkeypatch.setattr(
        program.NativeProgram, "__call__", lambda *given: calls.append(given) or run(*given)
    )
    folder = save_twin(make_twin(name), tmp_path)
    fused = load(folder, cpu_backend("portable", torch.float32))
    prompts = [random_tokens(281), random_tokens(20, seed=1)]
    expected = all_logits(fused.unfused(), prompts, chunk_tokens=280)
    torch.testing.assert_close(all_logits(fused, prompts, 280), expected, atol=1e-4, rtol=0)
    assert len(calls) == 2
