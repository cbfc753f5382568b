"""Where the factors of 8-bit KV come from, and the engine on such a pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvgrove.errors import StartError
from kvgrove.kernels.formats import DENSE, FP8_MAX
from kvgrove.kernels.interface import Batch
from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.worker import sizing
from kvgrove.worker.kv_scales import find_formats, find_scales
from tests.engine.driving import Driver
from tests.models.running import load, new_pool, random_tokens
from tests.models.test_sharding import ThreadGroup
from tests.tiny import make_model

STORED = {
    "model.layers.0.self_attn.k_scale": torch.tensor(0.5),
    "model.layers.0.self_attn.attn.v_scale": torch.tensor([0.25], dtype=torch.bfloat16),
    "model.layers.1.self_attn.k_proj.k_scale": torch.tensor([[[1.0]], [[2.0]]]),
    "model.layers.1.self_attn.v_proj.v_scale": torch.tensor([3.0, 4.0]),
}


def model_with(folder, tensors):
    path = make_model(folder) / "model.safetensors"
    merged = {name: each.clone() for name, each in load_file(path).items()} | tensors
    save_file({name: each for name, each in merged.items() if each is not None}, path)
    return folder


def scales_of(folder, group=None):
    """[2, layers, KH]"""
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    (scales,) = find_scales(folder, load_decoder(folder, read_config(folder), backend, group))
    return scales.stacked_scales()


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_fp8_doubles_the_tokens_that_fit(tmp_path, monkeypatch, kernels):
    monkeypatch.setattr(sizing, "CPU_POOL_BYTES", 2**20)
    folder = make_model(tmp_path, "qwen3")
    settings = {"device": "cpu", "kernels": kernels, "dtype": "bfloat16", "kv_cache_tokens": None}
    plain, fp8 = (
        Driver(folder, kv_cache_dtype=kind, **settings).engine.info for kind in ("auto", "fp8")
    )
    assert (plain.capacity_tokens, fp8.capacity_tokens) == (2048, 4096)
    assert fp8.kv_cache_dtype == "fp8"


@pytest.mark.parametrize("kv_type", ["fp8", "int8"])
def test_cached_pages_give_the_answer_of_a_cold_start(tiny_model, kv_type):
    driver = Driver(tiny_model, device="cpu", kv_cache_dtype=kv_type)
    assert driver.engine.runner.pool.pools[0].shape.format != DENSE
    prompt = random_tokens(41)
    cold, warm = driver.one(prompt), driver.one(prompt)
    assert (cold.finish.cached_tokens, warm.finish.cached_tokens) == (0, 40)
    assert warm.token_ids == cold.token_ids


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_calibration_leaves_room_for_other_text(tmp_path, family):
    folder = make_model(tmp_path, family)
    decoder = load(folder)
    pool, tokens = new_pool(decoder, 32), torch.tensor(random_tokens(512))
    decoder.forward(tokens, Batch.pack([(0, 512, range(32))], 16), pool, torch.tensor([0]))
    used = pool.pools[0].storage.abs().amax((2, 3, 5)) / scales_of(folder) / FP8_MAX
    assert 1 / 16 < used.min() <= used.max() < 1 / 2


def test_smoothing_takes_back_what_a_pair_of_key_elements_has_gained(tiny_model, tmp_path):
    weights = load_file(tiny_model / "model.safetensors")
    changed = {}
    for name, factor in (("k_proj", 16), ("q_proj", 1 / 16)):
        name = f"model.layers.1.self_attn.{name}.weight"
        changed[name] = weights[name].clone()
        changed[name].view(-1, 8, changed[name].shape[1])[:, 3] *= factor
    folder = model_with(tmp_path, changed)
    [format] = find_formats("int8", folder, load(folder))
    smoothing = format.key_smoothing
    assert torch.equal(smoothing[..., :8], smoothing[..., 8:])
    assert smoothing[1, :, 3].min() >= 4
    assert smoothing[0].max() <= 2


def test_each_layer_and_head_gets_a_scale_for_its_own_size(tiny_model, tmp_path):
    name = "model.layers.1.self_attn.v_proj.weight"
    weight = load_file(tiny_model / "model.safetensors")[name].clone()
    weight[16:] *= 64
    expected = scales_of(tiny_model)
    expected[1, 1, 1] *= 64
    assert torch.equal(scales_of(model_with(tmp_path, {name: weight})), expected)


@pytest.mark.parametrize("stored", [{}, STORED], ids=["calibrated", "stored"])
def test_each_rank_has_the_scales_of_its_own_heads(tmp_path, stored):
    folder = model_with(tmp_path, stored)
    whole, parts, barrier = scales_of(folder), [None] * 4, threading.Barrier(4, timeout=300)
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda n: scales_of(folder, ThreadGroup(n, parts, barrier)), range(4))
    assert torch.equal(torch.cat(list(found), dim=2), whole.repeat_interleave(2, dim=2))


def test_a_checkpoints_own_scales_are_used(tmp_path):
    found = scales_of(model_with(tmp_path, STORED))
    assert found.tolist() == [[[0.5, 0.5], [1, 2]], [[0.25, 0.25], [3, 4]]]


def test_the_scales_that_a_checkpoint_lacks_are_measured(tiny_model, tmp_path):
    expected = scales_of(tiny_model)
    expected[0, 0], expected[1, 1] = 0.5, torch.tensor([3, 4])
    first, *_, last = STORED.items()
    assert torch.equal(scales_of(model_with(tmp_path, dict([first, last]))), expected)


def test_scales_for_a_kv_cache_of_another_type_are_not_used(tiny_model, tmp_path):
    folder = model_with(tmp_path, STORED)
    (folder / "hf_quant_config.json").write_text(
        '{"quantization": {"kv_cache_quant_algo": "NVFP4"}}'
    )
    assert torch.equal(scales_of(folder), scales_of(tiny_model))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (torch.tensor(0.0), "one positive number"),
        (torch.tensor(torch.inf), "one positive number"),
        (torch.ones(3), "each of the 2 KV heads. It has 3"),
    ],
)
def test_bad_stored_scales_are_refused(tmp_path, scale, message):
    with pytest.raises(StartError, match=message):
        scales_of(model_with(tmp_path, STORED | {"model.layers.0.self_attn.k_scale": scale}))


def test_a_model_that_overflows_is_refused(tmp_path):
    broken = {"model.layers.1.self_attn.v_proj.weight": torch.full((32, 64), torch.inf)}
    with pytest.raises(StartError, match="not finite"):
        scales_of(model_with(tmp_path, broken))
