"""The kernel tests, with each ARM build in the place of the portable one. It takes minutes."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvgrove.kernels.cpu.builds import PROBE
from kvgrove.kernels.cpu.library import ffi
from tests.kernels import arm

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]


@pytest.fixture(autouse=True)
def tools():
    if platform.machine() != "x86_64" or not all(map(shutil.which, (arm.COMPILER, arm.EMULATOR))):
        pytest.skip("NOT CHECKED: it needs x86-64, with g++-aarch64-linux-gnu and qemu-user")


@pytest.mark.parametrize(("cpu", "has_dot_products"), [("cortex-a53", 0), ("neoverse-n1", 1)])
def test_only_a_cpu_with_dot_products_gets_their_build(cpu, has_dot_products):
    arm.cross_compile(PROBE)
    probe, signature = arm.ArmLibrary(PROBE, cpu), ffi().typeof("int(*)(const char *)")
    answers = [probe.call("kvgrove_can_run", signature, isa.encode()) for isa in arm.CPUS]
    assert answers == [1, has_dot_products]


@pytest.mark.parametrize("isa", arm.CPUS)
def test_an_arm_build_passes_the_kernel_tests(isa):
    arm.cross_compile(isa)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/kernels", "-k", "portable"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KVGROVE_TEST_ARM": isa},
        capture_output=True,
        text=True,
    )
    print(summary := result.stdout.splitlines()[-1])
    assert result.returncode == 0, result.stdout
    assert "passed" in summary
