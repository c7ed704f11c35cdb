"""`batchrun render`, which prints the prompts exactly as the model would receive them."""

import json
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import ERROR_ROWS_STATUS
from batchrun.cli.help import Command
from batchrun.jobs.command_line import job_from
from batchrun.jobs.console import say


@click.command(cls=Command)
@options.settings("model", *options.PROMPT_GROUPS, "limit", "sample", "allow_errors")
def render(**flags: Any) -> int:
    """Print the exact prompts, one JSON line per request."""
    job = job_from(flags)
    from batchrun.jobs.render import render_job

    has_errors = False
    for rendered in render_job(job):
        if isinstance(rendered, str):  # A request that cannot be rendered yields its error message instead.
            say(f"error row: {rendered}")
            has_errors = True
        else:
            click.echo(json.dumps(rendered))
    if has_errors and not job.allow_errors:
        return ERROR_ROWS_STATUS
    return 0
