"""Opens a job's manifest. A remote one, and another job's results, are first copied into the user's cache."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.fetching import fetched
from batchrun.jobs.job import Job
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading
from batchrun.results.passes import first_pass_table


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
            paths += fetched(path) if is_remote(path) else [path]
    return Manifest(paths, reading or job.reading, warn)
