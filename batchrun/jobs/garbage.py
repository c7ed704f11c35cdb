"""Manages the garbage of the job's process: when Python collects it, and when its memory goes back to the system."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

import pyarrow as pa

_OBJECTS_BETWEEN_COLLECTIONS = 500_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Raise the collector's threshold inside a `with` block.

    A batch of rows consists of many small objects without reference cycles. Each collection would scan them all and
    free nothing.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def release_freed_memory() -> None:
    """Return to the system what Arrow's allocator and malloc have kept for reuse.

    Large NumPy arrays cannot reuse that memory, so it would add to the peak of whatever comes next.
    """
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError):  # Only glibc has this function.
        ctypes.CDLL(None).malloc_trim(0)
