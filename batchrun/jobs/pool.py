"""Starts and stops worker processes, and carries messages to and from them without ever blocking the job."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, Self

from batchrun.jobs.devices import Seat
from batchrun.jobs.signals import STOP_SIGNALS

Events = queue.SimpleQueue[tuple["Worker", Any]]
WORKER_COMMAND = [sys.executable, "-P", "-m", "batchrun.jobs.worker"]


class Exited:
    """The event that follows a worker's last message."""


class Worker:
    def __init__(self, seat: Seat, events: Events) -> None:
        self.seat = seat
        self.fingerprint = ""
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        # SLURM and terminals signal every process, and only the job should act on it. The mask survives exec.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [*WORKER_COMMAND, str(theirs.fileno())],
                    env=os.environ | seat.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)},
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

    def wait(self) -> str:
        """Reaps the process, and says how it ended."""
        try:
            status = self._process.wait(timeout=3)
        except subprocess.TimeoutExpired:
            return "cannot be killed"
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


class Pool:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._events: Events = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.kill()  # A worker holds nothing that needs saving.
        for worker in self.workers:
            worker.wait()

    def start(self, seat: Seat) -> None:
        self.workers.append(Worker(seat, self._events))

    def next_event(self, timeout: float) -> tuple[Worker, Any] | None:
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None
