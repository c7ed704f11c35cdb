"""Measures the memory available to this process, and tunes malloc and garbage collection. It does not import torch."""

import atexit
import contextlib
import ctypes
import gc
from pathlib import Path

import psutil

from batchrun.runtime.device.cgroups import memory_headrooms

# These are options of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIB = 1 << 20


def available_memory() -> int:
    """Return the machine's available memory in bytes, or the amount left under a cgroup limit if that is smaller."""
    return min([psutil.virtual_memory().available, *memory_headrooms(Path("/"))])


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each step does not page-fault its activations in again."""
    with contextlib.suppress(AttributeError):  # C libraries other than glibc may lack these functions.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # First return the memory that was freed while loading the model.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # Serve smaller blocks from the heap. glibc allows no higher value.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)  # Shrink the heap only when at least this much is free at its top.


def collect_garbage_rarely() -> None:
    """Make Python's garbage collector run rarely, and ignore the objects that already exist.

    Imports and steps create thousands of small objects, which would trigger collections that scan every loaded object.
    """
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise Triton reports its frozen objects as leaks.
    gc.set_threshold(50_000)


def collect_garbage_briefly() -> None:
    """Make the collector's pauses short, for a loop that keeps a device busy.

    The collector then runs often on a few young objects, and almost never does a full collection.
    """
    gc.set_threshold(300, 0, 2000)  # These are for the young, the middle and the old generation.
