"""Compiles every Triton kernel for a card that is not here, with the arguments of its real launches.

python -m tests.support.triton_compile CAPABILITY prints each launch's bytes of shared memory and of spills, as JSON.
"""

import gc
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from batchrun.runtime.kernels.self_check import OPERATIONS, TYPICAL, _Exercises
from batchrun.runtime.kernels.triton.launches import Card, TritonKernels


def spilled_bytes(cubin):
    """A thread's stack, which is where registers that do not fit go."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(capability):
    used, launch = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled = launch(kernel, *arguments, **options | {"warmup": True})
        used[f"{kernel.__name__} {compiled.hash}"] = compiled.metadata.shared, spilled_bytes(compiled.asm["cubin"])

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    for dim, operations in ((128, OPERATIONS), (64, ["plan_attention"]), (256, ["plan_attention"])):
        config = replace(TYPICAL, head_dim=dim)
        kernels = TritonKernels(torch.device("cpu"), torch.bfloat16, Card(capability // 10, 100), (16, 8, dim))
        for operation in operations:
            # The first launch of attention has both tilings. Others only vary how integers are specialised.
            list(islice(getattr(_Exercises(kernels, config), operation)(), None if dim == 128 else 1))
    print(json.dumps(used))


if __name__ == "__main__":
    gc.disable()
    main(int(sys.argv[1]))
