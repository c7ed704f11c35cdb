"""`batchrun check`, which validates a manifest (the input file of requests) without loading any weights."""

from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import ERROR_ROWS_STATUS, print_result
from batchrun.cli.help import Command
from batchrun.core.errors import Refusal
from batchrun.jobs.command_line import job_from


@click.command(cls=Command)
@options.model("Also find over-long rows and the token cost, with this model's tokenizer.")
@options.settings(*options.PROMPT_GROUPS, "allow_errors")
@options.as_json
def check(as_json: bool, **flags: Any) -> int:
    """List every bad row and repeated id in a manifest.

    It exits with 3 for bad rows, and with 2 for repeated ids.
    """
    job = job_from(flags)
    has_model = flags["model"] is not None
    if not has_model and (flags["max_length"] or flags["revision"]):
        raise Refusal("--max-length and --revision need --model")
    from batchrun.jobs.check import check_job, report_lines

    report = check_job(job, with_model=has_model)
    print_result(report, report_lines(report), as_json)
    if report["repeated_ids"]:
        return Refusal.exit_status
    if report["errors"] and not job.allow_errors:
        return ERROR_ROWS_STATUS
    return 0
