import pytest
import torch

from kvgrove.kernels.selection import select_backend
from kvgrove.protocol import EngineSettings


def on_gpu(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    return EngineSettings(model_folder="", device="cuda", kernels="reference", dtype=dtype)


@pytest.mark.parametrize(
    ("checkpoint", "setting", "capability", "expected"),
    [
        ("float32", "auto", (9, 0), torch.bfloat16),
        ("float32", "auto", (7, 5), torch.float16),
        ("float32", "float32", (9, 0), torch.float32),
        ("float16", "auto", (9, 0), torch.float16),
        ("bfloat16", "auto", (7, 5), torch.float16),
    ],
)
def test_auto_is_a_16_bit_type_on_a_gpu(monkeypatch, checkpoint, setting, capability, expected):
    backend, notes = select_backend(on_gpu(monkeypatch, capability, setting), checkpoint)
    assert backend.dtype == expected
    assert bool(notes) == (expected != getattr(torch, checkpoint))


@pytest.mark.parametrize(
    ("checkpoint", "setting", "capability", "expected"),
    [
        ("float16", "auto", (9, 0), torch.bfloat16),
        ("float16", "auto", (7, 5), torch.float32),
        ("bfloat16", "auto", (7, 5), torch.float32),
        ("bfloat16", "float16", (9, 0), torch.float16),
    ],
)
def test_a_model_that_overflows_float16_gets_it_only_by_name(
    monkeypatch, checkpoint, setting, capability, expected
):
    settings = on_gpu(monkeypatch, capability, setting)
    backend, [note] = select_backend(settings, checkpoint, overflows_float16=True)
    assert backend.dtype == expected
    assert "can overflow float16" in note


def test_a_cpu_keeps_a_float32_checkpoint():
    backend, _ = select_backend(EngineSettings(model_folder="", device="cpu"), "float32")
    assert backend.dtype == torch.float32
