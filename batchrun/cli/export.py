"""`batchrun export`, which turns an output folder into one file."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import job_from_last_run, other_output_folder, output_folder, pop_gold, print_result
from batchrun.cli.help import Command
from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.jobs.console import say
from batchrun.jobs.job import Job


@click.command(cls=Command)
@options.settings("manifest", "output", "task")
@options.target_file("The file to write.", default_text="standard output")
@options.flag(
    "--format",
    "file_format",
    type=click.Choice(["parquet", "jsonl", "csv", "xlsx", "arrow", "openai"]),
    help="The file's format.",
    default_text="from the file's name, else jsonl",
)
@options.flag("--manifest-order", is_flag=True, help="Order the rows as the manifest does.")
@options.flag("--wide", is_flag=True, help="One row per input row: its columns, and each question's label.")
@options.flag("--overlay", type=options.PATH, metavar="DIR", help="Another output, whose answers replace these.")
@options.flag("--review", type=options.COUNT, metavar="N", help="As --wide, but N rows drawn for a person to label.")
@options.gold
@options.extract
@options.uncalibrated
@options.as_json
def export(
    target: Path | None,
    file_format: str | None,
    manifest_order: bool,
    wide: bool,
    overlay: Path | None,
    review: int | None,
    extract: str | None,
    uncalibrated: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Write the current rows to one file."""
    if as_json and target is None:
        raise Refusal("--json needs --to FILE, since the rows would go to standard output too")
    from batchrun.jobs.targets import refuse_gold_file
    from batchrun.results.export import Shape, export_results

    if target is not None:
        refuse_gold_file(target, flags["gold_file"])
    gold = pop_gold(flags)
    if gold.is_named and not review:
        raise Refusal("--gold and --gold-file say which rows need no review, so they need --review")
    if extract and not wide:
        raise Refusal("--extract adds a column to the wide table, so it needs --wide")
    shape = Shape(
        wide=wide or bool(review),
        calibrated=not uncalibrated,
        overlay=other_output_folder(overlay),
        review=review,
        gold=gold,
        extract=extract,
    )
    job = _job_for_order(flags, needs_manifest=manifest_order or shape.wide, file_format=file_format)
    num_rows = export_results(output_folder(flags), target, file_format, job, shape)
    say(f"exported {num_rows:,} rows")
    print_result({"rows": num_rows, "file": str(target)}, [], as_json)
    return 0


def _job_for_order(flags: dict[str, Any], needs_manifest: bool, file_format: str | None) -> Job | None:
    """Return the job whose manifest (input file) sets the order of the rows, or None to keep their stored order."""
    if needs_manifest:
        return job_from_last_run(flags)
    if file_format == "openai":  # Use the input order if the manifest is still available, but do not require it.
        job = job_from_last_run(flags)
        if all(path.exists() or is_remote(path) for path in job.manifest):
            return job
    return None
