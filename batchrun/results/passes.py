"""Builds the input table of a second pass from the results of a first pass.

A second pass is a job whose manifest (input) is another job's output folder. It reads that folder as the wide table,
which has one row per input record, with extra columns for its answers. The "gaps" are the requests of the first pass
that are unanswered or have failed. They are stored beside the table.

`jobs/inputs.py` imports this module for every job, so the modules that read results are imported lazily.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from batchrun.core.errors import JobError, Refusal
from batchrun.core.stamps import stamp_of
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console, records
from batchrun.jobs.gaps import FailedQuestion, Gaps, gaps_in, read_gaps, write_gaps
from batchrun.jobs.input_cache import cached
from batchrun.jobs.job import Job
from batchrun.jobs.sources import readers_of
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.scanning import scan_unique
from batchrun.version import __version__

if TYPE_CHECKING:
    import pyarrow as pa

    from batchrun.results.wide import WideTable

SAMPLES_TABLE = "samples"  # The value of --table that asks for one row for each sample.


def first_pass_table(folder: OutputFolder, table: str | None, open_manifest: Callable[[Job], Manifest]) -> Path:
    """Return the path of a cached Arrow file with the wide table of these results, building it if necessary.

    `table` is the value of --table. If it is SAMPLES_TABLE, the file has one row per generated sample instead.
    """
    job = records.last_job(folder, {})
    if job is None:
        raise Refusal(f"{folder.path} has no record of its run; use `batchrun export --wide`, and give that file")
    manifest = open_manifest(job)
    output = folder.path.resolve()
    by_sample = table == SAMPLES_TABLE

    cache_key = [bytes(output), SAMPLES_TABLE] if by_sample else bytes(output)
    # The table is rebuilt if anything in `state` changes: the result files, the calibration, the manifest's files, or
    # the options for parsing them (`job.reading`). A stamp is a file's size and timestamps.
    calibration_stamp = stamp_of(folder.state / "calibration.json")
    state = [*folder.parts().values(), calibration_stamp, manifest.stamps(), job.reading]
    write = partial(_write_table, folder=folder, job=job, manifest=manifest, by_sample=by_sample)
    try:
        table_folder = cached(cache_key, version=[__version__, state, job.allow_errors], fill=write)
    except OSError as error:
        raise JobError(
            f"cannot copy the rows of {folder.path} to the cache: {error.strerror or error}; "
            "fix this, or set XDG_CACHE_HOME"
        ) from error

    for gaps in read_gaps(table_folder):
        if gaps.num_unanswered:
            console.warn(f"{gaps.output} is not complete, so some of its rows have no answers yet")
    return _table_file(table_folder, output)


def _table_file(table_folder: Path, output: Path) -> Path:
    return table_folder / f"{output.name}.arrow"


def _write_table(table_folder: Path, *, folder: OutputFolder, job: Job, manifest: Manifest, by_sample: bool) -> None:
    """Write the table of a first pass, and the file of its gaps, into `table_folder`."""
    from batchrun.io.export import write_for_next_pass
    from batchrun.results.results import Results
    from batchrun.results.wide import WideTable

    output = folder.path.resolve()
    results = Results(folder, warns=False)
    wide = WideTable(results, scan_unique(manifest), job, results.corrections(), table_folder)
    if by_sample:
        schema, tables = wide.by_sample()
    else:
        schema = wide.schema
        tables = wide.tables()
    schema = _with_source_metadata(schema, manifest)
    # Only users who can read the first pass's input and results may read the copy.
    readers = readers_of([job], [output])
    with open(_table_file(table_folder, output), "wb", opener=readers.create) as file:
        write_for_next_pass(tables, schema, file)

    # This pass may itself read an earlier one. If that is unfinished then so is this, so pass its gaps on. Drop its
    # failed questions, which describe the columns of the earlier table.
    unfinished_passes = [gaps for gaps in gaps_in(manifest) if gaps.num_unanswered]
    inherited = [msgspec.structs.replace(gaps, failed_questions=[]) for gaps in unfinished_passes]
    write_gaps(table_folder, [*inherited, _gaps_of(wide, job, output)])


def _with_source_metadata(schema: "pa.Schema", manifest: Manifest) -> "pa.Schema":
    """Record the original manifest's folder and number notation in the schema's metadata.

    Relative paths and numbers in the cached table are then read as they were in the original. Of the existing metadata,
    only pandas's is kept.
    """
    from batchrun.manifests.formats.arrow import FOLDER_KEY, NOTATION_KEY

    metadata = {key: value for key, value in (schema.metadata or {}).items() if key == b"pandas"}
    _, source = manifest.open(0)  # The manifest's first file.
    metadata[FOLDER_KEY] = os.fsencode(source.folder.absolute())
    metadata[NOTATION_KEY] = source.notation.encode()
    return schema.with_metadata(metadata)


def _gaps_of(wide: "WideTable", job: Job, output: Path) -> Gaps:
    """Return the number of unanswered requests in the wide table, and the questions that have errors."""
    failed_questions = []
    for question_id, num_errors in wide.num_errors.items():
        columns = wide.columns_of(question_id)
        # A failed row is null in all of the question's columns except these two.
        empty_columns = [name for kind, name in columns.items() if kind not in ("error", "needs_review")]
        failed_questions.append(FailedQuestion(num_errors, empty_columns, error_column=columns["error"]))
    return Gaps(
        output=console.printable(str(output)),
        num_unanswered=wide.num_unanswered,
        failed_questions=failed_questions,
        allows_errors=job.allow_errors,
    )
