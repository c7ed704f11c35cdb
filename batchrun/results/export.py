"""Implements `batchrun export`: chooses the rows, their order and their columns, and passes them to a file writer.

An "output" is a job's results folder, and the manifest is the job's input file. By default, an export has one row per
request. The wide table instead has one row per manifest record, with extra columns for its answers. An overlay is a
second output whose answers replace those of the exported one.

"Corrections" are two adjustments to the probabilities of a decision (an answer chosen among options): the batch prior,
which removes the model's overall bias towards some options, and the stored fit from `batchrun calibrate`.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.core.requests import NOT_ASKED
from batchrun.core.shards import WHOLE
from batchrun.io import export, openai
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.targets import explaining_errors, followed
from batchrun.quality.calibration import Corrections
from batchrun.quality.gold import GoldReader
from batchrun.results.current import current_tables
from batchrun.results.overlay import Overlay
from batchrun.results.overwrites import exporting
from batchrun.results.results import Results
from batchrun.results.review import gold_columns_of, review_table
from batchrun.results.stale import with_stale_rows_marked
from batchrun.results.wide import WideTable

FORMATS = (*export.WRITERS, "openai")
_BINARY_FORMATS = ("parquet", "arrow", "xlsx")
_CALIBRATED_SCHEMA = pa.schema([*SCHEMA, ("confidence", pa.float64()), ("needs_review", pa.bool_())])


@dataclass(frozen=True)
class Shape:
    """Which rows and columns an export has."""

    wide: bool = False  # Whether to export one row per manifest record, rather than one per request.
    calibrated: bool = True  # Whether the batch prior and the stored calibration are applied.
    overlay: OutputFolder | None = None  # An output whose answers replace this one's.
    review: int | None = None  # If set to N, export only N rows of the wide table, drawn for a person to label.
    # Finds each row's known right answer. Rows that already have one are left out of a review.
    gold: GoldReader = field(default_factory=lambda: GoldReader((), read_as=None))
    extract: str | None = None  # The value of --extract.


class _Content(NamedTuple):
    """The rows to write. `tables` is lazy, so the rows are read only as they are written."""

    tables: Iterator[pa.Table]
    schema: pa.Schema
    num_rows: int


@dataclass(frozen=True)
class _Source:
    """The stored rows to export, and the adjustments to apply to them."""

    results: Results
    corrections: Corrections
    overlay: Overlay | None

    def adjusted(self, table: pa.Table) -> pa.Table:
        """Return stored rows with the corrections and the overlay applied."""
        table = self.corrections.apply(table)
        return self.overlay.apply(table) if self.overlay else table


def export_results(
    folder: OutputFolder,
    target: Path | None,
    file_format: str | None,
    job: Job | None,
    shape: Shape,
) -> int:
    """Write an output's rows to `target`, or to standard output if there is none. Return how many were written.

    If `job` is given, the rows are in the order of its manifest. Rows that are no longer in the manifest come last.
    """
    folder.require()
    file_format = _checked_format(file_format, target, shape)
    results = Results(folder, task=job.task if job else None, extract=shape.extract)
    if target is not None:
        results.check_target(target, job)
    corrections = _corrections_for(results, file_format, shape)
    correction_names = _names_of(corrections)
    if correction_names:
        console.say(f"applying {' and '.join(correction_names)}; --uncalibrated leaves it out")

    model_names = results.model_names() if file_format == "openai" else {}
    outputs = [folder]
    overlay = None
    if shape.overlay:
        overlay_results = Results(shape.overlay)
        overlay = Overlay(results, overlay_results, shape.calibrated, job)
        model_names |= overlay_results.model_names()
        outputs.append(shape.overlay)
        if target is not None:
            overlay_results.check_target(target, job=None)

    source = _Source(results, corrections, overlay)
    if shape.wide and job:
        content = _wide_content(source, job, target, shape)
    else:
        content = _row_per_request_content(source, job, target)
    destination = exporting(target, outputs, job) if target else _standard_output()
    with destination as file:
        if file_format == "openai":
            return _write_openai(content.tables, model_names, file)
        export.WRITERS[file_format](content.tables, content.schema, file)
    return content.num_rows


def _checked_format(file_format: str | None, target: Path | None, shape: Shape) -> str:
    """Return the file format, by default from the target's suffix. Raise if it is unknown or unsuitable."""
    if not file_format:
        file_format = target.suffix.removeprefix(".").lower() if target else "jsonl"
    if file_format not in FORMATS:
        raise Refusal(f"the name {target} shows no format; give --format {'|'.join(FORMATS)}")
    if target is None and file_format in _BINARY_FORMATS and sys.stdout.isatty():
        raise Refusal(f"{file_format} is not text; give --to FILE")
    if shape.wide and file_format == "openai":
        flag = "--review" if shape.review else "--wide"
        raise Refusal(f"{flag} cannot go with --format openai")
    return file_format


def _corrections_for(results: Results, file_format: str, shape: Shape) -> Corrections:
    """Return the corrections to apply. OpenAI's format takes the batch prior, but not the stored calibration."""
    if file_format == "openai" and shape.calibrated:
        return Corrections(results.priors)
    return results.corrections(shape.calibrated)


def _names_of(corrections: Corrections) -> list[str]:
    """Return the user-facing name of each correction that is in effect. The list is empty if none is."""
    names = []
    if corrections.priors.question_ids:
        names.append("the batch prior")
    if corrections.fits:
        names.append("the stored calibration")
    return names


def _scratch_folder(target: Path | None) -> Path | None:
    """Return the folder for temporary files: the local target's folder, or None to use the system's default."""
    if target is None or is_remote(target):
        return None
    return followed(target).parent


def _wide_content(source: _Source, job: Job, target: Path | None, shape: Shape) -> _Content:
    """Return the manifest's records with their answers as columns, or with --review a sample of them."""
    indexer = Indexer(job)
    index = indexer.index(WHOLE)
    scratch = _scratch_folder(target)
    # If writing a temporary file fails, the message should point to the disk that the file is on.
    name_in_errors = target if target and scratch else f"a temporary file in {tempfile.gettempdir()}"
    with explaining_errors(name_in_errors):
        wide = WideTable(source.results, index, job, source.corrections, scratch, source.overlay)
    if wide.num_unanswered:
        console.warn(f"{wide.num_unanswered:,} requests have no current answer, and are marked so in the error columns")
    if not shape.review:
        return _Content(_checking_at_end(wide.tables(), indexer.check_unchanged), wide.schema, index.num_records)

    tables = current_tables(source.results, {"manifest": job.manifest})
    rows = export.as_rows(map(source.adjusted, tables))
    # A column that the task declares as one question's gold must not be guessed as another question's.
    shape.gold.task_columns = gold_columns_of(job.task_content)
    # The rows that --sample tried were drawn at random, so a review of them stands for the whole table.
    answered_share = 1 - wide.num_unanswered / len(index.entries) if job.sample else 1.0
    review = review_table(wide, index, rows, shape.gold, shape.review, answered_share)
    return _Content(_checking_at_end(iter([review]), indexer.check_unchanged), review.schema, len(review))


def _row_per_request_content(source: _Source, job: Job | None, target: Path | None) -> _Content:
    """Return the stored rows, with more columns if corrections or an overlay apply."""
    results = source.results
    tables = with_stale_rows_marked(_ordered_tables(results, job, _scratch_folder(target)), results)
    num_rows = len(results.stored.current)
    has_corrections = bool(_names_of(source.corrections))
    if source.overlay:
        schema = _CALIBRATED_SCHEMA.append(pa.field("answered_by", pa.string()))
    elif has_corrections:
        schema = _CALIBRATED_SCHEMA
    else:
        return _Content(tables, SCHEMA, num_rows)
    return _Content(map(source.adjusted, tables), schema, num_rows)


def _write_openai(tables: Iterator[pa.Table], model_names: dict[str, str], file: BinaryIO) -> int:
    """Write the rows in the format of OpenAI's batch API, and return how many there were.

    A row that was not asked has no line. `model_names` maps a row's fingerprint to its model.
    """
    num_lines = 0
    for row in export.as_rows(tables):
        if row["status"] != NOT_ASKED:
            export.write_json_lines([[openai.output_line(row, model_names.get(row["fingerprint"], ""))]], file)
            num_lines += 1
    return num_lines


@contextlib.contextmanager
def _standard_output() -> Iterator[BinaryIO]:
    """Yield standard output as a separately buffered file.

    If a write through `sys.stdout` failed, Python would try to flush its buffer again at exit, and fail a second time.
    """
    place = f"to standard output, or to a temporary file in {tempfile.gettempdir()}"
    with explaining_errors(place), open(sys.stdout.fileno(), "wb", closefd=False) as file:
        yield file


def _checking_at_end(tables: Iterator[pa.Table], check: Callable[[], None]) -> Iterator[pa.Table]:
    """Yield the tables and then call `check`, so that it can fail the export before the target is replaced."""
    yield from tables
    check()


def _ordered_tables(results: Results, job: Job | None, scratch: Path | None) -> Iterator[pa.Table]:
    """Return the current rows in the order of the job's manifest, or as they are stored if there is no job."""
    stored = results.stored
    if job is None:
        return export.in_stored_order(results.folder, stored)
    # The manifest's index is large. It is not kept in a variable, so that it is freed straight away.
    # `places` has the index in `stored.current` of each request's row, or -1 if it has none.
    places = stored.places(Indexer(job).index(WHOLE).entries["key"])
    # A row's rank is its position in the export.
    ranks = export.ranks_with_first(places[places >= 0], len(stored.current))
    return export.in_order(results.folder, stored, ranks, scratch)
