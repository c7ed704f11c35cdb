"""`batchrun status`, which reports a job's progress by comparing its output folder with its manifest (input file)."""

from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import job_from_last_run, print_result
from batchrun.cli.help import Command


@click.command(cls=Command)
@options.model("Count rows of any other model as stale.", default_text="the latest run's")
@options.settings(*options.PROMPT_GROUPS, "shard_by")
@options.shards
@options.as_json
def status(as_json: bool, shards: int | None, **flags: Any) -> int:
    """Show how far each shard is, and how to finish.

    What is not given is as in the latest run.
    """
    from batchrun.jobs.status import job_status, status_lines

    job = job_from_last_run(flags)
    needs_model = bool(flags["model"] or flags["prompt_format"])
    progress = job_status(job, shards, with_model=needs_model)
    print_result(progress, status_lines(progress), as_json)
    return 0
