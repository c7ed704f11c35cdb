"""Makes the table that a second pass reads from the results of a first, and knows which answers it lacks."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from batchrun.core.errors import JobError, Refusal
from batchrun.core.stamps import stamp_of
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console, records
from batchrun.jobs.input_cache import cached
from batchrun.jobs.job import Job
from batchrun.jobs.sources import readers_of
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import folded
from batchrun.manifests.scanning import scan_unique
from batchrun.tasks.task import THE_TASK
from batchrun.version import __version__

if TYPE_CHECKING:
    from batchrun.results.wide import WideTable

SAMPLES_TABLE = "samples"  # The value of --table that asks for one row for each sample.
_GAPS_FILE = ".first-pass-gaps.json"  # It lies beside the table, and so describes the very rows that were read.


class _FailedQuestion(msgspec.Struct):
    num_errors: int
    empty_columns: list[str]  # Those that are null in its error rows.
    error_column: str


class _Gaps(msgspec.Struct):
    """What a pass has not answered."""

    output: str
    num_unanswered: int
    failed_questions: list[_FailedQuestion]
    allows_errors: bool


def first_pass_table(folder: OutputFolder, table: str | None, open_manifest: Callable[[Job], Manifest]) -> Path:
    """Return a file in the user's cache that holds the wide table of these results, or their samples."""
    from batchrun.io.export import write_for_next_pass
    from batchrun.manifests.formats.arrow import FOLDER_KEY, NOTATION_KEY
    from batchrun.results.results import Results
    from batchrun.results.wide import WideTable

    if (job := records.last_job(folder, {})) is None:
        raise Refusal(f"{folder.path} has no record of its run; use `batchrun export --wide`, and give that file")
    manifest = open_manifest(job)
    output = folder.path.resolve()
    name = f"{output.name}.arrow"
    by_sample = table == SAMPLES_TABLE

    def write(target: Path) -> None:
        results = Results(folder, warns=False)
        wide = WideTable(results, scan_unique(manifest), job.on_mismatch, results.corrections(), target)
        schema, tables = wide.by_sample() if by_sample else (wide.schema, wide.tables())
        own_metadata = {key: value for key, value in (schema.metadata or {}).items() if key == b"pandas"}
        _, source = manifest.open(0)
        of_source = {FOLDER_KEY: os.fsencode(source.folder.absolute()), NOTATION_KEY: source.notation.encode()}
        schema = schema.with_metadata(own_metadata | of_source)
        with open(target / name, "wb", opener=readers_of([job], [output]).create) as file:
            write_for_next_pass(tables, schema, file)
        # A pass that an unfinished one feeds is unfinished too.
        earlier = [gaps for gaps in _gaps_in(manifest) if gaps.num_unanswered]
        inherited = [msgspec.structs.replace(gaps, failed_questions=[]) for gaps in earlier]
        (target / _GAPS_FILE).write_bytes(msgspec.json.encode([*inherited, _gaps_of(wide, job, output)]))

    state = [*folder.parts().values(), stamp_of(folder.state / "calibration.json"), manifest.stamps(), job.reading]
    source = [bytes(output), SAMPLES_TABLE] if by_sample else bytes(output)
    try:
        copy = cached(source, [__version__, state, job.allow_errors], write)
    except OSError as error:
        raise JobError(
            f"cannot copy the rows of {folder.path} to the cache: {error.strerror or error}; "
            "mend this, or set XDG_CACHE_HOME"
        ) from error
    for gaps in _read_gaps(copy):
        if gaps.num_unanswered:
            console.warn(f"{gaps.output} is not complete, so some of its rows have no answers yet")
    return copy / name


def lack_of_answers(job: Job, manifest: Manifest) -> str | None:
    """Return what keeps a job over other jobs' results from being complete, with the remedy, or None."""
    for gaps in _gaps_in(manifest):
        if gaps.num_unanswered:
            return (
                f"{gaps.output} has no answer yet for {gaps.num_unanswered:,} requests. Finish that pass "
                "(`batchrun status` gives the command), and then run this one again"
            )
        if job.allow_errors or gaps.allows_errors:
            continue
        tested = _columns_in_where(job)
        for question in gaps.failed_questions:
            undecided = [name for name in question.empty_columns if folded(name) in tested]
            if undecided and folded(question.error_column) not in tested:
                return (
                    f"'where' reads {undecided[0]}, which is empty in {question.num_errors:,} error rows of "
                    f"{gaps.output}. Mend those rows, or run this pass again with --allow-errors to do without them"
                )
    return None


def _columns_in_where(job: Job) -> set[str]:
    if job.task_content is None or job.task_content.where is None:
        return set()
    from batchrun.tasks.templates import Expression  # Imports jinja2.

    return set(map(folded, Expression("where", job.task_content.where, THE_TASK).columns))


def _gaps_of(wide: "WideTable", job: Job, output: Path) -> _Gaps:
    failed_questions = []
    for question_id, num_errors in wide.num_errors.items():
        columns = wide.columns_of(question_id)
        empty_columns = [name for kind, name in columns.items() if kind not in ("error", "needs_review")]
        failed_questions.append(_FailedQuestion(num_errors, empty_columns, columns["error"]))
    return _Gaps(console.printable(str(output)), wide.num_unanswered, failed_questions, job.allow_errors)


def _gaps_in(manifest: Manifest) -> Iterator[_Gaps]:
    for path in manifest.paths:
        if path.suffix == ".arrow":
            yield from _read_gaps(path.parent)


def _read_gaps(folder: Path) -> list[_Gaps]:
    try:
        return msgspec.json.decode((folder / _GAPS_FILE).read_bytes(), type=list[_Gaps])
    except FileNotFoundError:  # The folder holds one of the user's own files.
        return []
