"""Compiles every Triton kernel for a given GPU architecture, with realistic arguments. No GPU is needed.

Usage: python -m tests.support.triton_compile CAPABILITY

It prints, as JSON, each compiled kernel's bytes of shared memory and of spilled registers.
"""

import gc
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from batchrun.runtime.kernels.self_check import OPERATIONS, TYPICAL, _Exercises
from batchrun.runtime.kernels.triton.launches import Card, TritonKernels


def spilled_bytes(cubin):
    """Return the size of a thread's stack, which is where registers that do not fit go."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_in_place_of_launching(capability):
    """Make every launch only compile its kernel, and return a dict that collects each kernel's memory use."""
    usage_by_kernel = {}
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        options["warmup"] = True  # In Triton, a warm-up compiles the kernel without running it.
        compiled = launch(kernel, *arguments, **options)
        usage_by_kernel[f"{kernel.__name__} {compiled.hash}"] = {
            "shared_bytes": compiled.metadata.shared,
            "spilled_bytes": spilled_bytes(compiled.asm["cubin"]),
        }

    triton.JITFunction.run = compile_only
    # Triton asks its driver which GPU to compile for, so give it a fake one.
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, warp_size=32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    return usage_by_kernel


def exercises_for(capability, head_dim):
    """Return an object with one generator method for each operation, which calls its kernels on sample inputs.

    It comes from the kernel self-check that batchrun runs at start-up. The inputs fit a typical model with `head_dim`.
    """
    major_version = capability // 10  # 90 stands for compute capability 9.0.
    card = Card(major_version, processors=100)
    heads = (TYPICAL.num_heads, TYPICAL.num_kv_heads, head_dim)
    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16, card, heads)
    return _Exercises(kernels, replace(TYPICAL, head_dim=head_dim))


def main(capability):
    usage_by_kernel = compile_in_place_of_launching(capability)
    for operation in OPERATIONS:
        exercise = getattr(exercises_for(capability, head_dim=128), operation)
        list(exercise())  # It is a generator, so nothing is launched until it is read.
    for head_dim in (64, 256):
        # The first attention call compiles both tile configurations, for many queries and for few. Later calls differ
        # only in how Triton specialises integer arguments, so skip them.
        next(exercises_for(capability, head_dim).plan_attention())
    print(json.dumps(usage_by_kernel))


if __name__ == "__main__":
    gc.disable()
    main(int(sys.argv[1]))
