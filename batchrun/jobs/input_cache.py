"""Keeps local copies of manifests that are not plain local files, in the user's cache."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.core.requests import content_hash
from batchrun.core.stamps import cache_folder
from batchrun.io.files import temporary_beside


def home_of(source: object) -> Path:
    return cache_folder() / "inputs" / content_hash(source)[:24]


def cached(source: object, version: object, fill: Callable[[Path], None]) -> Path:
    """A folder for this version of the source. It appears whole, and then replaces those of other versions."""
    folder = home_of(source) / content_hash(version)[:24]
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            (unfinished := temporary_beside(folder, is_shared=True)).mkdir(0o700)
        except OSError as error:
            raise Refusal(f"cannot write to {folder.parent}: {error.strerror}; set XDG_CACHE_HOME") from error
        try:
            fill(unfinished)
            with contextlib.suppress(OSError):  # Another shard was quicker.
                unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        for other in set(folder.parent.glob("[0-9a-f]*")) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
    return folder
