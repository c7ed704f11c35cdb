"""Runs the command in a process that is killed at a chosen step of its writing."""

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

DURABLE_STEPS = ("fsync", "replace", "link", "rename", "unlink")

for module in warm.JOB_MODULES:  # Once, before the forks.
    importlib.import_module(module)


def run(client, arguments, log, killed_at=None):
    """`killed_at` counts the instants before and after each call that changes the disk."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    writer.FLUSH_SECONDS, writer.PART_BYTES, compact.MERGED_BYTES = 0, 4000, 60_000
    gc.freeze()
    process.WORKER_COMMAND[:-1] = client
    instants = itertools.count()

    def instant():
        if next(instants) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def guarded(call):
        def step(*arguments, **named):
            instant()
            call(*arguments, **named)
            instant()

        return step

    for name in DURABLE_STEPS:
        setattr(os, name, guarded(getattr(os, name)))
    sys.argv[1:] = map(str, arguments)
    run_with_workers("tests.support.faulty_worker")
