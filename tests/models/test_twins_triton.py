"""Each family's twin on the triton kernels, against transformers in float32."""

import threading

import pytest
import torch

from kvgrove.engine.packing import pack
from kvgrove.kernels.interface import FixedStep, Weights
from kvgrove.kernels.step_buffer import StepBuffer
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from tests.kernels.backends import needs_triton
from tests.kernels.conftest import quicker_interpreter  # noqa: F401 (a fixture)
from tests.models.running import PAGE_TOKENS, all_logits, load_on, pool_for, random_tokens
from tests.models.test_sharding import PROMPTS as RANKS_PROMPTS
from tests.models.test_sharding import logits_of_ranks
from tests.models.test_twins import assert_logits, twins  # noqa: F401 (a fixture)
from tests.models.twins import HYBRIDS, TWINS, WINDOW, cases

pytestmark = needs_triton

# In chunks of 2 WINDOW, the second step has a decode and a short chunk, both past the window.
PROMPTS = [random_tokens(2 * WINDOW + extra, seed=extra) for extra in (1, 4)]


@pytest.fixture
def twin(request, name):
    return request.getfixturevalue("twins")(name)


@pytest.mark.parametrize("name", cases(TWINS | HYBRIDS, "gpt-oss", "gemma4-small"))
def test_chunked_and_batched_past_the_window(twin):
    model, folder = twin
    assert_logits(all_logits(load_on(folder, "triton"), PROMPTS, 2 * WINDOW), model, PROMPTS)


@pytest.mark.parametrize("name", cases(TWINS | HYBRIDS, "minimax-m2"))
def test_on_two_ranks(twin, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    lock, run = threading.Lock(), InterpretedFunction.run

    def run_alone(*args, **options):
        with lock:  # the ranks are threads, and the interpreter's state is global
            return run(*args, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_alone)
    model, folder = twin
    for logits in logits_of_ranks(folder, 2, "triton"):
        assert_logits(logits, model, RANKS_PROMPTS)


@pytest.mark.parametrize("name", [*TWINS, *cases(HYBRIDS, "qwen3.5-moe", "nemotron-h")])
def test_a_decode_step_reads_no_value_on_the_host(twin, monkeypatch):
    """A CUDA graph needs that. Meta tensors have no values, so reading one raises."""
    from triton.runtime.interpreter import InterpretedFunction

    from kvgrove.kernels.triton.backend import TritonBackend

    _, folder = twin
    backend = TritonBackend(torch.device("meta"), torch.float16)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **options: None)
    with monkeypatch.context() as loading:
        loading.setattr(Weights, "scalar", lambda self, factor: 1.0)
        decoder = load_decoder(folder, read_config(folder), backend)
    pool, sequences = pool_for(decoder, 2, PAGE_TOKENS)
    chunks = [pages.chunk(5, [7]) for pages in sequences]
    batch = pack(chunks, PAGE_TOKENS, pool.layout.state_size()).batch
    step = FixedStep(2, 2, 2, 1, StepBuffer(backend.device))
    attention, state = pool.fixed_attention(step), pool.fixed_state(step, 2, 0)
    pool.load(attention, batch)
    if state is not None:
        state.load(batch.state)
        state.batch = None  # its copy on the host
    integers = torch.zeros(2, dtype=torch.int64, device="meta")
    logits = decoder.run(integers, integers, attention, None, state)
    assert logits.shape == (2, decoder.config.vocab_size)
    assert not backend.waits_for_device
