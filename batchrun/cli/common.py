"""What several commands do with their flags and their findings."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from batchrun.core.errors import Refusal
from batchrun.jobs.command_line import job_from
from batchrun.jobs.console import printable
from batchrun.jobs.job import Job

if TYPE_CHECKING:
    from batchrun.io.folder import OutputFolder
    from batchrun.quality.gold import Gold


def folder_of(flags: dict[str, Any]) -> "OutputFolder":
    from batchrun.io.folder import OutputFolder

    where = {name: flags.get(name) for name in ("output", "manifest", "task")}
    if not any(where.values()):
        raise Refusal("give --output DIR or --manifest FILE")
    job = job_from(where | {"task": None} if where["output"] else where, Job(()))
    if not (job.output or job.manifest):
        raise Refusal("give --output DIR or --manifest FILE")
    return OutputFolder(job.output_path)


def job_as_last_time(flags: dict[str, Any]) -> Job:
    from batchrun.jobs.records import last_job

    folder = folder_of(flags)
    if not (flags["manifest"] or flags.get("task")):
        folder.require()
    return last_job(folder, flags) or replace(job_from(flags), output=folder.path, only_reads=True)


def gold_of(flags: dict[str, Any], job_of: Callable[[dict[str, Any]], Job] = job_as_last_time) -> "Gold":
    """Take the gold's flags out of `flags`. `job_of` makes the job from the rest, if a file's rows must be found."""
    from batchrun.quality.gold import Gold
    from batchrun.results.review import read_gold_files

    fields = flags.pop("gold")
    read_as = flags.pop("gold_as")
    paths = flags.pop("gold_file")
    return Gold(fields, read_as, read_gold_files(paths, job_of(flags)) if paths else {})


def show(facts: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    for line in [json.dumps(facts)] if as_json else lines:
        click.echo(printable(line))
