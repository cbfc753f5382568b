"""The GPU check itself: it must not pass without a GPU, nor need what a GPU machine may lack."""

import os
import re
import subprocess
import sys

import pytest

from tests.kernels.backends import ON_GPU, needs_triton

pytestmark = pytest.mark.skipif(ON_GPU, reason="checks the check, where there is no GPU")

# An entry of None makes the import fail.
RUN_PYTEST = """
import os, sys
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
absent = "anthropic canitoolcall jsonschema matplotlib openai playwright ray schemathesis"
sys.modules.update(dict.fromkeys(absent.split()))
import pytest
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.fixture
def run_without_gpu(pytestconfig):
    def run(*options):
        return subprocess.run(
            [sys.executable, "-c", RUN_PYTEST, "-p", "no:cacheprovider", *options],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )

    return run


def test_the_full_check_fails_without_a_gpu(run_without_gpu):
    result = run_without_gpu("--gpu", "tests/gpu/test_engine.py")
    assert result.returncode != 0
    assert "--gpu needs a CUDA GPU" in result.stderr


@needs_triton
def test_the_check_needs_no_other_development_tools(pytestconfig, run_without_gpu):
    """All its files are imported, and one test runs."""
    makefile = (pytestconfig.rootpath / "Makefile").read_text()
    files = ["tests/gpu", *re.findall(r"tests/\S+\.py", makefile)]
    result = run_without_gpu(
        *files, "-m", "", "-k", "test_preemption_in_a_full_pool and float32 and qwen3"
    )
    assert result.returncode == 0, result.stdout + result.stderr
