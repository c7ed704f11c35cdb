"""Keeps an output or an export from being readable by more users than the files that it is made from."""

import contextlib
import os
import shutil
import stat
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# Modes of new files. The process's umask applies to the last two.
_OWNER_ONLY = 0o600
_OWNER_AND_GROUP = 0o660
_EVERYONE = 0o666
_UNCHANGED = -1  # Tells `os.chown` to leave the user or the group as it is.
_UMASK_LOCK = threading.Lock()  # Without it, one thread could restore the temporary mask that another has set.


@dataclass(frozen=True)
class Readers:
    """The users, besides the owner, who may read a set of files: everyone, one group, or nobody."""

    is_public: bool = True
    group: int | None = None  # For private files, the id of the group that may read them all, if there is one.

    @classmethod
    def of(cls, sources: Iterable[Path]) -> "Readers":
        """Return the readers that the sources have in common. Sources that are not local files are ignored."""
        groups: set[int | None] = set()  # Each private source adds the group that may read it, or None.
        for source in sources:
            try:
                status = source.stat()
            except OSError:
                continue
            if not status.st_mode & stat.S_IROTH:
                groups.add(status.st_gid if status.st_mode & stat.S_IRGRP else None)
        if not groups:
            return cls()
        common_group = groups.pop() if len(groups) == 1 else None
        return cls(is_public=False, group=common_group)

    def restrict(self, file: Path | int) -> None:
        """Remove everyone else's permissions from a file, a folder or a descriptor. No permission bit is ever added."""
        if self.is_public:
            return
        if self.group is not None:
            with contextlib.suppress(OSError):  # This fails unless we are a member of the group.
                os.chown(file, _UNCHANGED, self.group)
        status = os.stat(file)
        denied = stat.S_IRWXO
        if status.st_gid != self.group:
            denied |= stat.S_IRWXG
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            os.chmod(file, stat.S_IMODE(status.st_mode) & ~denied)

    def create(self, name: str, flags: int) -> int:
        """Create a file that only these readers can ever read, and return its descriptor. Pass it as an `opener`."""
        if self.is_public:
            return os.open(name, flags, _EVERYONE)
        descriptor = os.open(name, flags, _OWNER_ONLY)
        if self.group is not None:
            with contextlib.suppress(OSError):  # This fails unless we are a member of the group.
                os.chown(descriptor, _UNCHANGED, self.group)
                os.chmod(descriptor, _OWNER_AND_GROUP & ~_umask())
        return descriptor


PUBLIC = Readers()


def create_like(original: Path, name: str, flags: int) -> int:
    """Open a new file with the owner, group, mode and ACL of `original`, which it will replace."""
    status = original.stat()
    descriptor = os.open(name, flags, _OWNER_ONLY)
    with contextlib.suppress(OSError):  # Only root may give a file to another user.
        os.chown(descriptor, status.st_uid, _UNCHANGED)
    with contextlib.suppress(OSError):
        os.chown(descriptor, _UNCHANGED, status.st_gid)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        if os.stat(descriptor).st_gid == status.st_gid:
            shutil.copystat(original, name)
            os.utime(descriptor)  # Reset the timestamps to now, since `copystat` copied those too.
        else:
            # The new file belongs to a different group, which must not inherit the original group's permissions.
            # Give that group only what all other users get.
            owner_rights = status.st_mode & stat.S_IRWXU
            others_rights = status.st_mode & stat.S_IRWXO
            group_rights = others_rights << 3  # Shift the three "other" bits into the group's position.
            os.chmod(descriptor, owner_rights | group_rights | others_rights)
    return descriptor


def _umask() -> int:
    """Return the process's umask, which can only be read by setting it."""
    with _UMASK_LOCK:
        mask = os.umask(0o077)
        os.umask(mask)
    return mask
