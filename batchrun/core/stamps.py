"""Tells whether a file has been touched, without reading it."""

import os
import time
from pathlib import Path
from typing import NamedTuple

CLOCK_TICK_SECONDS = 2.0  # The coarsest timestamps of any file system in use.


class Stamp(NamedTuple):
    """A file's size and timestamps. Once it is settled, any write to the file changes it."""

    size: int
    modified_ns: int
    changed_ns: int  # Unlike the modification time, this cannot be set back.

    @property
    def is_settled(self) -> bool:
        """Whether the file system's clock has ticked since. Until then, another write could leave the same stamp."""
        return time.time() - self.changed_ns / 1e9 > CLOCK_TICK_SECONDS


def stamp_of(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def cache_folder() -> Path:
    """Return the folder for results that stay valid while a file keeps its stamp, such as its digest."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home, "batchrun")
