"""How much memory this process can really use, and how it gives it back. No torch."""

import atexit
import contextlib
import ctypes
import gc
from pathlib import Path

import psutil

from batchrun.runtime.device.cgroups import memory_headrooms

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *memory_headrooms(Path("/"))])


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's activations back to the system, only to fault them in again."""
    with contextlib.suppress(AttributeError):  # Another C library.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # What loading left behind.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it accepts.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def collect_garbage_rarely() -> None:
    """Imports and steps make thousands of small objects, and each collection would walk all that is loaded."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.
    gc.set_threshold(50_000)


def collect_garbage_briefly() -> None:
    """For a loop that keeps a device busy: many collections of a few young objects, and hardly any of all."""
    gc.set_threshold(300, 0, 2000)
