"""The checkpoint's hash."""

import json
import os
import shutil

import pytest

from kvgrove.errors import StartError
from kvgrove.models.folder.identity import CheckpointHash

SHARDS = ("model-1.safetensors", "model-2.safetensors")
FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name in (*FILES, *SHARDS, "chat_template.jinja"):
        (folder / name).write_text(name)
    index = {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def hash_of(folder):
    return CheckpointHash(folder).result()


def flip(path, offset):
    """Neither the size nor the time gives the change away."""
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_hash_ignores_the_path_links_and_files_that_are_not_loaded(folder, tmp_path):
    linked = shutil.copytree(folder, tmp_path / "elsewhere", copy_function=os.symlink)
    for name in ("README.md", "consolidated.safetensors"):
        (linked / name).write_text("unused")
    assert hash_of(linked) == hash_of(folder) == "fp_33aa9290daa5a216466b83896f272b43"


def test_one_bit_of_any_loaded_file_changes_the_hash(folder):
    hashes = [hash_of(folder)]
    for name in (*FILES, *SHARDS, "chat_template.jinja"):
        flip(folder / name, 3)
        hashes.append(hash_of(folder))
    assert len(set(hashes)) == len(hashes)


def test_the_template_for_tools_counts(folder):
    hashes = [hash_of(folder)]
    (folder / "additional_chat_templates").mkdir()
    for source in ("one", "two"):
        (folder / "additional_chat_templates/tool_use.jinja").write_text(source)
        hashes.append(hash_of(folder))
    assert len(set(hashes)) == 3


@pytest.mark.parametrize(
    "name", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
)
def test_a_quantisation_config_counts(folder, name):
    hashes = [hash_of(folder)]
    for bits in (4, 8):
        (folder / name).write_text(json.dumps({"bits": bits}))
        hashes.append(hash_of(folder))
    assert len(set(hashes)) == 3


def test_a_large_file_counts_on_both_sides_of_a_pieces_edge(folder):
    edge = 64 << 20
    os.truncate(folder / SHARDS[0], edge + 2)
    hashes = [hash_of(folder)]
    for offset in (edge - 1, edge, edge + 1):
        flip(folder / SHARDS[0], offset)
        hashes.append(hash_of(folder))
    assert len(set(hashes)) == 4


def test_a_file_that_changes_during_loading_is_named(folder):
    hashing = CheckpointHash(folder)
    (folder / SHARDS[1]).write_text("other weights, copied in meanwhile")
    with pytest.raises(StartError, match=f"{SHARDS[1]} changed while the model was loading"):
        hashing.result()
