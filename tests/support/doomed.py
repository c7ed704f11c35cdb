"""Runs the `batchrun` command in a process that kills itself just before or after a chosen file operation.

The tests of crash safety call `run` in a fork. The job's workers are stand-ins, which answer without a model. A
"durable step" is a call that changes the disk.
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

# Import these once, here, so that each forked process does not have to.
for module in warm.JOB_MODULES:
    importlib.import_module(module)


def run(client, arguments, log, killed_at=None):
    """Run the command in this process, with its standard error in the file `log`.

    `client` is a command that replaces `python -m` and starts workers quickly (see warm.py). The instants before and
    after each durable step are numbered from 0. The process is killed at instant `killed_at`, or never if that is None.
    """
    log_descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    standard_error = 2
    os.dup2(log_descriptor, standard_error)
    # Use small output files and flush them immediately, so that even a short job has many durable steps.
    writer.FLUSH_SECONDS = 0
    writer.PART_BYTES = 4000
    compact.MERGED_BYTES = 100_000  # This holds three parts, which are mostly schema.
    gc.freeze()  # A garbage collection in a fork would touch, and so copy, the parent's memory pages.
    process.WORKER_COMMAND[:-1] = client  # Replace `python -m`, and keep the last item, the worker's module name.
    _arrange_kill(killed_at)
    sys.argv[1:] = map(str, arguments)
    run_with_workers("tests.support.faulty_worker")


def _arrange_kill(killed_at):
    """Wrap each durable step, so that this process kills itself at the instant numbered `killed_at`."""
    instants = itertools.count()

    def kill_if_due():
        if next(instants) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def with_kill_points(function):
        def step(*arguments, **keywords):
            kill_if_due()
            function(*arguments, **keywords)
            kill_if_due()

        return step

    for name in DURABLE_STEPS:
        setattr(os, name, with_kill_points(getattr(os, name)))
