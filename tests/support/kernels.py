"""Loads the native (C++) CPU kernels that this processor can run.

A "variant" is a build of those kernels for one instruction set, such as AVX2.
"""

import torch

from batchrun.runtime.kernels import native

CPU = torch.device("cpu")
# These are the (variant, dtype) pairs that can run here, for use with `pytest.mark.parametrize`.
NATIVE = [(variant, dtype) for dtype in (torch.float32, torch.bfloat16) for variant in native.variants_for(dtype)]


def native_kernels(variant, dtype, threads=2):
    """Return one variant's kernels, set to use `threads` threads.

    The kernels read torch's thread count when they are constructed, so it is changed just for that moment.
    """
    original_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return native.NativeKernels(variant, native.library_path(variant), dtype)
    finally:
        torch.set_num_threads(original_threads)
