import pytest
import torch

from kvgrove.kernels.selection import select_backend
from kvgrove.protocol import EngineSettings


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
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    settings = EngineSettings(model_folder="", device="cuda", kernels="reference", dtype=setting)
    backend, notes = select_backend(settings, checkpoint)
    assert backend.dtype == expected
    assert bool(notes) == (expected != getattr(torch, checkpoint))


def test_a_cpu_keeps_a_float32_checkpoint():
    backend, _ = select_backend(EngineSettings(model_folder="", device="cpu"), "float32")
    assert backend.dtype == torch.float32
