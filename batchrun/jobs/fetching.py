"""Copies a remote manifest into the user's cache, again whenever it has changed."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from batchrun.core.remote import Unreachable, file_system, url_of
from batchrun.jobs import console
from batchrun.jobs.input_cache import cached, home_of

_SUBMITTED = "submitted"  # Beside a URL's copy, this file holds the name of the copy that `submit` checked.
_SLURM_VARIABLES = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")


def fetched(url: Path) -> list[Path]:
    """Return the local files of a URL. A folder stays a folder."""
    try:
        files = _listing(url)
    except Unreachable:
        copy = _submitted_copy(url)
        if copy is None:
            raise
        console.say(f"{url_of(url)} cannot be reached from this node; using the copy that `batchrun submit` made")
    else:
        version = [(name, *_version_of(facts)) for name, facts in files.items()]
        copy = cached(url_of(url), version, lambda target: _download(url, list(files), target))
    found = sorted(path for path in copy.rglob("*") if path.is_file())
    is_one_file = [path.name for path in found] == [url.name]
    return found if is_one_file or glob.has_magic(str(url)) else [copy]


def keep_for_compute_nodes(url: Path) -> None:
    """Let SLURM's tasks use the copy that has just been fetched, if they have no network."""
    home = home_of(url_of(url))
    for copy in home.glob("[0-9a-f]*"):
        (home / _SUBMITTED).write_text(copy.name)


def _submitted_copy(url: Path) -> Path | None:
    """Return None anywhere else than in a SLURM job, since nothing shows that an earlier copy is still current."""
    home = home_of(url_of(url))
    if not any(name in os.environ for name in _SLURM_VARIABLES) or not (home / _SUBMITTED).is_file():
        return None
    submitted = (home / _SUBMITTED).read_text()
    return next((copy for copy in home.iterdir() if copy.name == submitted), None)


def _listing(url: Path) -> dict[str, dict[str, Any]]:
    """Return what the store says of each file, by its name there."""
    with file_system(url, "read") as (system, name):
        start = system.info(re.split(r"/[^/]*[*?[]", name)[0])  # This raises the faults that a search passes over.
        search = system.glob if glob.has_magic(name) else system.find
        entries = {name: start} if start["type"] == "file" else search(name, detail=True)
        files = {key: facts for key, facts in sorted(entries.items()) if facts["type"] == "file"}
        if not files:
            raise FileNotFoundError("there is no such file")
        return files


def _download(url: Path, names: list[str], target: Path) -> None:
    console.say(f"copying {url_of(url)}")
    root = os.path.commonpath([os.path.dirname(name) for name in names])
    with file_system(url, "read") as (system, _):
        for name in names:
            below = Path(name).relative_to(root)
            if ".." in below.parts:
                raise ValueError(f"the name {name} leads out of its folder")
            (target / below).parent.mkdir(parents=True, exist_ok=True)
            system.get_file(name, str(target / below))


def _version_of(facts: dict[str, Any]) -> list[str]:
    return [str(facts.get(name)) for name in ("size", "mtime", "blob_id")]
