"""The native kernels that this processor can run."""

import torch

from batchrun.runtime.kernels import native

CPU = torch.device("cpu")
NATIVE = [(variant, torch.float32) for variant in native.supported_variants()]
NATIVE += [("avx512_bf16", torch.bfloat16)] * native.has_native_bf16()


def native_kernels(variant, dtype, threads=2):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return native.NativeKernels(variant, native.library_path(variant), dtype)
    finally:
        torch.set_num_threads(usual)
