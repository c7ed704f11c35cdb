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
from batchrun.jobs.sources import is_first_pass
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading
from batchrun.results.passes import first_pass_table


def open_manifest(
    job: Job, reading: Reading | None = None, warn: Callable[[str], None] = console.warn, chain: tuple[Path, ...] = ()
) -> Manifest:
    """Return the job's manifest as local files, read as the job says unless `reading` is given.

    `chain` has the outputs whose tables are already being made, so that passes which feed each other are refused.
    """
    paths: list[Path] = []
    for path in job.manifest:
        if is_first_pass(path):
            paths.append(_table_of_results(path, job, chain))
        elif is_remote(path):
            paths.extend(fetched(path))
        else:
            paths.append(path)
    return Manifest(paths, reading or job.reading, warn)


def _table_of_results(first_pass: Path, job: Job, chain: tuple[Path, ...]) -> Path:
    """Return the file that holds another job's results as a table for this job."""
    resolved = first_pass.resolve()
    is_own_output = job.output is not None and resolved == job.output.resolve()
    if is_own_output or resolved in chain:
        raise Refusal(f"{first_pass} cannot be both a job's manifest and its results; give another --output")
    open_its_manifest = partial(open_manifest, warn=lambda warning: None, chain=(*chain, resolved))
    return first_pass_table(OutputFolder(first_pass), job.table, open_its_manifest)
