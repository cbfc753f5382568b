"""How replicas divide one machine."""

import pytest
import torch

from kvgrove.errors import StartError
from kvgrove.protocol import EngineSettings
from kvgrove.worker import ranks, sizing
from kvgrove.worker.loading import load_engine


def test_replicas_divide_the_threads_and_the_default_pool(tiny_model, monkeypatch):
    threads = []
    monkeypatch.setattr(sizing, "CPU_POOL_BYTES", 2**22)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    alone, one_of_four = (
        load_engine(EngineSettings(model_folder=str(tiny_model), device="cpu", replicas=count)).info
        for count in (1, 4)
    )
    assert one_of_four.capacity_tokens == alone.capacity_tokens // 64 * 16
    assert threads == [2]


def test_replicas_take_gpus_in_turn_and_share_them_only_with_limited_pools(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)

    def device(index, **more):
        place = {"replicas": 3, "replica_index": index, "tensor_parallel_size": 2}
        settings = EngineSettings(model_folder="", device="cuda:1", **place, **more)
        return ranks.replica_device(settings).device

    assert [device(0), device(1), device(2, kv_cache_tokens=64)] == ["cuda:1", "cuda:3", "cuda:1"]
    with pytest.raises(StartError, match="--replicas is 3, and torch sees GPUs for 2"):
        device(2)
