"""Starts and stops a worker process, and carries messages to and from it without ever blocking the job."""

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
from batchrun.jobs.workers.devices import DeviceAssignment

WORKER_COMMAND = [sys.executable, "-P", "-m", "batchrun.jobs.workers.worker"]


class Exited:
    """The event that follows a worker's last message."""


class Events(queue.SimpleQueue[tuple["WorkerProcess", Any]]):
    def next(self, timeout: float) -> tuple["WorkerProcess | None", Any]:
        try:
            return self.get(timeout=timeout)
        except queue.Empty:
            return None, None


class WorkerProcess:
    def __init__(self, assignment: DeviceAssignment, events: Events) -> None:
        self._cpu_seconds = 0.0
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        # SLURM and terminals signal every process, and only the job should act on it. The mask survives exec.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [*WORKER_COMMAND, str(theirs.fileno())],
                    env=os.environ | assignment.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # Standard output is for the summary alone.
                )
            threading.Thread(target=self._receive, args=(events,), daemon=True).start()
            threading.Thread(target=self._deliver, daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def kill(self) -> None:
        self._outbox.put(None)
        self._process.kill()

    def has_worked(self) -> bool:
        """Whether it or its children have used the processor since the last call."""
        before = self._cpu_seconds
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(self._process.pid)
            self._cpu_seconds = sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))
        return self._cpu_seconds != before

    def wait(self, seconds: float) -> str:
        """Reaps the process, and says how it ended."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def _receive(self, events: Events) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                events.put((self, self._connection.recv()))
        events.put((self, Exited()))

    def _deliver(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)
