"""Spares a job most of Python's collections of garbage."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 500_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collect rarely meanwhile. A batch of rows is many small objects without cycles, which each collection walks."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
