"""The ARM builds of the CPU kernels, cross-compiled and run under QEMU.

Debian's packages g++-aarch64-linux-gnu and qemu-user have the tools.
"""

import atexit
import struct
import subprocess
import threading
from functools import partial
from pathlib import Path

import numpy as np

from kvgrove.kernels.cpu import builds
from kvgrove.kernels.cpu.library import ffi

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FOLDER = Path(__file__).parents[2] / "build" / "arm"
# Each build runs on a CPU that has only what it needs.
CPUS = {"portable": "cortex-a53", "neon_dot": "neoverse-n1"}

# See emulation/arm_host.cpp.
_PAGE_BYTES = 4096
_FETCH, _GIVE_BACK, _RETURN = range(3)
_CALL, _MESSAGE = struct.Struct("<64s12q4f"), struct.Struct("<2q")


def cross_compile(name):
    """`name` is a key of CPUS, or the probe. It is compiled with the product's flags."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    host = Path(__file__).parent / "emulation" / "arm_host.cpp"
    subprocess.run(
        [COMPILER, "-std=c++17", "-O1", "-rdynamic", host, "-o", FOLDER / "host", "-ldl"],
        check=True,
    )
    target = builds.library_path(name, FOLDER)
    if not builds.is_current(target):
        flags = builds.MACHINE_FLAGS["aarch64"].get(name, [])
        _, *arguments = builds.compile_command(name, target, flags)
        subprocess.run([COMPILER, *arguments], check=True)


class ArmLibrary:
    """Stands in for a loaded build. Its constants and signatures are those of `native`."""

    def __init__(self, name, cpu, native=None):
        self._native = native
        command = [EMULATOR, "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", FOLDER / "host"]
        self._process = subprocess.Popen(
            [*command, builds.library_path(name, FOLDER)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._lock = threading.Lock()  # the loader fills matrices on several threads
        atexit.register(self._process.communicate)

    def __getattr__(self, name):
        member = getattr(self._native, name)
        return partial(self.call, name, ffi().typeof(member)) if callable(member) else member

    def call(self, name, signature, *arguments):
        words, floats, arrays = [], [], []
        for kind, argument in zip(signature.args, arguments, strict=True):
            if isinstance(argument, dict):
                argument = [argument]
            if isinstance(argument, list | tuple | bytes):
                argument = ffi().new(ffi().getctype(kind.item, "[]"), argument)
                arrays.append(argument)
            if kind.cname == "float":
                floats.append(argument)
            else:
                words.append(int(ffi().cast("int64_t", argument)))
        request = _CALL.pack(name.encode(), *[*words, *[0] * 12][:12], *[*floats, *[0] * 4][:4])
        with self._lock:
            self._send(request)
            result = self._lend_pages()
        return (
            None if signature.result.kind == "void" else int(ffi().cast(signature.result, result))
        )

    def _lend_pages(self):
        """Only the bytes that the call changed are written, since Python uses the others."""
        lent = {}
        while True:
            kind, value = _MESSAGE.unpack(self._process.stdout.read(_MESSAGE.size))
            if kind == _RETURN:
                return value
            page = np.frombuffer(ffi().buffer(ffi().cast("char *", value), _PAGE_BYTES), np.uint8)
            if kind == _FETCH:
                lent[value] = page.copy()
                self._send(lent[value].tobytes())
            else:
                returned = np.frombuffer(self._process.stdout.read(_PAGE_BYTES), np.uint8)
                np.copyto(page, returned, where=returned != lent[value])

    def _send(self, data):
        self._process.stdin.write(data)
        self._process.stdin.flush()
