"""Exports an output: where to, in which format, in which order and in which shape."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.core.shards import WHOLE
from batchrun.io import export, openai
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.targets import explaining_errors, followed
from batchrun.quality.calibration import Corrections
from batchrun.quality.gold import Gold
from batchrun.results.current import current_tables
from batchrun.results.overlay import Overlay
from batchrun.results.overwrites import exporting
from batchrun.results.results import Results
from batchrun.results.review import gold_columns_of, review_table
from batchrun.results.stale import with_stale_rows_marked
from batchrun.results.wide import WideTable

FORMATS = (*export.WRITERS, "openai")
_CALIBRATED = pa.schema([*SCHEMA, ("confidence", pa.float64()), ("needs_review", pa.bool_())])


@dataclass(frozen=True)
class Shape:
    wide: bool = False
    calibrated: bool = True
    overlay: OutputFolder | None = None
    review: int | None = None  # Only so many rows of the wide table.
    gold: Gold = field(default_factory=lambda: Gold((), None))  # What need not be reviewed.


def export_results(
    folder: OutputFolder,
    target: Path | None,
    file_format: str | None,
    job: Job | None,
    shape: Shape,
) -> int:
    """To standard output if there is no target, and in the order of the job's manifest if there is a job.

    Rows that have left the manifest come last. Returns how many rows it wrote.
    """
    folder.require()
    file_format = file_format or (target.suffix[1:].lower() if target else "jsonl")
    if file_format not in FORMATS:
        raise Refusal(f"the name {target} shows no format; give --format {'|'.join(FORMATS)}")
    if target is None and file_format in ("parquet", "arrow", "xlsx") and sys.stdout.isatty():
        raise Refusal(f"{file_format} is not text; give --to FILE")
    if shape.wide and file_format == "openai":
        raise Refusal(f"{'--review' if shape.review else '--wide'} cannot go with --format openai")
    results, scratch = (
        Results(folder, task=job.task if job else None),
        followed(target).parent if target and not is_remote(target) else None,
    )
    if target is not None:
        results.check_target(target, job)
    corrections = Corrections(results.priors) if file_format == "openai" and shape.calibrated else None
    corrections = corrections or results.corrections(shape.calibrated)
    applying = ["the batch prior"] * bool(corrections.priors.question_ids) + ["the stored calibration"] * bool(
        corrections.fits
    )
    if applying:
        console.say(f"applying {' and '.join(applying)}; --uncalibrated leaves it out")
    overlay, models = None, results.model_names() if file_format == "openai" else {}
    if shape.overlay:
        overlay = Overlay(results, over := Results(shape.overlay), shape.calibrated, job)
        models |= over.model_names()
        if target is not None:
            over.check_target(target, None)

    def finished(table: pa.Table) -> pa.Table:
        return overlay.applied(corrections.applied(table)) if overlay else corrections.applied(table)

    schema, count = SCHEMA, len(results.stored.current)
    if shape.wide and job:
        indexer = Indexer(job)
        index = indexer.index(WHOLE)
        with explaining_errors(target if target and scratch else f"a temporary file in {tempfile.gettempdir()}"):
            wide = WideTable(results, index, job.on_mismatch, corrections, scratch, overlay)
        if wide.num_unanswered:
            console.warn(
                f"{wide.num_unanswered:,} requests have no current answer, and are marked so in the error columns"
            )
        tables, schema, count = wide.tables(), wide.schema, index.num_records
        if shape.review:
            rows = export.as_rows(map(finished, current_tables(results, {"manifest": job.manifest})))
            shape.gold.claimed_columns = gold_columns_of(job.task_content)
            table = review_table(wide, index, rows, shape.gold, shape.review)
            tables, schema, count = iter([table]), table.schema, len(table)
        tables = _then(tables, indexer.check_unchanged)
    else:
        tables = with_stale_rows_marked(_ordered(results, job, scratch), results)
        if applying or overlay:
            schema = _CALIBRATED.append(pa.field("answered_by", pa.string())) if overlay else _CALIBRATED
            tables = map(finished, tables)
    outputs = [folder, shape.overlay] if shape.overlay else [folder]
    with exporting(target, outputs, job) if target else _standard_output() as file:
        if file_format == "openai":
            lines = ([openai.output_line(row, models.get(row["fingerprint"], ""))] for row in export.as_rows(tables))
            export.write_json_lines(lines, file)
        else:
            export.WRITERS[file_format](tables, schema, file)
    return count


@contextlib.contextmanager
def _standard_output() -> Iterator[BinaryIO]:
    """Give a buffer of our own, since Python would try again at exit to write what is left in its own."""
    place = f"to standard output, or to a temporary file in {tempfile.gettempdir()}"
    with explaining_errors(place), open(sys.stdout.fileno(), "wb", closefd=False) as file:
        yield file


def _then(tables: Iterator[pa.Table], check: Callable[[], None]) -> Iterator[pa.Table]:
    yield from tables
    check()


def _ordered(results: Results, job: Job | None, scratch: Path | None) -> Iterator[pa.Table]:
    stored = results.stored
    if job is None:
        return export.in_stored_order(results.folder, stored)
    places = stored.places(Indexer(job).index(WHOLE).entries["key"])
    return export.in_order(
        results.folder, stored, export.ranks_with_first(places[places >= 0], len(stored.current)), scratch
    )
