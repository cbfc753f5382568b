import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load as parse_weights
from safetensors.torch import save_file

from kvgrove.errors import StartError
from tests.models.running import all_logits, load, random_tokens
from tests.tiny import make_model

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def logits(folder):
    return all_logits(load(folder), [random_tokens(20)])[0]


def weights_of(folder):
    return parse_weights((folder / "model.safetensors").read_bytes())


def change_weights(folder, changes):
    """None removes a weight."""
    weights = {name: w for name, w in (weights_of(folder) | changes).items() if w is not None}
    save_file(weights, folder / "model.safetensors")
    return folder


def shard(folder):
    """Deal the weights over three files, so that fused matrices span them."""
    weights = weights_of(folder)
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(sorted(weights))}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    index = json.dumps({"weight_map": files})
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig")
    (folder / "model.safetensors").unlink()
    return folder


def test_only_the_shards_in_the_index_are_read(tmp_path, tiny_model):
    folder = shard(make_model(tmp_path))
    save_file({"layers.0.attention.wq.weight": torch.ones(1)}, folder / "consolidated.safetensors")
    assert torch.equal(logits(folder), logits(tiny_model))


def test_saved_rotary_frequencies_are_ignored(tmp_path, tiny_model):
    saved = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    assert torch.equal(logits(change_weights(make_model(tmp_path), saved)), logits(tiny_model))


@pytest.mark.parametrize("names", [[EMBEDDING], [OUTPUT], [EMBEDDING, OUTPUT]])
def test_a_tied_matrix_is_stored_once_under_whichever_name(tmp_path, names):
    folder = make_model(tmp_path, tie_word_embeddings=True)
    expected, matrix = logits(folder), weights_of(folder)[EMBEDDING]
    change_weights(folder, {EMBEDDING: None} | {name: matrix.clone() for name in names})
    decoder = load(folder)
    assert decoder.weights.tables["model.embed_tokens"] is decoder.weights.tables["lm_head"]
    assert torch.equal(logits(folder), expected)


def test_an_output_matrix_of_its_own_outranks_the_tied_flag(tmp_path, tiny_model):
    folder = make_model(tmp_path, tie_word_embeddings=True)
    change_weights(folder, {OUTPUT: weights_of(tiny_model)[OUTPUT]})
    assert torch.equal(logits(folder), logits(tiny_model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"{UP}.*is missing"),
        ({OUTPUT: None}, f"{OUTPUT}.*is missing"),
        ({UP: torch.ones(64, 128)}, rf"{UP}.*\[64, 128\].*\[128, 64\]"),
        ({UP: torch.ones(128, 64, dtype=torch.int8)}, f"{UP}.*type I8"),
        ({UP: torch.ones(128, 64).to(torch.float8_e4m3fn)}, f"{UP}.*type F8_E4M3"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, r"wrongly.*q_proj\.bias"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, r"wrongly.*layers\.2"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, changes, message):
    with pytest.raises(StartError, match=message):
        load(change_weights(make_model(tmp_path), changes))


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(tmp_path, kept_bytes):
    path = shard(make_model(tmp_path)) / "part-1.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(StartError, match=r"part-1\.safetensors is truncated"):
        load(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    (shard(make_model(tmp_path)) / "part-2.safetensors").unlink()
    with pytest.raises(StartError, match=r"part-2\.safetensors', which is missing"):
        load(tmp_path)


def test_a_weight_in_two_shards_is_named(tmp_path):
    folder = shard(make_model(tmp_path))
    (folder / "part-2.safetensors").write_bytes((folder / "part-0.safetensors").read_bytes())
    with pytest.raises(StartError, match=r"is in .*part-0.* and in .*part-2"):
        load(folder)


@pytest.mark.parametrize(
    ("index", "message"),
    [({}, "weight_map"), ({"weight_map": {UP: "../a.safetensors"}}, "outside the model folder")],
)
def test_a_bad_index_is_refused(tmp_path, index, message):
    folder = shard(make_model(tmp_path))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartError, match=message):
        load(folder)


def test_a_folder_with_only_pickled_weights_is_refused(tmp_path):
    (make_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(StartError, match=r"pytorch_model\.bin, but only safetensors"):
        load(tmp_path)


@linux_only
def test_a_loaded_model_keeps_no_file_mapped(tmp_path):
    decoder = load(make_model(tmp_path, "qwen3", attention_bias=True))
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert all_logits(decoder, [[5]])[0].isfinite().all()


PEAK_GROWTH = """
import re, sys
from pathlib import Path
from tests.models.running import load

def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

load(Path(sys.argv[1]))
before = peak_bytes()
load(Path(sys.argv[2]))
print(peak_bytes() - before)
"""


@linux_only
def test_loading_holds_one_copy_of_the_model(tmp_path, tiny_model, pytestconfig):
    folder = make_model(tmp_path, hidden_size=384, intermediate_size=1024, num_hidden_layers=24)
    command = [sys.executable, "-c", PEAK_GROWTH, tiny_model, folder]
    growth_bytes = int(subprocess.check_output(command, cwd=pytestconfig.rootpath))
    assert 0.8 < growth_bytes / (folder / "model.safetensors").stat().st_size < 1.4
