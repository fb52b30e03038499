"""Names the packages, and builds the C++ extensions.

Each extension is optional: without a compiler Lockstep takes slower paths.
"""

import copy
import os
import platform
import sys
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# These top-level folders are installed as `lockstep.model` and so on, so that an install adds no
# name but `lockstep` to a user's imports.
FOLDERS = ("collectives", "model", "ranks", "scheduler")
PACKAGE_DIRS = {"lockstep": "lockstep"} | {f"lockstep.{folder}": folder for folder in FOLDERS}
# Floating-point contraction stays off. If the compiler fused a multiply-add in one copy of a loop
# and not in another, a row's bits would depend on the batch.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"]
AVX512_BF16 = [*AVX512, "-mavx512bf16", "-mavx512vbmi"]
# The CPU kernels are built once for each instruction set, with these extra flags.
VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS |= {"avx2": AVX2, "avx512": AVX512, "avx512bf16": AVX512_BF16}


def extension(name: str, source: str, flags: list[str], depends: list[str]) -> Extension:
    """Describe one C++ extension, which uses only Python's stable ABI."""
    return Extension(
        name,
        [source],
        depends=depends,
        define_macros=[
            ("Py_LIMITED_API", "0x030B0000"),
            ("INIT_FUNCTION", f"PyInit_{name.rpartition('.')[2]}"),
        ],
        extra_compile_args=[*FLAGS, *flags, "-pthread"],
        extra_link_args=["-pthread"],
        language="c++",
        py_limited_api=True,
        optional=True,
    )


class ParallelBuildExt(build_ext):
    """Builds the extensions in parallel.

    The variants share a source file, so each gets its own folder for object files.
    """

    def build_extensions(self) -> None:
        self.parallel = min(os.cpu_count() or 1, 4)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        builder = copy.copy(self)
        builder.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(builder, ext)


headers = sorted(glob("model/kernels/cpu/csrc/*.h"))
extensions = [
    extension(
        f"lockstep.model.kernels.cpu._{name}", "model/kernels/cpu/csrc/module.cpp", flags, headers
    )
    for name, flags in VARIANTS.items()
]
if sys.platform == "linux":
    extensions.append(
        extension("lockstep.collectives.transports._shm", "collectives/transports/_shm.cpp", [], [])
    )

setup(
    package_dir=PACKAGE_DIRS,
    packages=[
        *PACKAGE_DIRS,
        *(
            f"{top}.{name}"
            for top, folder in PACKAGE_DIRS.items()
            for name in find_packages(folder)
        ),
    ],
    ext_modules=extensions,
    cmdclass={"build_ext": ParallelBuildExt},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
