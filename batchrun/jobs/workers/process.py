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

# -P keeps the current folder off the worker's sys.path.
WORKER_COMMAND = [sys.executable, "-P", "-m", "batchrun.jobs.workers.worker"]
_STDERR_DESCRIPTOR = 2


class Exited:
    """The event that is queued after a worker's last message, when its connection closes."""


class Events(queue.SimpleQueue[tuple["WorkerProcess", Any]]):
    """The messages of all workers in the order of their arrival, each with the process that sent it."""

    def next(self, timeout: float) -> tuple["WorkerProcess | None", Any]:
        """Return the next event, or (None, None) if none arrives within `timeout` seconds."""
        try:
            return self.get(timeout=timeout)
        except queue.Empty:
            return None, None


class WorkerProcess:
    """A running worker process. The messages that it sends are put into `events`."""

    def __init__(self, assignment: DeviceAssignment, events: Events) -> None:
        self._cpu_seconds = 0.0
        our_end, their_end = socket.socketpair()
        self._connection = Connection(our_end.detach())
        environment = os.environ | assignment.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # SLURM and terminals send stop signals to every process, but only the job's main process should act on them.
        # So block them while starting the worker, which inherits the signal mask and keeps it across exec.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with their_end:
                self._process = subprocess.Popen(
                    [*WORKER_COMMAND, str(their_end.fileno())],
                    env=environment,
                    pass_fds=[their_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=_STDERR_DESCRIPTOR,  # Standard output is reserved for the job's summary.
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
        """Return whether the worker or its children have used any CPU time since the last call."""
        previous_seconds = self._cpu_seconds
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            times = [process.cpu_times() for process in (worker, *worker.children(recursive=True))]
            self._cpu_seconds = sum(used.user + used.system for used in times)
        return self._cpu_seconds != previous_seconds

    def wait(self, seconds: float) -> str:
        """Wait up to `seconds` for the process to exit, and return a phrase that completes "a worker ..."."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status < 0:  # Popen reports death by signal N as -N.
            return f"was killed by {signal.Signals(-status).name}"
        return f"exited with status {status}"

    def _receive(self, events: Events) -> None:
        for message in received(self._connection):
            events.put((self, message))
        events.put((self, Exited()))
