"""The GPU's sizing, with its real trial step on the CPU and made-up memory readings."""

import json
import weakref

import pytest
import torch

from benchmarks.shapes.checkpoints import SHAPES
from kvgrove.engine import cuda_graphs as graphs
from kvgrove.errors import StartError
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from kvgrove.worker import loading, sizing
from tests.engine.driving import Driver

GIB = 2**30


@pytest.mark.parametrize(("free_gib", "pool_gib"), [(64, 41), (44, 21)], ids=["alone", "shared"])
def test_the_margin_stays_free(tiny_model, monkeypatch, free_gib, pool_gib):
    readings = {
        "empty_cache": None,
        "reset_peak_memory_stats": None,
        "memory_reserved": 16 * GIB,
        "max_memory_reserved": 18 * GIB,
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, reading=reading: reading)
    recorded = weakref.WeakSet()
    monkeypatch.setattr(graphs, "recorder_for", lambda _: lambda work: recorded.add(work) or work)
    # The driver's memory for graphs shows only in what is free while they exist.
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", lambda _: ((free_gib - bool(recorded)) * GIB, 80 * GIB)
    )
    config, backend = read_config(tiny_model), ReferenceBackend(torch.device("cpu"), torch.float32)
    decoder = load_decoder(tiny_model, config, backend)
    settings = EngineSettings(model_folder="", gpu_memory_utilization=0.75)
    shape = decoder.kv_shapes(16)
    assert sizing._available_gpu_bytes(settings, decoder, shape) == pool_gib * GIB
    assert not recorded


def test_a_workers_memory_includes_its_host_tier():
    settings = EngineSettings(model_folder="", host_cache_gb=1024)
    assert sizing.host_bytes(settings, torch.device("cuda"), 0, 2**21) > 1024 * GIB


def test_running_out_of_gpu_memory_at_start_names_the_remedy(tiny_model, monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    monkeypatch.setattr(loading, "load_decoder", overflow)
    with pytest.raises(StartError, match=r"smaller model.*allocate 2 GiB"):
        Driver(tiny_model)


@pytest.mark.parametrize(
    ("shape", "isa", "given", "expected"),
    [
        ("Qwen3-8B", "amx", {}, None),
        ("gpt-oss-20b", "amx", {}, 1024),
        ("gpt-oss-20b", "avx2", {}, 512),
        ("Qwen3.5-35B-A3B", "amx", {}, 2048),
        ("Qwen3.5-35B-A3B", "avx2", {}, 1024),
        ("Qwen3.5-35B-A3B", "amx", {"max_num_batched_tokens": 64}, 64),
        ("Qwen3.5-35B-A3B", "amx", {"device": "cuda"}, None),
    ],
)
def test_a_cpus_default_step_gives_each_expert_enough_rows(
    tmp_path, monkeypatch, shape, isa, given, expected
):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape] | {"num_hidden_layers": 4}))
    monkeypatch.setattr(sizing, "supported_builds", lambda: {isa: None})
    settings = EngineSettings(**{"model_folder": "", "device": "cpu"} | given)
    fitted = sizing.fit_step_to_experts(settings, read_config(tmp_path))
    assert fitted.max_num_batched_tokens == expected
