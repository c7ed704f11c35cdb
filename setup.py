"""Builds the CPU kernels once per instruction set, so that one installation serves a cluster of mixed processors."""

import platform
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_VARIANTS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []


class BuildVariants(build_ext):
    def build_extension(self, extension: Extension) -> None:
        # The variants share a source file, and must not share its object file.
        shared = self.build_temp
        self.build_temp = f"{shared}/{extension.name}"
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared


setup(
    cmdclass={"build_ext": BuildVariants},
    ext_modules=[
        Extension(
            f"batchrun.runtime.kernels._cpu_{name}",
            sources=["batchrun/runtime/kernels/csrc/kernels.cpp"],
            depends=sorted(glob("batchrun/runtime/kernels/csrc/*.h")),
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", *OPENMP, *flags],
            extra_link_args=OPENMP,
            optional=True,  # Without a compiler, batchrun runs on its PyTorch kernels and says so.
        )
        for name, flags in (X86_VARIANTS if platform.machine() == "x86_64" else {}).items()
    ],
)
