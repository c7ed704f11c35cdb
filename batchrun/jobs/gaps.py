"""Records which answers a first pass lacks, so that a second pass over its results is not marked complete too early.

A second pass is a job whose manifest is the output of another job, the first pass. It reads that output as a wide
table, with one row for each record and some columns for each question. The "gaps" are the requests of the first pass
that are unanswered or have failed.

`results/passes.py` writes the gaps beside the table that it makes for the second pass. They therefore describe exactly
the rows that the second pass reads, even if the first pass has made progress since.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from batchrun.jobs.job import Job
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import folded
from batchrun.tasks.task import THE_TASK

_GAPS_FILE = ".first-pass-gaps.json"


class FailedQuestion(msgspec.Struct):
    """A question for which some rows of a pass failed."""

    num_errors: int
    empty_columns: list[str]  # These columns of the wide table are null in the rows where the question failed.
    error_column: str  # This column of the wide table holds the question's errors.


class Gaps(msgspec.Struct):
    """What one pass has not answered."""

    output: str  # The path of the pass's output folder, for use in messages.
    num_unanswered: int  # The number of requests that have no answer yet.
    failed_questions: list[FailedQuestion]
    allows_errors: bool  # Whether the pass was run with --allow-errors.


def write_gaps(table_folder: Path, gaps_of_passes: list[Gaps]) -> None:
    """Store the gaps in the folder of the table that they describe."""
    (table_folder / _GAPS_FILE).write_bytes(msgspec.json.encode(gaps_of_passes))


def read_gaps(table_folder: Path) -> list[Gaps]:
    """Return the gaps of the table in this folder, with one entry for each pass that went into it."""
    try:
        return msgspec.json.decode((table_folder / _GAPS_FILE).read_bytes(), type=list[Gaps])
    except FileNotFoundError:  # The table is the user's own file, not the output of an earlier pass.
        return []


def gaps_in(manifest: Manifest) -> Iterator[Gaps]:
    """Yield the gaps of the earlier passes whose results are in the manifest."""
    for path in manifest.paths:
        if path.suffix == ".arrow":
            yield from read_gaps(path.parent)


def incomplete_reason(job: Job, manifest: Manifest) -> str | None:
    """Return a message saying why a second pass cannot be marked complete and how to fix that, or None if it can."""
    for gaps in gaps_in(manifest):
        if gaps.num_unanswered:
            return (
                f"{gaps.output} has no answer yet for {gaps.num_unanswered:,} requests. Finish that pass "
                "(`batchrun status` gives the command), and then run this one again"
            )
        if job.allow_errors or gaps.allows_errors:
            continue
        tested_columns = _columns_in_where(job)
        for question in gaps.failed_questions:
            # The filter cannot judge a row by a column that an error left empty. `folded` trims and lower-cases a name.
            empty_tested_columns = [name for name in question.empty_columns if folded(name) in tested_columns]
            # A filter that reads the error column is assumed to handle the failed rows deliberately.
            handles_errors = folded(question.error_column) in tested_columns
            if empty_tested_columns and not handles_errors:
                return (
                    f"'where' reads {empty_tested_columns[0]}, which is empty in {question.num_errors:,} error rows of "
                    f"{gaps.output}. Fix those rows, or run this pass again with --allow-errors to do without them"
                )
    return None


def _columns_in_where(job: Job) -> set[str]:
    """Return the lower-case names of the columns that the task's `where` filter reads."""
    if job.task_content is None or job.task_content.where is None:
        return set()
    from batchrun.tasks.templates import Expression  # Imported late, because it loads jinja2.

    where = Expression("where", job.task_content.where, THE_TASK)  # "where" and THE_TASK name it in error messages.
    return {folded(name) for name in where.columns}
