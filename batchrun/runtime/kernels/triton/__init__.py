"""The GPU's fast path, in Triton. launches.py puts the kernels of the other modules behind the common interface.

A "program" is one instance of a kernel in its launch grid. Parameters in capitals are compile-time constants. Triton's
blocks have sizes that are powers of two, so a size such as DIM comes with a DIM_BLOCK that is rounded up, and with a
mask that leaves out the excess.
"""
