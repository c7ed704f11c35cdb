"""Opens a job's manifest (its input files).

A manifest may also be a URL, or the output folder of another job, which is then called a first pass. Both are copied
into the user's cache and read from there.
"""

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
from batchrun.manifests.parser import ParseOptions
from batchrun.results.passes import first_pass_table


def open_manifest(
    job: Job,
    reading: ParseOptions | None = None,
    warn: Callable[[str], None] = console.warn,
    chain: tuple[Path, ...] = (),
) -> Manifest:
    """Return the job's manifest as local files. `reading` overrides the job's own options for parsing them.

    A first pass may itself read another job's results, so this function recurses. `chain` lists the output folders
    that are being opened further up the stack, so that a cycle of jobs is refused.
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
    """Convert another job's results to a table that `job` can read, and return the path of the cached file."""
    resolved = first_pass.resolve()
    is_own_output = job.output is not None and resolved == job.output.resolve()
    if is_own_output or resolved in chain:
        raise Refusal(f"{first_pass} cannot be both a job's manifest and its results; give another --output")
    open_first_pass_manifest = partial(open_manifest, warn=lambda warning: None, chain=(*chain, resolved))
    return first_pass_table(OutputFolder(first_pass), job.table, open_first_pass_manifest)
