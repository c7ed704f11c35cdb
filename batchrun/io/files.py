"""Files that appear whole or not at all."""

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

ABANDONED_SECONDS = 3600
# The second is how earlier releases named them.
_TEMPORARY = re.compile(r"\.batchrun-(\w{8})-(\w{8})-(\d+)-[\w-]+\.tmp|\.\d{8}T\d{12}-[0-9a-f]{8}\.tmp")


def unique_name() -> str:
    """Names sort by time, and differ between processes and machines."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"


def temporary_beside(target: Path, is_shared: bool = False) -> Path:
    """A hidden name in a folder that is not ours alone. It first clears what killed processes have left there.

    Unless several processes may rightly be making the same target, another host's try at that goes too.
    """
    name, host = (f"{zlib.crc32(os.fsencode(each)):08x}" for each in (target.name, socket.gethostname()))
    with contextlib.suppress(OSError):
        for found in filter(None, map(_TEMPORARY.fullmatch, os.listdir(target.parent))):
            with contextlib.suppress(OSError):
                path = target.parent / found[0]
                idle = time.time() - max(each.lstat().st_mtime for each in (path, *path.glob("**/*")))
                is_over = not psutil.pid_exists(int(found[3])) if found[2] == host else idle > ABANDONED_SECONDS
                if is_over or (found[1] == name and found[2] != host and not is_shared):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
    return target.with_name(f".batchrun-{name}-{host}-{os.getpid()}-{unique_name()}.tmp")


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


@contextlib.contextmanager
def atomic_file(
    path: Path, temporary: Path, replace: bool = True, opener: Callable[[str, int], int] | None = None
) -> Iterator[BinaryIO]:
    """Without `replace`, the first writer wins, and the others' content is dropped. `opener` is as for `open`."""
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
    try:
        os.link(temporary, path)  # Atomic on NFS and Lustre too, and no lock.
    except OSError:
        if not path.exists():  # The file system has no hard links.
            os.replace(temporary, path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
