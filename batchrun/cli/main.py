"""The `batchrun` command. Each command imports what it needs, so that `--help` is quick."""

import json
import os
import sys
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from batchrun.cli import commands, fitting, options, quality
from batchrun.core.errors import JobError, Refusal, one_line
from batchrun.jobs.command_line import job_from
from batchrun.jobs.console import say
from batchrun.jobs.quiet import quiet_libraries
from batchrun.jobs.signals import Stopped, StopSignals
from batchrun.version import __version__


@click.group(
    invoke_without_command=True,
    commands=[*commands.ALL, *quality.ALL, *fitting.ALL],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@options.default_model_option
@options.flags(*options.RUNNING, "shard")
@options.json_option
@click.version_option(__version__, message="batchrun %(version)s")
@click.pass_context
def batchrun(context: click.Context, as_json: bool, **flags: Any) -> int:
    """Answers a manifest of requests into a folder of Arrow files. Run it again to resume.

    Exit status: 0 complete, 1 failure, 2 refused before any work, 3 complete with error rows, 75 stopped by a signal.
    """
    if context.invoked_subcommand:
        if any(context.get_parameter_source(name) == ParameterSource.COMMANDLINE for name in context.params):
            raise Refusal(f"options go after the command: batchrun {context.invoked_subcommand} --manifest ...")
        return 0
    job = job_from(flags)
    from batchrun.jobs.run import run_job

    summary = run_job(job, context.obj)
    for line in summary.lines():
        say(line)
    if as_json:
        click.echo(json.dumps(summary.as_json()))
    if summary.stopped_by:
        return Stopped.exit_status
    say(f"results are in {job.output_path}")
    return commands.ERROR_ROWS_STATUS if summary.errors and not job.allow_errors else 0


def main() -> NoReturn:
    quiet_libraries()
    arguments = options.with_each_manifest_flagged(sys.argv[1:])
    try:
        with StopSignals() as signals:
            status = batchrun.main(arguments, prog_name="batchrun", standalone_mode=False, obj=signals)
    except click.ClickException as error:
        status = _fail(one_line(Exception(error.format_message())), Refusal.exit_status)
    except Stopped as stop:
        say(f"stopped by {stop}")
        status = Stopped.exit_status
    except JobError as error:
        status = _fail(str(error), error.exit_status)
    except Exception as error:
        if os.environ.get("BATCHRUN_DEBUG"):
            raise
        status = _fail(
            f"{type(error).__name__}: {one_line(error)} (BATCHRUN_DEBUG=1 shows where)", JobError.exit_status
        )
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    say(f"error: {message}")
    return status
