"""Runs the command, with stand-in workers, in a process that is killed at a chosen step of its writing.

The tests of crash safety call `run` in a fork. A "durable step" is a call that changes the disk, and a "warm client" is
the command that starts a worker quickly (see warm.py).
"""

import gc
import importlib
import itertools
import os
import signal
import sys

from batchrun.io import compact, writer
from batchrun.jobs.workers import process
from benchmarks.stand_in import run_with_workers
from tests.support import warm

DURABLE_STEPS = ("fsync", "replace", "link", "rename", "unlink")  # The functions of `os` that change the disk.

for module in warm.JOB_MODULES:  # Once, before the forks.
    importlib.import_module(module)


def run(client, arguments, log, killed_at=None):
    """Run the command in this process, with its standard error in the file `log`.

    Its workers start through the warm `client`. The instants before and after each durable step are numbered from 0,
    and the process is killed at the one that `killed_at` names.
    """
    log_descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    standard_error = 2
    os.dup2(log_descriptor, standard_error)
    # Small parts, written at once, give a short job many durable steps.
    writer.FLUSH_SECONDS = 0
    writer.PART_BYTES = 4000
    compact.MERGED_BYTES = 60_000
    gc.freeze()
    process.WORKER_COMMAND[:-1] = client  # Only the last word stays, which is the worker's module.
    _arrange_kill(killed_at)
    sys.argv[1:] = map(str, arguments)
    run_with_workers("tests.support.faulty_worker")


def _arrange_kill(killed_at):
    """Wrap each durable step, so that this process kills itself at the instant numbered `killed_at`."""
    instants = itertools.count()

    def pass_instant():
        if next(instants) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def between_instants(function):
        def step(*arguments, **keywords):
            pass_instant()
            function(*arguments, **keywords)
            pass_instant()

        return step

    for name in DURABLE_STEPS:
        setattr(os, name, between_instants(getattr(os, name)))
