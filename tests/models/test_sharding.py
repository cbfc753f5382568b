"""Ranks as threads of one process. tests/worker/test_ranks.py has real ones."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvgrove.errors import StartError
from kvgrove.kernels.selection import WEIGHT_FORMATS, select_backend
from kvgrove.models.config import read_config
from kvgrove.models.group import Group
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from kvgrove.settings import load_settings
from kvgrove.worker import ranks
from tests.models.running import all_logits, load, random_tokens
from tests.tiny import FAMILIES, LLAMA_3_70B, make_model

VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied-odd-vocabulary": ("qwen2", {"tie_word_embeddings": True, "vocab_size": 385}),
    "ungrouped": ("llama", {"num_attention_heads": 8, "num_key_value_heads": 8}),
}
# The first and last tokens of each rank's part of the vocabulary, too.
PROMPTS = [random_tokens(20), [0, 95, 96, 97, 191, 192, 193, 194, 287, 288, 290, 291, 383]]


class ThreadGroup(Group):
    def __init__(self, rank, parts, barrier):
        self.rank, self.size = rank, len(parts)
        self._parts, self._barrier = parts, barrier

    def gather(self, part):
        self._parts[self.rank] = part
        self._barrier.wait()
        parts = torch.stack(self._parts)
        self._barrier.wait()
        return parts

    def all_reduce(self, partial):
        return self.gather(partial).sum(0)


def logits_of_ranks(folder, size, kernels, **options):
    parts, barrier = [None] * size, threading.Barrier(size)
    settings = EngineSettings(model_folder=str(folder), device="cpu", kernels=kernels, **options)

    def run(rank):
        try:
            backend, _ = select_backend(settings, "float32")
            group = ThreadGroup(rank, parts, barrier)
            weight_format = WEIGHT_FORMATS[settings.quantization]
            decoder = load_decoder(folder, read_config(folder), backend, group, weight_format)
            return all_logits(decoder, PROMPTS, 16)
        except threading.BrokenBarrierError:
            return None  # another rank has the error to show
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


def save_config(folder, **overrides):
    (folder / "config.json").write_text(json.dumps(LLAMA_3_70B | overrides))
    return read_config(folder)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_rank_gets_the_logits_of_the_whole_model(tmp_path, variant):
    family, overrides = VARIANTS[variant]
    folder = make_model(tmp_path, family, **overrides)
    expected = all_logits(load(folder), PROMPTS)
    # Four ranks are more than the tiny model's two KV heads.
    for size, kernels in ((2, "reference"), (4, "auto")):
        for logits in logits_of_ranks(folder, size, kernels):
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_the_production_configuration_gives_each_of_eight_gpus_an_eighth(tmp_path, monkeypatch):
    config = save_config(tmp_path)
    flags = {
        "tensor_parallel_size": "8",
        "kv_cache_dtype": "fp8",
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": "8192",
        "max_num_seqs": "256",
        "gpu_memory_utilization": "0.92",
        "block_size": "16",
        "preemption_mode": "recompute",
    }
    settings = load_settings(flags, {}).for_engine(tmp_path)
    assert settings == EngineSettings(
        model_folder=str(tmp_path),
        tensor_parallel_size=8,
        kv_cache_dtype="fp8",
        max_num_batched_tokens=8192,
        max_num_seqs=256,
        gpu_memory_utilization=0.92,
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    ranks.check_ranks(settings)
    assert Shard(config).parameters == 70_553_706_496
    for rank in range(8):
        assert ranks.place_rank(settings, rank).device == f"cuda:{rank}"
        shard = Shard(config, rank, 8)
        [group], graph = shard.kv_groups, shard.graph
        assert (group.num_heads, list(group.kv_heads)) == (8, [rank])
        parts = [part for matrix in graph.matrices.values() for part in matrix.parts]
        assert {
            part.projection.name.split(".")[-1]: (len(part.rows), len(part.columns))
            for part in [*parts, *graph.tables.values()]
        } == {
            **dict.fromkeys(("embed_tokens", "lm_head"), (16032, 8192)),
            "q_proj": (1024, 8192),
            **dict.fromkeys(("k_proj", "v_proj"), (128, 8192)),
            "o_proj": (8192, 1024),
            **dict.fromkeys(("gate_proj", "up_proj"), (3584, 8192)),
            "down_proj": (8192, 3584),
        }


@pytest.mark.parametrize(
    ("size", "overrides", "message"),
    [
        (3, {}, "is 3, which does not divide the model's 64 attention heads.*: 1, 2, 4, 8, 16, 32"),
        (3, {"num_attention_heads": 24, "head_dim": 128}, r"8 KV heads.*: 1, 2, 4, 8\.$"),
        (4, {"intermediate_size": 1002}, r"intermediate_size of 1002.*: 1, 2\.$"),
        (4, {}, "is 4, which needs cuda:1 to cuda:4, but torch .* sees 4 CUDA devices"),
    ],
)
def test_a_size_that_cannot_work_is_refused_without_weights(
    tmp_path, monkeypatch, size, overrides, message
):
    save_config(tmp_path, **overrides)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    settings = EngineSettings(
        model_folder=str(tmp_path), device="cuda:1", tensor_parallel_size=size
    )
    with pytest.raises(StartError, match=message):
        ranks.check_ranks(settings)


@pytest.mark.parametrize(("threads", "each"), [(9, 4), (1, 1)])
def test_ranks_on_a_cpu_divide_its_threads(monkeypatch, threads, each):
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    settings = EngineSettings(model_folder="", device="cpu", tensor_parallel_size=2)
    assert ranks.place_rank(settings, 1).device == "cpu"
    assert counts == [each]
