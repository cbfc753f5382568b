"""These tests need a GPU to themselves: they fill its memory or time it."""

import gc
import sys

import pytest
import torch

from tests.gpu.drawn import QWEN3_8B, drawn_model
from tests.gpu.exclusive.timing import seconds
from tests.kernels.backends import DEVICE, ON_GPU

SMALL = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 4096,
}
COPIED_BYTES, MATMUL_SIDE = (2**31, 8192) if ON_GPU else (2**20, 64)


def free():
    """Give back the memory of dead engines. pytest keeps a failed test's frames in `sys`."""
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def large_model(tmp_path, monkeypatch):
    """The folder of a model of Qwen3-8B's shape, or without a GPU a tiny one."""
    if ON_GPU and torch.cuda.get_device_properties(DEVICE).total_memory < 21 * 2**30:
        pytest.skip("NOT CHECKED: an 8B model needs a GPU of 24 GB")
    return drawn_model(tmp_path / "large", QWEN3_8B if ON_GPU else QWEN3_8B | SMALL, monkeypatch)


@pytest.fixture(scope="session")
def bandwidth():
    """Bytes read and written a second by a large copy."""
    free()
    source = torch.randn(COPIED_BYTES // 4, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * COPIED_BYTES / seconds(lambda: target.copy_(source))


@pytest.fixture(scope="session")
def matmul_rate():
    """Floating-point operations a second in a large bfloat16 matmul of random values."""
    free()
    left, right = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, device=DEVICE, dtype=torch.bfloat16)
    return 2 * MATMUL_SIDE**3 / seconds(lambda: left @ right.T)


@pytest.fixture
def report(request):
    """Records a benchmark's line. The target is a least ratio, or with `at_most` a greatest."""

    def report(name, figures, ratio=None, target=None, *, at_most=False):
        line = f"{name}: {figures}"
        if ratio is not None:
            line += f", ratio {ratio:.2f}"
        if target is not None:
            is_met = ratio <= target if at_most else ratio >= target
            bound = "at most" if at_most else "at least"
            line += f" (target {bound} {target:g}: {'met' if is_met else 'MISSED'})"
        place = torch.cuda.get_device_name(DEVICE) if ON_GPU else "interpreter, meaningless"
        request.node.user_properties.append(("speed", f"[{place}] {line}"))

    return report


@pytest.fixture(autouse=True)
def free_memory():
    """Runs before each test. Call it again after dropping an engine."""
    free()
    return free
