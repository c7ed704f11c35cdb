"""Keeps what is made from some files from being more readable than they are."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Readers:
    """Who may read every one of some files, besides their owner."""

    is_public: bool = True
    group: int | None = None  # If they are not public, the one group that may read them all.

    @classmethod
    def of(cls, sources: Iterable[Path]) -> "Readers":
        """Return the readers that the sources have in common. A source that is not a local file is passed over."""
        groups: set[int | None] = set()
        for source in sources:
            try:
                status = source.stat()
            except OSError:
                continue
            if not status.st_mode & stat.S_IROTH:
                groups.add(status.st_gid if status.st_mode & stat.S_IRGRP else None)
        if not groups:
            return cls()
        return cls(is_public=False, group=groups.pop() if len(groups) == 1 else None)

    def restrict(self, made: Path | int) -> None:
        """Take from a new file or folder, or its descriptor, the rights of everyone else. It grants nothing."""
        if self.is_public:
            return
        if self.group is not None:
            with contextlib.suppress(OSError):  # Only a member may give a file to a group.
                os.chown(made, -1, self.group)
        status = os.stat(made)
        denied = stat.S_IRWXO if status.st_gid == self.group else stat.S_IRWXO | stat.S_IRWXG
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            os.chmod(made, stat.S_IMODE(status.st_mode) & ~denied)
