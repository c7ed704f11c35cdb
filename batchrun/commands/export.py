"""Exports an output: where to, in which format, in which order and in which shape."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from batchrun.errors import Refusal
from batchrun.io import export, openai
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA
from batchrun.io.stored import look_up
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.results import Results, writing
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.wide import WideTable
from batchrun.quality.calibration import applied
from batchrun.remote import is_remote
from batchrun.shards import WHOLE

FORMATS = (*export.WRITERS, "openai")
_CALIBRATED = pa.schema([*SCHEMA, ("confidence", pa.float64()), ("needs_review", pa.bool_())])


def export_results(
    folder: OutputFolder,
    target: Path | None,
    file_format: str | None,
    job: Job | None,
    wide: bool = False,
    calibrated: bool = True,
) -> int:
    """To standard output if there is no target, and in the order of the job's manifest if there is a job.

    Rows that have left the manifest come last. Returns how many rows it wrote.
    """
    folder.require()
    file_format = file_format or (target.suffix[1:].lower() if target else "jsonl")
    if file_format not in FORMATS:
        raise Refusal(f"the name {target} shows no format; give --format {'|'.join(FORMATS)}")
    if target is None and file_format in ("parquet", "arrow") and sys.stdout.isatty():
        raise Refusal(f"{file_format} is not text; give --to FILE")
    if wide and file_format == "openai":
        raise Refusal("--wide cannot go with --format openai")
    results, scratch = Results(folder), target.parent if target and not is_remote(target) else None
    if target is not None:
        results.check_target(target, job)
    if fits := results.fits() if calibrated and file_format != "openai" else {}:
        console.say("applying the stored calibration; --uncalibrated leaves it out")

    schema, count = SCHEMA, len(results.stored.current)
    if wide and job:
        indexer = Indexer(job)
        table = WideTable(results, index := indexer.index(WHOLE), job.on_mismatch, fits, scratch)
        tables, schema, count = _then(table.tables(), indexer.check_unchanged), table.schema, index.num_records
    else:
        tables = _ordered(results, job, scratch)
        if fits:
            rows = (applied(row, fits.get(row["question_id"])) for row in export.as_rows(tables))
            tables, schema = export.as_tables(rows, _CALIBRATED), _CALIBRATED
    with writing(target) if target else contextlib.nullcontext(sys.stdout.buffer) as file:
        if file_format == "openai":
            models = results.model_names()
            lines = ([openai.output_line(row, models.get(row["fingerprint"], ""))] for row in export.as_rows(tables))
            export.write_json_lines(lines, file)
        else:
            export.WRITERS[file_format](tables, schema, file)
    return count


def _then(tables: Iterator[pa.Table], check: Callable[[], None]) -> Iterator[pa.Table]:
    yield from tables
    check()


def _ordered(results: Results, job: Job | None, scratch: Path | None) -> Iterator[pa.Table]:
    stored = results.stored
    if job is None:
        return export.in_stored_order(results.folder, stored)
    found, places = look_up(stored.current["key"], Indexer(job).index(WHOLE).entries["key"])
    return export.in_order(results.folder, stored, export.ranks_with_first(places[found], len(stored.current)), scratch)
