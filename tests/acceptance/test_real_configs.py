"""The config.json files of 42 published models: each is accepted, or refused with what it needs."""

import json

import pytest
from click.testing import CliRunner

from kvgrove.cli.main import main
from kvgrove.errors import StartError
from kvgrove.models.config import read_config_file

pytestmark = pytest.mark.acceptance

# The formats of its quantised layers, and the billions of parameters of its language model.
ACCEPTED = {
    "Gemma-4-26B-A4B-NVFP4": (["NVFP4"], 25.2),
    "Gemma-4-31B-IT-NVFP4": (["NVFP4"], 30.7),
    "Laguna-S-2.1-FP8": (["FP8"], 118),
    "Laguna-XS.2-FP8": (["FP8"], 33.4),
    "Llama-3.1-70B-Instruct-FP8": ([], 70.6),  # its hf_quant_config.json is not among the files
    "Meta-Llama-3.1-8B": ([], 8.03),
    "MiniMax-M2.7": (["FP8"], 229),
    "Mixtral-8x7B-v0.1": ([], 46.7),
    "Muse-Glimmer-30B": ([], 27.9),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ([], 31.6),
    # These two also have their formats in an hf_quant_config.json.
    "NVIDIA-Nemotron-3-Super-120B-A12B-FP8": ([], 120.6),
    "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": ([], 31.6),
    "Qwen3-0.6B": ([], 0.6),
    "Qwen3-30B-A3B-FP8": (["FP8"], 30.5),
    "Qwen3-30B-A3B": ([], 30.5),
    "Qwen3-32B-FP8": (["FP8"], 32.8),
    "Qwen3-8B": ([], 8.2),
    "Qwen3-Coder-480B-A35B-Instruct": ([], 480),
    "Qwen3-Next-80B-A3B-Thinking": ([], 80),
    "Qwen3-VL-8B-Instruct": ([], 8.2),
    "Qwen3.5-122B-A10B": ([], 122),
    "Qwen3.5-27B": ([], 27),
    "Qwen3.5-35B-A3B": ([], 34.7),
    "Qwen3.5-397B-A17B": ([], 397),
    "Qwen3.6-27B-NVFP4": (["FP8", "NVFP4"], 27),
    "Qwen3.6-35B-A3B-NVFP4": (["FP8", "NVFP4"], 34.7),
    "Qwen3.6-35B-A3B": ([], 34.7),
    "Qwen3.8-2.4T-A95B-FP8": (["FP8"], 2400),
    "Qwen3.8-2.4T-A95B": ([], 2400),
    "gemma-4-26B-A4B": ([], 25.2),
    "gpt-oss-120b": (["MXFP4"], 116.8),
    "gpt-oss-20b": (["MXFP4"], 20.9),
}
# What is missing, by the start of the models' names.
REFUSED = {
    "DeepSeek-V3": "multi-head latent attention",
    "DeepSeek-V4": "sparse attention indexer",
    "GLM-5": "multi-head latent attention and a sparse attention indexer",
    "Kimi": "multi-head latent attention",
    "Llama-4": "chunked attention",
}


def plan(shared_data, name):
    path = shared_data / f"model-configs/{name}.json"
    result = CliRunner().invoke(main, ["plan", str(path), "--gpu", "h200", "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_model_of_a_known_family_is_planned(shared_data, name):
    formats, billions = ACCEPTED[name]
    report = plan(shared_data, name)
    assert report["quantized_as"] == formats
    assert report["estimates"]["parameters"] == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize(("name", "gib"), [("gpt-oss-20b", 12.8), ("gpt-oss-120b", 60.8)])
def test_gpt_oss_is_planned_at_its_published_size(shared_data, name, gib):
    planned_bytes = plan(shared_data, name)["estimates"]["weight_bytes"]
    assert planned_bytes == pytest.approx(gib * 2**30, rel=0.005)


def test_the_others_are_refused_with_what_is_missing(shared_data):
    paths = (shared_data / "model-configs").glob("*.json")
    others = [path for path in paths if path.stem not in ACCEPTED]
    assert len(others) == 10
    for path in others:
        (missing,) = (text for start, text in REFUSED.items() if path.stem.startswith(start))
        with pytest.raises(StartError, match=f"It has .*{missing}.*which kvgrove lacks"):
            read_config_file(path)
