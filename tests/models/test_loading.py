"""What loading reads, holds and reports."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

from kvgrove.kernels.reference import ReferenceBackend
from kvgrove.models.config import read_config
from kvgrove.models.weights.files import StoredTensor, list_tensors
from kvgrove.models.weights.loader import load_decoder
from kvgrove.models.weights.progress import LoadProgress
from tests.models.layouts import make_large, quantize
from tests.models.running import load
from tests.models.test_checkpoint import EMBEDDING, OUTPUT, change_weights, linux_only, weights_of
from tests.models.test_quantized import EXPERTS, SIZES
from tests.models.twins import make_twin, save_twin
from tests.tiny import make_model

EXPERT_MODEL = {
    "model_type": "qwen3_moe",
    "vocab_size": 384,
    "hidden_size": 512,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 16,
    "num_experts_per_tok": 2,
}
MEMORY_GROWTH = """
import re, sys
from pathlib import Path
from kvgrove.kernels.selection import select_backend
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings

def load(folder):
    settings = EngineSettings(model_folder="", device="cpu", kernels=sys.argv[1], dtype="bfloat16")
    return load_decoder(folder, read_config(folder), select_backend(settings, "bfloat16")[0])

def kib(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

load(Path(sys.argv[2]))  # the libraries' own pages
before = kib("VmRSS")
Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
decoder = load(Path(sys.argv[3]))
print(1024 * (kib("VmRSS") - before), 1024 * (kib("VmHWM") - before))
"""


def memory_growth(kernels, small, folder):
    """Resident and peak, as multiples of the checkpoint's size."""
    output = subprocess.check_output([sys.executable, "-c", MEMORY_GROWTH, kernels, small, folder])
    return [int(each) / (folder / "model.safetensors").stat().st_size for each in output.split()]


@pytest.fixture
def gpt_oss(tmp_path):
    twin = make_twin("gpt-oss", **SIZES | {"intermediate_size": 96})
    source = save_twin(twin, tmp_path / "twin", fused_experts=True)
    return quantize(source, tmp_path, "mxfp4", EXPERTS, is_transposed=True)[0]


@linux_only
@pytest.mark.parametrize(
    ("layout", "kernels"),
    [("modelopt-nvfp4", "auto"), ("awq", "auto"), ("compressed-mxfp4", "reference")],
)
def test_a_loaded_model_takes_about_its_packed_size(tmp_path, layout, kernels):
    small = make_large(tmp_path / "small", EXPERT_MODEL | {"num_hidden_layers": 1}, layout)
    resident, peak = memory_growth(kernels, small, make_large(tmp_path / "m", EXPERT_MODEL, layout))
    assert 0.9 < resident < 1.15
    assert peak < 1.4


@linux_only
def test_a_large_table_is_converted_and_padded_in_parts(tmp_path, tiny_model):
    """The file's float16 pages are resident beside the bfloat16 copy, and nothing else is."""
    keys = {"vocab_size": 500_001, "tie_word_embeddings": True, "dtype": torch.float16}
    resident, peak = memory_growth("auto", tiny_model, make_model(tmp_path, **keys))
    assert 0.9 < resident < 1.15
    assert peak < 2.3


def test_each_byte_is_read_once(gpt_oss, monkeypatch):
    reads, read = Counter(), StoredTensor.read

    def counting(tensor):
        reads[tensor.first_byte, tensor.byte_count] += 1
        return read(tensor)

    monkeypatch.setattr(StoredTensor, "read", counting)
    load(gpt_oss)
    assert set(reads.values()) == {1}
    stored_bytes = sum(each.byte_count for each in list_tensors(gpt_oss).values())
    assert sum(count for _, count in reads) == stored_bytes


def test_tied_tables_that_differ_only_at_their_end_are_both_used(tmp_path):
    folder = make_model(tmp_path, vocab_size=5000, tie_word_embeddings=True)
    output = weights_of(folder)[EMBEDDING].clone()
    output[-1, -1] += 1
    tables = load(change_weights(folder, {OUTPUT: output})).weights.tables
    assert tables["model.embed_tokens"] is not tables["lm_head"]


def test_progress_rises_in_small_steps_to_the_whole(gpt_oss):
    shares, backend = [0], ReferenceBackend(torch.device("cpu"), torch.float32)
    load_decoder(gpt_oss, read_config(gpt_oss), backend, on_progress=shares.append)
    steps = torch.tensor(shares).diff()
    assert 0 <= steps.min() <= steps.max() < 0.1
    assert shares[-1] == 1


def test_progress_is_printed_now_and_then(capsys):
    progress = LoadProgress(iter([100, 104, 106, 108, 112, 120]).__next__)
    for share in (0.1, 0.2, 0.3, 0.75, 1):
        progress(share)
    assert capsys.readouterr().err.splitlines() == [
        "Loading the weights: 20%, about 24 s left",
        "Loading the weights: 75%, about 4 s left",
    ]
