"""The native kernels that this processor can run."""

import torch

from batchrun.runtime.kernels import native

CPU = torch.device("cpu")
NATIVE = [(variant, dtype) for dtype in (torch.float32, torch.bfloat16) for variant in native.variants_for(dtype)]


def native_kernels(variant, dtype, threads=2):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return native.NativeKernels(variant, native.library_path(variant), dtype)
    finally:
        torch.set_num_threads(usual)
