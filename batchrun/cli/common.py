"""Helpers that several commands share: resolving flags to an output folder or a job, and printing a result.

`flags` is always the dict of keyword arguments that click passes to a command. The manifest is a job's input file, and
a gold value is a row's known right answer, against which the model's answer is measured.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchrun.core.errors import Refusal
from batchrun.jobs.command_line import job_from
from batchrun.jobs.console import printable
from batchrun.jobs.job import Job

if TYPE_CHECKING:
    from batchrun.io.folder import OutputFolder
    from batchrun.quality.gold import GoldReader

ERROR_ROWS_STATUS = 3  # The exit status of a command that completed, but with error rows.


def output_folder(flags: dict[str, Any]) -> "OutputFolder":
    """Return the folder given by --output, or else the default output folder for --manifest or --task."""
    from batchrun.io.folder import OutputFolder

    location = {"output": flags.get("output"), "manifest": flags.get("manifest")}
    if not location["output"]:
        location["task"] = flags.get("task")
    job = job_from(location, Job(manifest=()))  # With a base job, `job_from` does not insist on --manifest.
    if not (job.output or job.manifest):
        raise Refusal("give --output DIR or --manifest FILE")
    return OutputFolder(job.output_path)


def other_output_folder(path: Path | None) -> "OutputFolder | None":
    """Return the folder that a flag like --compare names, if it was given."""
    return output_folder({"output": path}) if path else None


def job_from_last_run(flags: dict[str, Any]) -> Job:
    """Return the job last run in the output folder, with `flags` applied on top, and marked as read-only.

    If there has been no run, build the job from the flags alone.
    """
    from batchrun.jobs.records import last_job

    folder = output_folder(flags)
    if not (flags["manifest"] or flags.get("task")):
        folder.require()  # Only an earlier run can supply the manifest, so fail if there are no results.
    return last_job(folder, flags) or replace(job_from(flags), output=folder.path, only_reads=True)


def input_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return --manifest and --task, which override the values recorded by the output folder's latest run."""
    return {"manifest": flags["manifest"], "task": flags["task"]}


def pop_gold(flags: dict[str, Any], make_job: Callable[[dict[str, Any]], Job] = job_from_last_run) -> "GoldReader":
    """Remove --gold, --gold-as and --gold-file from `flags`, and return the gold values that they describe.

    `make_job` builds the job from the remaining flags. It is called only to match a --gold-file to the job's rows.
    """
    from batchrun.quality.gold import GoldReader
    from batchrun.results.gold_files import read_gold_files

    fields = flags.pop("gold")
    read_as = flags.pop("gold_as")
    paths = flags.pop("gold_file")
    from_files = read_gold_files(paths, make_job(flags)) if paths else {}
    return GoldReader(fields, read_as, from_files)


def print_result(summary: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    """Print `summary` as one line of JSON if `as_json` is set, and the human-readable `lines` otherwise."""
    if as_json:
        lines = [json.dumps(summary)]
    for line in lines:
        click.echo(printable(line))
