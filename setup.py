"""Builds the native CPU kernels: one plain shared library for each instruction set.

They need neither Python's headers nor torch's. Each is optional, so that with no compiler the
install still works, on the reference kernels.
"""

import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

NATIVE = Path("platform/kvgrove/kernels/cpu/native")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-DKVGROVE_AVX512"]
AVX512_BF16 = [*AVX512, "-mavx512bf16", "-DKVGROVE_AVX512_BF16"]
X86_FLAGS = {
    "avx2": [*AVX2, "-DKVGROVE_AVX2"],
    "avx512": AVX512,
    "avx512_bf16": AVX512_BF16,
    "amx": [*AVX512_BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8", "-DKVGROVE_AMX"],
}


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        self.parallel = None  # the builds write the same object file
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        flags = ext.extra_compile_args
        if self.editable_mode:  # if this build fails, newer Python must not load an older library
            Path("platform", self.get_ext_filename(ext.name)).unlink(missing_ok=True)
        try:
            ext.extra_compile_args, ext.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
            super().build_extension(ext)
        except CCompilerError:
            self.warn(f"{ext.name} did not build with OpenMP; trying a single-threaded build")
            ext.extra_compile_args, ext.extra_link_args = flags, []
            super().build_extension(ext)


def kernel_libraries() -> list[Extension]:
    isas = {"portable": [], **(X86_FLAGS if platform.machine() == "x86_64" else {})}
    # library.py loads only a build whose checksum is that of the source beside it.
    files = sorted(path for path in NATIVE.iterdir() if path.suffix in (".cpp", ".h"))
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in files)) >> 1
    return [
        Extension(
            f"kvgrove.kernels.cpu._{isa}",
            sources=[str(NATIVE / "kernels.cpp")],
            depends=[str(header) for header in sorted(NATIVE.glob("*.h"))],
            extra_compile_args=FLAGS + flags,
            define_macros=[("KVGROVE_SOURCE", str(checksum))],
            py_limited_api=True,
            optional=True,
        )
        for isa, flags in isas.items()
    ]


setup(
    ext_modules=kernel_libraries(),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
