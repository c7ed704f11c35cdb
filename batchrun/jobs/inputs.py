"""Opens a job's manifest. A remote one, and another job's results, are first copied into the user's cache."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchrun.errors import Refusal
from batchrun.io.files import temporary_beside
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console, records
from batchrun.jobs.job import Job
from batchrun.manifests.index import scan_unique
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading
from batchrun.remote import file_system, is_remote, url_of
from batchrun.requests import content_hash
from batchrun.stamps import cache_folder, stamp_of
from batchrun.version import __version__


def open_manifest(
    job: Job, reading: Reading | None = None, warn: Callable[[str], None] = console.warn, chain: tuple[Path, ...] = ()
) -> Manifest:
    """`chain` has the results whose wide table is being made."""
    paths: list[Path] = []
    for path in job.manifest:
        if (path / "_batchrun").is_dir():
            if path.resolve() in chain or (job.output and path.resolve() == job.output.resolve()):
                raise Refusal(f"{path} cannot be both a job's manifest and its results; give another --output")
            paths.append(_wide_table(OutputFolder(path), (*chain, path.resolve())))
        else:
            paths += _fetched(path) if is_remote(path) else [path]
    return Manifest(paths, reading or job.reading, warn)


def _wide_table(folder: OutputFolder, chain: tuple[Path, ...]) -> Path:
    from batchrun.io.export import WRITERS
    from batchrun.jobs.results import Results
    from batchrun.jobs.wide import WideTable
    from batchrun.manifests.formats.arrow import FOLDER_KEY

    if (job := records.last_job(folder, {})) is None:
        raise Refusal(f"{folder.path} has no record of its run; use `batchrun export --wide`, and give that file")
    manifest, name = open_manifest(job, warn=lambda warning: None, chain=chain), f"{chain[-1].name}.arrow"
    if folder.success.read() is None:
        console.warn(f"{folder.path} is not complete, so some of its rows have no answers yet")

    def write(target: Path) -> None:
        results = Results(folder, warns=False)
        table = WideTable(results, scan_unique(manifest), job.on_mismatch, results.corrections(), target)
        schema = table.schema.with_metadata({FOLDER_KEY: os.fsencode(manifest.open(0)[1].folder.absolute())})
        with (target / name).open("wb") as file:
            WRITERS["arrow"](table.tables(), schema, file)

    state = [*folder.parts().values(), stamp_of(folder.state / "calibration.json"), manifest.stamps(), job.reading]
    return _cached(bytes(chain[-1]), [__version__, state], write) / name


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

            copy = _cached(url_of(url), [(key, *_version_of(each)) for key, each in files.items()], download)
    except Refusal as error:
        copies = sorted(_home_of(url_of(url)).glob("[0-9a-f]*"))
        if not copies or isinstance(error.__cause__, FileNotFoundError):
            raise
        console.warn(f"{error}; using the copy that was made earlier")
        copy = copies[0]
    found = sorted(each for each in copy.rglob("*") if each.is_file())
    return found if glob.has_magic(str(url)) or [each.name for each in found] == [url.name] else [copy]


def _version_of(facts: dict[str, Any]) -> list[str]:
    return [str(facts.get(name)) for name in ("size", "mtime", "blob_id")]


def _home_of(source: object) -> Path:
    return cache_folder() / "inputs" / content_hash(source)[:24]


def _cached(source: object, version: object, fill: Callable[[Path], None]) -> Path:
    """A folder for this version of the source. It appears whole, and then replaces those of other versions."""
    folder = _home_of(source) / content_hash(version)[:24]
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
