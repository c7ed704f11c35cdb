"""The top-level `batchrun` command, which runs a job if no subcommand is given. `main.py` adds the subcommands."""

import json
from typing import Any

import click
from click.core import ParameterSource

from batchrun.cli import options
from batchrun.cli.common import ERROR_ROWS_STATUS
from batchrun.cli.help import Group
from batchrun.core.errors import Refusal
from batchrun.jobs.command_line import job_from
from batchrun.jobs.console import say
from batchrun.jobs.signals import Stopped
from batchrun.version import __version__

_EXIT_STATUSES = (
    "Exit status: 0 complete, 1 failure, 2 refused before any work, 3 complete with error rows, 75 stopped by a signal."
)


@click.group(
    cls=Group,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    epilog=_EXIT_STATUSES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@options.settings("model", *options.RUN_GROUPS, "shard")
@options.as_json
@click.version_option(__version__, message="batchrun %(version)s")
@click.pass_context
def batchrun(context: click.Context, as_json: bool, **flags: Any) -> int:
    """Answer a manifest of requests into a folder of Arrow files. Run it again to resume.

    \b
      batchrun --manifest prompts.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
      batchrun export --manifest prompts.jsonl --to answers.csv

    Without a command, it runs the job. `batchrun COMMAND --help` lists a command's options.
    """
    if context.invoked_subcommand:
        _refuse_flags_before_command(context)
        return 0
    job = job_from(flags)
    from batchrun.jobs.run import run_job

    signals = context.obj  # The `StopSignals` that `main.py` passed to click.
    summary = run_job(job, signals)
    for line in summary.lines():
        say(line)
    if as_json:
        click.echo(json.dumps(summary.as_json()))
    if summary.stopped_by:
        return Stopped.exit_status
    say(f"results are in {job.output_path}")
    if summary.errors and not job.allow_errors:
        return ERROR_ROWS_STATUS
    return 0


def _refuse_flags_before_command(context: click.Context) -> None:
    """Refuse `batchrun --manifest FILE check`, because `check` would never see a flag that comes before it."""
    sources = [context.get_parameter_source(name) for name in context.params]
    if ParameterSource.COMMANDLINE in sources:
        raise Refusal(f"options go after the command: batchrun {context.invoked_subcommand} --manifest ...")
