"""Measures how much memory this process can really use, and tunes how it is given back. It imports no torch."""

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
    """Return the bytes that are free on the machine, or under its tightest control group if that is less."""
    return min([psutil.virtual_memory().available, *memory_headrooms(Path("/"))])


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the system, only to fault them in again."""
    with contextlib.suppress(AttributeError):  # Another C library lacks these functions.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # This gives back what loading left behind.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # That is the most that it accepts.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)


def collect_garbage_rarely() -> None:
    """Make Python's garbage collector run seldom, and skip the objects that exist already.

    Imports and steps make thousands of small objects, and each collection would walk all that is loaded.
    """
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise Triton reports its frozen objects as leaks.
    gc.set_threshold(50_000)


def collect_garbage_briefly() -> None:
    """Make the collector's pauses short, for a loop that keeps a device busy.

    There are then many collections of a few young objects, and hardly any of all objects.
    """
    gc.set_threshold(300, 0, 2000)  # These are for the young, the middle and the old generation.
