"""`batchrun doctor`, which examines the machine before a job is run on it."""

from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import print_result
from batchrun.cli.help import Command
from batchrun.core.errors import JobError
from batchrun.jobs.command_line import blank_job, job_from


@click.command(cls=Command)
@options.model("Also load this model, and say how much KV cache it leaves room for.")
@options.settings("model_files", "loading", "engine", "workers")
@options.as_json
def doctor(as_json: bool, **flags: Any) -> int:
    """Report the devices, kernels, self-check and memory.

    It exits with 1 if something is wrong.
    """
    from batchrun.jobs.doctor import examine, finding_lines

    job = job_from(flags, blank_job())
    report = examine(job, with_model=flags["model"] is not None)
    print_result(report, finding_lines(report), as_json)
    return JobError.exit_status if report["problems"] else 0
