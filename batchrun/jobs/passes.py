"""Makes the table that a second pass reads from the results of a first."""

import os
from collections.abc import Callable
from pathlib import Path

from batchrun.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console, records
from batchrun.jobs.input_cache import cached
from batchrun.jobs.job import Job
from batchrun.manifests.index import scan_unique
from batchrun.manifests.manifest import Manifest
from batchrun.stamps import stamp_of
from batchrun.version import __version__


def first_pass_table(folder: OutputFolder, open_manifest: Callable[[Job], Manifest]) -> Path:
    """Return a file in the user's cache that holds the wide table of these results."""
    from batchrun.io.export import WRITERS
    from batchrun.jobs.results import Results
    from batchrun.jobs.wide import WideTable
    from batchrun.manifests.formats.arrow import FOLDER_KEY

    if (job := records.last_job(folder, {})) is None:
        raise Refusal(f"{folder.path} has no record of its run; use `batchrun export --wide`, and give that file")
    manifest = open_manifest(job)
    name = f"{folder.path.resolve().name}.arrow"
    if folder.success.read() is None:
        console.warn(f"{folder.path} is not complete, so some of its rows have no answers yet")

    def write(target: Path) -> None:
        results = Results(folder, warns=False)
        table = WideTable(results, scan_unique(manifest), job.on_mismatch, results.corrections(), target)
        schema = table.schema.with_metadata({FOLDER_KEY: os.fsencode(manifest.open(0)[1].folder.absolute())})
        with (target / name).open("wb") as file:
            WRITERS["arrow"](table.tables(), schema, file)

    state = [*folder.parts().values(), stamp_of(folder.state / "calibration.json"), manifest.stamps(), job.reading]
    return cached(bytes(folder.path.resolve()), [__version__, state], write) / name
