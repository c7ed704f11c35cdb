"""Tells whether a file has been touched, without reading it."""

import os
import time
from pathlib import Path
from typing import NamedTuple

CLOCK_TICK_SECONDS = 2.0  # The coarsest of any file system in use.


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int  # Unlike the modification time, this cannot be set back.

    @property
    def is_settled(self) -> bool:
        """Until it is, another write could leave the same stamp."""
        return time.time() - self.changed_ns / 1e9 > CLOCK_TICK_SECONDS


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def cache_folder() -> Path:
    """For what is remembered by stamps."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "batchrun")
