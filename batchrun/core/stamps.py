"""Detects changes to a file without reading it, by comparing its "stamp": its size and timestamps."""

import os
import time
from pathlib import Path
from typing import NamedTuple

CLOCK_TICK_SECONDS = 2.0  # The coarsest timestamp resolution of any file system in common use.


class Stamp(NamedTuple):
    """A file's size and timestamps. Once `is_settled` is true, any write to the file gives it a different stamp."""

    size: int
    modified_ns: int
    changed_ns: int  # The ctime. Unlike the modification time, programs cannot set it to an earlier value.

    @property
    def is_settled(self) -> bool:
        """Whether the last change is more than one clock tick old. Two writes within a tick can get the same stamp."""
        return time.time() - self.changed_ns / 1e9 > CLOCK_TICK_SECONDS


def stamp_of(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def cache_folder() -> Path:
    """Return the folder that caches values computed from a file, such as its digest, until its stamp changes."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home, "batchrun")
