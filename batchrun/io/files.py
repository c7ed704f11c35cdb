"""Writes files atomically: the content goes into a temporary file, which is then renamed into place."""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

import psutil

ABANDONED_SECONDS = 3600  # A temporary file that stays unchanged for longer is assumed to be left by a dead process.
# Matches the names that `temporary_beside` makes: .batchrun-<target tag>-<host tag>-<pid>-<unique name>.tmp
_TEMPORARY_NAME = re.compile(
    r"\.batchrun-(?P<target>\w{8})-(?P<host>\w{8})-(?P<pid>\d+)-[\w-]+\.tmp"
    r"|\.\d{8}T\d{12}-[0-9a-f]{8}\.tmp"  # Earlier releases used .<unique name>.tmp, without tags or a pid.
)


def unique_name() -> str:
    """Return a name that sorts by time, and differs between processes and machines."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"


def temporary_beside(target: Path, is_shared: bool = False) -> Path:
    """Return a hidden temporary name beside `target`, whose folder may also hold the user's own files.

    This first removes the temporary files that killed processes have left in that folder. Another host's temporary
    file for the same target also counts as a leftover, unless `is_shared` says that several processes may be writing
    the target at once.
    """
    target_tag = _tag_of(target.name)
    host_tag = _tag_of(socket.gethostname())
    _remove_leftovers(target.parent, host_tag, exclusive_target_tag=None if is_shared else target_tag)
    return target.with_name(f".batchrun-{target_tag}-{host_tag}-{os.getpid()}-{unique_name()}.tmp")


def _tag_of(name: str) -> str:
    """Return an eight-character hash of `name`, for use in the name of a temporary file."""
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def _remove_leftovers(folder: Path, host_tag: str, exclusive_target_tag: str | None) -> None:
    """Remove the temporary files that dead processes have left in a folder, ignoring file system errors.

    A process on another host cannot be checked. Its file is removed if it has long been idle, or if it is for the
    target of `exclusive_target_tag`, which only the caller should be writing.
    """
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        match = _TEMPORARY_NAME.fullmatch(name)
        if match is None:
            continue
        path = folder / name
        with contextlib.suppress(OSError):
            if match["host"] == host_tag:
                is_leftover = not psutil.pid_exists(int(match["pid"]))
            else:
                is_same_target = exclusive_target_tag is not None and match["target"] == exclusive_target_tag
                is_leftover = is_same_target or _idle_seconds(path) > ABANDONED_SECONDS
            if is_leftover:
                _remove(path)


def _idle_seconds(path: Path) -> float:
    """Return the time since a file, or anything in a folder, last changed."""
    paths = [path, *path.glob("**/*")]
    return time.time() - max(member.lstat().st_mtime for member in paths)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def json_bytes(content: dict[str, Any]) -> bytes:
    """Encode `content` as indented JSON, so that people can read the file."""
    return json.dumps(content, indent=1).encode() + b"\n"


@contextlib.contextmanager
def atomic_file(
    path: Path, temporary: Path, replace: bool = True, opener: Callable[[str, int], int] | None = None
) -> Iterator[BinaryIO]:
    """Open `temporary` for writing, and move it to `path` if the block ends without an error.

    If `replace` is False, an existing file at `path` is kept and the new content is dropped. `opener` goes to `open`.
    """
    try:
        with open(temporary, "xb", opener=opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            os.replace(temporary, path)
        else:
            _create_once(temporary, path)
        sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _create_once(temporary: Path, path: Path) -> None:
    """Make the temporary file appear at `path`, unless `path` already exists."""
    try:
        os.link(temporary, path)  # This fails if `path` exists. It is atomic without a lock, even on NFS and Lustre.
    except OSError:
        if not path.exists():  # Then the link failed because the file system has no hard links.
            os.replace(temporary, path)


def sync_folder(path: Path) -> None:
    """Make the renames and removals in a folder survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
