"""Makes Python's garbage collector run less often during a job, where it would only cost time."""

import contextlib
import gc
from collections.abc import Iterator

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
