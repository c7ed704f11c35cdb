"""Downloads a remote manifest (a job's input) into the user's cache, and reuses that copy until the remote changes.

Each URL has one folder in the cache (`home_of`), with a subfolder for the downloaded copy. A "store" is the fsspec file
system of the URL, such as S3.
"""

import glob
import os
import re
from pathlib import Path
from typing import Any

from batchrun.core.remote import Unreachable, file_system, url_of
from batchrun.jobs import console
from batchrun.jobs.input_cache import cached, copies_in, home_of

# This file in a URL's cache folder holds the name of the copy that `batchrun submit` checked.
_SUBMITTED_FILE = "submitted"
_SLURM_VARIABLES = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
_VERSION_KEYS = ("size", "mtime", "blob_id")  # A file has changed if the store reports another value for one of these.
_NAME_WITH_WILDCARD = re.compile(r"/[^/]*[*?[]")  # This matches "/part-*" in "bucket/data/part-*.jsonl".


def fetched(url: Path) -> list[Path]:
    """Return the local paths for a URL: one file, all files that match its glob pattern, or one folder."""
    copy = _current_copy(url)
    files = sorted(path for path in copy.rglob("*") if path.is_file())
    is_one_file = len(files) == 1 and files[0].name == url.name
    if is_one_file or glob.has_magic(str(url)):
        return files
    return [copy]


def keep_for_compute_nodes(url: Path) -> None:
    """Mark the copy that was just fetched as the one that SLURM tasks should use if they have no network access."""
    home = home_of(url_of(url))
    for copy in copies_in(home):
        (home / _SUBMITTED_FILE).write_text(copy.name)


def _current_copy(url: Path) -> Path:
    """Return the folder in the cache that holds the URL's files, downloading them if they have changed."""
    try:
        listing = _list_files(url)
    except Unreachable:
        copy = _submitted_copy(url)
        if copy is None:
            raise
        console.say(f"{url_of(url)} cannot be reached from this node; using the copy that `batchrun submit` made")
        return copy
    version = [(name, *_version_of(details)) for name, details in listing.items()]
    return cached(url_of(url), version, fill=lambda target: _download(url, list(listing), target))


def _submitted_copy(url: Path) -> Path | None:
    """Return the copy that `batchrun submit` checked, if it still exists and this is a SLURM job.

    Outside a SLURM job, return None, because there is no evidence that the cached copy is still up to date.
    """
    home = home_of(url_of(url))
    is_slurm_job = any(name in os.environ for name in _SLURM_VARIABLES)
    if not is_slurm_job or not (home / _SUBMITTED_FILE).is_file():
        return None
    submitted_name = (home / _SUBMITTED_FILE).read_text()
    return next((copy for copy in home.iterdir() if copy.name == submitted_name), None)


def _list_files(url: Path) -> dict[str, dict[str, Any]]:
    """List the URL's files, as a mapping from each remote path to its details, such as its size."""
    with file_system(url, "read") as (store, name):
        fixed_prefix = _NAME_WITH_WILDCARD.split(name)[0]  # This is the path before the first glob component.
        prefix_details = store.info(fixed_prefix)  # `info` raises errors that `glob` and `find` would swallow.
        if prefix_details["type"] == "file":
            entries = {name: prefix_details}
        elif glob.has_magic(name):
            entries = store.glob(name, detail=True)
        else:
            entries = store.find(name, detail=True)
        files = {key: details for key, details in sorted(entries.items()) if details["type"] == "file"}
        if not files:
            raise FileNotFoundError("there is no such file")
        return files


def _download(url: Path, names: list[str], target: Path) -> None:
    """Copy the named files into a folder, keeping their paths below the deepest folder that they share."""
    console.say(f"copying {url_of(url)}")
    root = os.path.commonpath([os.path.dirname(name) for name in names])
    with file_system(url, "read") as (store, _):
        for name in names:
            relative_path = Path(name).relative_to(root)
            if ".." in relative_path.parts:
                raise ValueError(f"the name {name} leads out of its folder")
            local_path = target / relative_path
            local_path.parent.mkdir(parents=True, exist_ok=True)
            store.get_file(name, str(local_path))


def _version_of(details: dict[str, Any]) -> list[str]:
    return [str(details.get(key)) for key in _VERSION_KEYS]
