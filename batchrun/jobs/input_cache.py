"""Keeps local copies of manifests that are not plain local files, in the user's cache.

A source is a URL, or the results of another job that are used as a manifest. Each source has one folder in the cache,
called its home. The home has a subfolder with the copy of the source's latest version.
"""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.core.requests import content_hash
from batchrun.core.stamps import cache_folder
from batchrun.io.files import temporary_beside

_NAME_LENGTH = 24  # The number of hexadecimal digits of a hash that make up a folder's name.


def home_of(source: object) -> Path:
    """Return the folder that holds the copies of a source. It need not exist."""
    return cache_folder() / "inputs" / content_hash(source)[:_NAME_LENGTH]


def copies_in(home: Path) -> list[Path]:
    """Return the finished copies in a source's folder."""
    return list(home.glob("[0-9a-f]*"))  # A finished copy is named by a hash. Unfinished ones start with a dot.


def cached(source: object, version: object, fill: Callable[[Path], None]) -> Path:
    """Return the folder for this version of the source, calling `fill` to write its files if it does not exist yet.

    `fill` writes to a temporary folder that is then renamed, so a partial copy is never seen. The copies of other
    versions are deleted afterwards.
    """
    home = home_of(source)
    folder = home / content_hash(version)[:_NAME_LENGTH]
    if folder.exists():
        return folder

    try:
        home.mkdir(parents=True, exist_ok=True)
        unfinished = temporary_beside(folder, is_shared=True)
        unfinished.mkdir(mode=0o700)
    except OSError as error:
        raise Refusal(f"cannot write to {home}: {error.strerror}; set XDG_CACHE_HOME") from error
    try:
        fill(unfinished)
        with contextlib.suppress(OSError):  # The rename fails if another process finished the same copy first.
            unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)

    for copy in copies_in(home):
        if copy != folder:
            shutil.rmtree(copy, ignore_errors=True)
    return folder
