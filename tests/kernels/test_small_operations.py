"""The Triton back end's router and chains of small operations, against plain torch."""

import pytest
import torch

from kvgrove.kernels import ops
from kvgrove.kernels.functions import route
from kvgrove.kernels.interface import StepInputs, Weights
from kvgrove.kernels.ops import Activation, Routing, Value
from kvgrove.models.executor import Executor
from kvgrove.models.group import Group
from tests.kernels.backends import (
    DEVICE,
    TRITON_DTYPES,
    entries,
    needs_triton,
    triton_backend,
)
from tests.kernels.stepping import activation, assert_close, exact_backend, random

pytestmark = needs_triton

ROUTINGS = {  # experts, routing, whether it has a selection bias and scales
    "softmax": (256, Routing(8), False),
    "unnormalized": (10, Routing(3, normalizes=False), False),
    "biased": (72, Routing(6, uses_sigmoid=True, scale=2.5), True),
    "grouped": (15, Routing(4, uses_sigmoid=True, groups=3, top_groups=2), True),
    "softmax-grouped": (32, Routing(2, groups=8, top_groups=3), False),
}
TOKENS, WIDTH = 9, 240


def routes_of(name, logits):
    """From the kernel and from torch."""
    from kvgrove.kernels.triton import routing

    experts, rule, has_vectors = ROUTINGS[name]
    vectors = (random(2, experts, seed=1).to(DEVICE) / 4).clone() if has_vectors else (None, None)
    arguments = logits.to(DEVICE), rule, *vectors
    return routing.route(*arguments), route(*arguments)


@pytest.mark.parametrize("name", ROUTINGS)
def test_routes(name):
    logits = torch.randn(TOKENS, ROUTINGS[name][0], generator=torch.Generator().manual_seed(0))
    assert_close(*routes_of(name, 2 * logits), torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
@pytest.mark.parametrize("name", ["unnormalized", "grouped"])
def test_ties_and_nan_are_routed_to_experts_that_exist_and_differ(name):
    """The rows that pad a CUDA graph hold anything, and the experts' kernels index by routes."""
    experts, rule, _ = ROUTINGS[name]
    all_bits_set = torch.tensor([-1], dtype=torch.int32).view(torch.float32)
    values = torch.cat((torch.tensor([0.0, torch.nan, torch.inf, -torch.inf]), all_bits_set))
    routes, _ = routes_of(name, values[:, None].repeat(1, experts))
    for chosen in routes[:, : rule.top_k].tolist():
        assert len(set(chosen) & set(range(experts))) == rule.top_k


def shared_expert(x, y, z, gate):
    """Each program comes with its launches. Only its last output is read afterwards."""
    return 1, [
        ops.Gate((y, gate), y, Activation.SIGMOID),
        ops.Add((z, y), z),
        ops.AddNorm((x, z), Value(WIDTH), "weight", 0.05),
    ]


def post_norm_and_scale(x, y, z, gate):
    normed, result = Value(WIDTH), Value(WIDTH)
    return 2, [
        ops.AddNorm((y,), normed, "weight", 0.05),
        ops.Add((x, normed), x),
        ops.Scale((x,), x, 0.7),
        ops.AddNorm((x,), result, "weight", 1e-3),
        ops.Add((result, x), result),
    ]


def norms_of_two_sizes(x, y, z, gate):
    return 2, [
        ops.Gate((x, y), x, Activation.SILU),
        ops.NormGroups((x,), x, 20, "weight", 1e-3),
        ops.Gate((x, z), x, Activation.GELU),
        ops.AddNorm((x,), Value(WIDTH), "weight", 1e-3),
    ]


def results_that_are_read_again(x, y, z, gate):
    return 3, [
        ops.Gate((y, y), y, Activation.RELU),
        ops.SoftCap((y,), y, 1.5),
        ops.Add((x, y), x),
        ops.Gate((z, x), z, Activation.SOFTPLUS),
        ops.Add((y, z), y),
        ops.Gate((y, z), y, Activation.IDENTITY),
    ]


def run_program(backend, make_program):
    """Its inputs come from embeddings, which give new tensors."""

    class Table:
        def __init__(self, value, seed):
            self.rows = random(TOKENS, value.width, seed=seed) / 2
            self.is_float32 = value.is_float32

        def embed(self, token_ids):
            if self.is_float32:
                return self.rows.to(backend.device)
            return activation(backend, self.rows)

    values = [Value(WIDTH), Value(WIDTH), Value(WIDTH), Value(3, is_float32=True)]
    tables = {str(seed): Table(value, seed) for seed, value in enumerate(values)}
    launches, program = make_program(*values)
    embeds = [ops.Embed((), value, name) for value, name in zip(values, tables, strict=True)]
    weights = Weights(tables, {}, {"weight": backend.vector(1 + random(WIDTH, seed=9) / 8)}, {})
    executor = Executor([*embeds, *program], backend, weights, Group(), fuses=True)
    result = executor.run(StepInputs(None, [], [], None))
    return result, len(executor._calls) - len(embeds) == launches


@pytest.mark.parametrize("make_backend", entries("triton", triton_backend, TRITON_DTYPES))
@pytest.mark.parametrize(
    "make_program",
    [shared_expert, post_norm_and_scale, norms_of_two_sizes, results_that_are_read_again],
)
def test_chains(make_backend, make_program):
    backend = make_backend()
    actual, has_its_launches = run_program(backend, make_program)
    assert has_its_launches
    assert actual.dtype == backend.activation_dtype
    assert_close(actual, run_program(exact_backend(), make_program)[0], backend.dtype)
