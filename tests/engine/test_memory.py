import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import make_model


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 4096, "max_position_embeddings": 16384}
    return make_model(tmp_path_factory.mktemp("long"), **sizes)


def peak_bytes(folder, kernels, prompt_tokens, mode):
    command = [sys.executable, "-m", "tests.engine.peak_memory"]
    command += [folder, kernels, str(prompt_tokens), mode]
    # With a fixed threshold, malloc returns what is freed, so resident memory is live memory.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return int(subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kernels", "mode"), [("cpu", "chunked"), ("reference", "chunked"), ("cpu", "whole")]
)
def test_activation_memory_follows_the_chunk_only_when_chunking(long_model, kernels, mode):
    short, long = (peak_bytes(long_model, kernels, tokens, mode) for tokens in (1000, 10_000))
    print(f"{kernels}, {mode}: {short / 2**20:.1f} MiB, then {long / 2**20:.1f} MiB")
    assert (long == pytest.approx(short, rel=0.2)) == (mode == "chunked")
