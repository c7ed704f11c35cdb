"""Opens a job's manifest. A remote one, and another job's results, are first copied into the user's cache."""

import glob
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from batchrun.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.input_cache import cached, home_of
from batchrun.jobs.job import Job
from batchrun.jobs.passes import first_pass_table
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading
from batchrun.remote import file_system, is_remote, url_of


def open_manifest(
    job: Job, reading: Reading | None = None, warn: Callable[[str], None] = console.warn, chain: tuple[Path, ...] = ()
) -> Manifest:
    """`chain` has the results whose wide table is being made."""
    paths: list[Path] = []
    for path in job.manifest:
        if (path / "_batchrun").is_dir():
            if path.resolve() in chain or (job.output and path.resolve() == job.output.resolve()):
                raise Refusal(f"{path} cannot be both a job's manifest and its results; give another --output")
            open_its_manifest = partial(open_manifest, warn=lambda warning: None, chain=(*chain, path.resolve()))
            paths.append(first_pass_table(OutputFolder(path), job.table, open_its_manifest))
        else:
            paths += _fetched(path) if is_remote(path) else [path]
    return Manifest(paths, reading or job.reading, warn)


def _fetched(url: Path) -> list[Path]:
    """A folder stays a folder. Without a network, as on a compute node, the copy is taken as it is."""
    try:
        with file_system(url, "read") as (system, name):
            start = system.info(re.split(r"/[^/]*[*?[]", name)[0])  # This raises the faults that a search passes over.
            search = system.glob if glob.has_magic(name) else system.find
            files = {name: start} if start["type"] == "file" else search(name, detail=True)
            files = {key: each for key, each in sorted(files.items()) if each["type"] == "file"}
            if not files:
                raise FileNotFoundError("there is no such file")

            def download(target: Path) -> None:
                console.say(f"copying {url_of(url)}")
                root = os.path.commonpath([os.path.dirname(key) for key in files])
                for key in files:
                    if ".." in (below := Path(key).relative_to(root)).parts:
                        raise ValueError(f"the name {key} leads out of its folder")
                    (target / below).parent.mkdir(parents=True, exist_ok=True)
                    system.get_file(key, str(target / below))

            copy = cached(url_of(url), [(key, *_version_of(each)) for key, each in files.items()], download)
    except Refusal as error:
        copies = sorted(home_of(url_of(url)).glob("[0-9a-f]*"))
        if not copies or isinstance(error.__cause__, FileNotFoundError):
            raise
        console.warn(f"{error}; using the copy that was made earlier")
        copy = copies[0]
    found = sorted(each for each in copy.rglob("*") if each.is_file())
    return found if glob.has_magic(str(url)) or [each.name for each in found] == [url.name] else [copy]


def _version_of(facts: dict[str, Any]) -> list[str]:
    return [str(facts.get(name)) for name in ("size", "mtime", "blob_id")]
