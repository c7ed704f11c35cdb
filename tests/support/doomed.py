"""Runs the command in a process that is killed at a chosen step of its writing."""

import itertools
import os
import signal
import sys

import batchrun.jobs.run  # noqa: F401 (imported once, before the forks)
from batchrun.io import compact, writer
from benchmarks.stand_in import run_with_workers

DURABLE_STEPS = ("fsync", "replace", "link", "rename", "unlink")


def run(arguments, log, killed_at=None):
    """`killed_at` counts the instants before and after each call that changes the disk."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    writer.FLUSH_SECONDS, writer.PART_BYTES, compact.MERGED_BYTES = 0, 4000, 60_000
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
