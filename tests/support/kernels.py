"""The native kernels that this processor can run."""

import torch

from batchrun.runtime.kernels import native

CPU = torch.device("cpu")
# Every pair of a variant and a type, for parametrize.
NATIVE = [(variant, dtype) for dtype in (torch.float32, torch.bfloat16) for variant in native.variants_for(dtype)]


def native_kernels(variant, dtype, threads=2):
    """Return one variant's kernels. They keep the number of threads that torch has when they are made."""
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return native.NativeKernels(variant, native.library_path(variant), dtype)
    finally:
        torch.set_num_threads(usual_threads)
