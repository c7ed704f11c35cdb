"""Builds the CPU kernels once per instruction set, so that one installation serves a cluster of mixed processors."""

import platform
import sys
from copy import copy
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BF16 = [*VNNI, "-mavx512bf16"]
AMX = [*BF16, "-mamx-tile", "-mamx-bf16"]
X86_VARIANTS = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": BF16, "amx": AMX}
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []


class BuildVariants(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, extension: Extension) -> None:
        # The variants share a source file, and must not share its object file.
        own = copy(self)
        own.build_temp = f"{self.build_temp}/{extension.name}"
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": BuildVariants},
    ext_modules=[
        Extension(
            f"batchrun.runtime.kernels._cpu_{name}",
            sources=["batchrun/runtime/kernels/csrc/kernels.cpp"],
            depends=sorted(glob("batchrun/runtime/kernels/csrc/*.h")),
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-fno-semantic-interposition",
                "-ffp-contract=fast",
                *OPENMP,
                *flags,
            ],
            extra_link_args=OPENMP,
            optional=True,  # Without a compiler, batchrun runs on its PyTorch kernels and says so.
        )
        for name, flags in (X86_VARIANTS if platform.machine() == "x86_64" else {}).items()
    ],
)
