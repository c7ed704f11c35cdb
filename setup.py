"""Builds the CPU kernels once per instruction set, so that one installation serves a cluster of mixed processors."""

import platform
import sys
from copy import copy
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Each instruction set includes the one before it.
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BF16 = [*VNNI, "-mavx512bf16"]
AMX = [*BF16, "-mamx-tile", "-mamx-bf16"]
X86_VARIANTS = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": BF16, "amx": AMX}

COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-semantic-interposition", "-ffp-contract=fast"]
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []


class BuildVariants(build_ext):
    """Compiles the variants in parallel, each in a build folder of its own."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if not self.parallel:
            self.parallel = True

    def build_extension(self, extension: Extension) -> None:
        # The variants share a source file, and must not share its object file.
        builder = copy(self)
        builder.build_temp = f"{self.build_temp}/{extension.name}"
        build_ext.build_extension(builder, extension)


def kernel_extensions() -> list[Extension]:
    """Return one library for each instruction set, or none on a processor that is not x86-64."""
    if platform.machine() != "x86_64":
        return []
    return [
        Extension(
            f"batchrun.runtime.kernels._cpu_{variant}",
            sources=["batchrun/runtime/kernels/csrc/kernels.cpp"],
            depends=sorted(glob("batchrun/runtime/kernels/csrc/*.h")),
            extra_compile_args=[*COMMON_FLAGS, *OPENMP, *instruction_flags],
            extra_link_args=OPENMP,
            optional=True,  # Without a compiler, batchrun runs on its PyTorch kernels and says so.
        )
        for variant, instruction_flags in X86_VARIANTS.items()
    ]


setup(cmdclass={"build_ext": BuildVariants}, ext_modules=kernel_extensions())
