"""Files that appear whole or not at all."""

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO


def unique_name() -> str:
    """Names sort by time, and differ between processes and machines."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


@contextlib.contextmanager
def atomic_file(path: Path, temporary: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Without `replace`, the first writer wins, and the others' content is dropped."""
    try:
        with temporary.open("xb") as file:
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
