"""Keeps what is made from some files from being more readable than they are."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_OWNER_ONLY = 0o600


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

    def create(self, name: str, flags: int) -> int:
        """Open a new file that nobody else can read at any moment, and return its descriptor. It suits `open`."""
        if self.is_public:
            return os.open(name, flags, 0o666)
        descriptor = os.open(name, flags, _OWNER_ONLY)
        if self.group is not None:
            with contextlib.suppress(OSError):  # Only a member may give a file to a group.
                os.chown(descriptor, -1, self.group)
                os.chmod(descriptor, 0o660 & ~_umask())
        return descriptor


PUBLIC = Readers()


def create_like(original: Path, name: str, flags: int) -> int:
    """Open a new file with the owner, group, mode and access list of the one that it will replace."""
    status = original.stat()
    descriptor = os.open(name, flags, _OWNER_ONLY)
    with contextlib.suppress(OSError):  # Only root may give a file to another user.
        os.chown(descriptor, status.st_uid, -1)
    with contextlib.suppress(OSError):
        os.chown(descriptor, -1, status.st_gid)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        if os.stat(descriptor).st_gid == status.st_gid:
            shutil.copystat(original, name)
            os.utime(descriptor)
        else:  # The rights of the original's group must not pass to ours.
            rights_of_others = status.st_mode & stat.S_IRWXO
            os.chmod(descriptor, status.st_mode & stat.S_IRWXU | rights_of_others << 3 | rights_of_others)
    return descriptor


def _umask() -> int:
    """Return the process's mask, which can only be read by setting it."""
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
