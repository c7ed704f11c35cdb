"""`batchrun init`, which drafts a task file: the YAML that says what to ask about each row of an input table."""

from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.help import Command
from batchrun.jobs.command_line import job_from


@click.command(cls=Command)
@options.settings("manifest", "encoding", "columns", "table")
def init(**flags: Any) -> int:
    """Print a task file, guessed from the manifest's columns."""
    job = job_from(flags)
    from batchrun.jobs.init import guessed_task

    click.echo(guessed_task(job), nl=False)
    return 0
