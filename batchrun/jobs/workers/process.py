"""Starts and stops a worker's process, and carries messages to and from it without ever blocking the job."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import psutil

from batchrun.jobs.signals import STOP_SIGNALS
from batchrun.jobs.workers.channel import Outbox, received
from batchrun.jobs.workers.devices import DeviceAssignment

WORKER_COMMAND = [sys.executable, "-P", "-m", "batchrun.jobs.workers.worker"]
_STANDARD_ERROR = 2


class Exited:
    """The event that follows a worker's last message."""


class Events(queue.SimpleQueue[tuple["WorkerProcess", Any]]):
    """The messages of all workers in the order of their arrival, each with the process that sent it."""

    def next(self, timeout: float) -> tuple["WorkerProcess | None", Any]:
        """Return the next event, or two Nones if none comes within so many seconds."""
        try:
            return self.get(timeout=timeout)
        except queue.Empty:
            return None, None


class WorkerProcess:
    """A running worker. What it sends appears in `events`."""

    def __init__(self, assignment: DeviceAssignment, events: Events) -> None:
        self._cpu_seconds = 0.0
        our_end, their_end = socket.socketpair()
        self._connection = Connection(our_end.detach())
        environment = os.environ | assignment.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # SLURM and terminals signal every process, and only the job should act on it. The mask survives exec.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with their_end:
                self._process = subprocess.Popen(
                    [*WORKER_COMMAND, str(their_end.fileno())],
                    env=environment,
                    pass_fds=[their_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=_STANDARD_ERROR,  # Standard output is for the summary alone.
                )
            threading.Thread(target=self._receive, args=(events,), daemon=True).start()
            self._outbox = Outbox(self._connection)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def send(self, message: object) -> None:
        """Queue a message for the worker."""
        self._outbox.send(message)

    def kill(self) -> None:
        """End the process at once."""
        self._outbox.close()
        self._process.kill()

    def has_worked(self) -> bool:
        """Return whether it or its children have used the processor since the last call."""
        previous_seconds = self._cpu_seconds
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            times = [process.cpu_times() for process in (worker, *worker.children(recursive=True))]
            self._cpu_seconds = sum(used.user + used.system for used in times)
        return self._cpu_seconds != previous_seconds

    def wait(self, seconds: float) -> str:
        """Reap the process, and return how it ended, in words that follow "a worker"."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        return f"exited with status {status}"

    def _receive(self, events: Events) -> None:
        for message in received(self._connection):
            events.put((self, message))
        events.put((self, Exited()))
