"""Adds the native CPU kernels to an install. kernels/cpu/builds.py compiles them.

A wheel holds every build, and an editable install only the one for this CPU. With no compiler the
install still works, on the reference kernels.
"""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("kvgrove/kernels/cpu")
builds = runpy.run_path(str("platform" / PACKAGE / "builds.py"))


class BuildKernels(build_ext):
    def run(self) -> None:
        if self.editable_mode or self.inplace:
            builds["build_for_this_cpu"]()
        else:
            folder = self.build_lib / PACKAGE
            folder.mkdir(parents=True, exist_ok=True)
            builds["build_for_any_cpu"](folder)


# Declaring an extension is what gives the wheel its platform's tag.
probe = Extension(
    "kvgrove.kernels.cpu._probe",
    sources=[str("platform" / PACKAGE / "native/probe.cpp")],
    py_limited_api=True,
    optional=True,
)
setup(
    ext_modules=[probe],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
