"""Turns the signals that ask a job to stop into an exception, so that finished rows are saved on the way out."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# After a signal, a process with no unsaved rows has this long to exit normally before it is forced to.
_EXIT_GRACE_SECONDS = 5.0


class Stopped(BaseException):
    """A signal has stopped the job. It is not an Exception, so that no library's error handling swallows it."""

    exit_status = 75  # This is EX_TEMPFAIL in sysexits.h. Running the same command again resumes the job.


class StopSignals:
    """Handles the stop signals inside a `with` block.

    The first signal raises Stopped immediately. Inside a `deferred` block, it is raised by the next `check` instead.
    Further signals are ignored.
    """

    def __init__(self) -> None:
        self._signal_name: str | None = None
        self._is_deferred = False

    def __enter__(self) -> Self:
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        # The process is about to end, and a late signal must not change its exit status.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal back until the block calls `check` or ends. Use it while there are unsaved rows."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        self.check()

    def check(self) -> None:
        """Raise Stopped if a signal has arrived."""
        if self._signal_name:
            raise Stopped(self._signal_name)

    def _handle(self, number: int, _frame: object) -> None:
        if self._signal_name is not None:
            return
        self._signal_name = signal.Signals(number).name
        if self._is_deferred:
            return
        # There are no unsaved rows. Force the exit if a library's thread, busy downloading or hashing, delays it.
        forced_exit = threading.Timer(_EXIT_GRACE_SECONDS, os._exit, args=[Stopped.exit_status])
        forced_exit.daemon = True
        forced_exit.start()
        self.check()
