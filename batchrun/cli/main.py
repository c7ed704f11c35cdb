"""The entry point of `batchrun`. It gathers the commands, and turns each failure into one line and an exit status."""

import os
import sys
from typing import NoReturn

import click

from batchrun.cli.ask import ask
from batchrun.cli.calibrate import calibrate
from batchrun.cli.check import check
from batchrun.cli.compact import compact
from batchrun.cli.doctor import doctor
from batchrun.cli.estimate import estimate
from batchrun.cli.evaluate import evaluate
from batchrun.cli.export import export
from batchrun.cli.init import init
from batchrun.cli.kv_stats import kv_stats
from batchrun.cli.lm_eval import lm_eval
from batchrun.cli.options import with_each_manifest_flagged
from batchrun.cli.render import render
from batchrun.cli.report import report
from batchrun.cli.run import batchrun
from batchrun.cli.save_student import save_student
from batchrun.cli.status import status
from batchrun.cli.submit import submit
from batchrun.cli.train_heads import train_heads
from batchrun.cli.tune import tune
from batchrun.core.errors import JobError, Refusal, one_line
from batchrun.jobs.console import say
from batchrun.jobs.quiet import quiet_libraries
from batchrun.jobs.signals import Stopped, StopSignals

# `--help` lists the commands in this order, which is roughly the order in which a user needs them.
_COMMANDS = [
    ask,
    init,
    check,
    render,
    submit,
    status,
    export,
    evaluate,
    estimate,
    calibrate,
    report,
    lm_eval,
    tune,
    save_student,
    doctor,
    compact,
    train_heads,
    kv_stats,
]
for command in _COMMANDS:
    batchrun.add_command(command)


def main() -> NoReturn:
    """Run the command that the process's arguments name, and exit with its status."""
    quiet_libraries()
    sys.exit(_run_command(with_each_manifest_flagged(sys.argv[1:])))


def _run_command(arguments: list[str]) -> int:
    """Return the command's exit status. A failure is reported in one line, without a traceback."""
    try:
        with StopSignals() as signals:
            # With standalone_mode=False, click returns the command's status and lets its exceptions propagate.
            return batchrun.main(arguments, prog_name="batchrun", standalone_mode=False, obj=signals)
    except click.ClickException as error:
        message = one_line(Exception(error.format_message()))  # `one_line` takes an exception, not a string.
        say(f"error: {message}")
        return Refusal.exit_status
    except Stopped as stop:
        say(f"stopped by {stop}")
        return Stopped.exit_status
    except JobError as error:
        say(f"error: {error}")
        return error.exit_status
    except Exception as error:
        if os.environ.get("BATCHRUN_DEBUG"):
            raise
        say(f"error: {type(error).__name__}: {one_line(error)} (BATCHRUN_DEBUG=1 shows where)")
        return JobError.exit_status
