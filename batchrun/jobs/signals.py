"""Turns the signals that ask a job to stop into an orderly stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_UNWIND_SECONDS = 5.0


class Stopped(BaseException):
    """Not an Exception, so that no library's error handling swallows it."""

    exit_status = 75


class StopSignals:
    """The first signal raises Stopped at once or, while deferred, at the next `check`. Later ones change nothing."""

    def __init__(self) -> None:
        self._received: str | None = None
        self._deferred = False

    def __enter__(self) -> Self:
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # The process is about to end, with the status that it has earned.

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
        self.check()

    def check(self) -> None:
        if self._received:
            raise Stopped(self._received)

    def _handle(self, number: int, _frame: object) -> None:
        if self._received is None:
            self._received = signal.Signals(number).name
            if not self._deferred:
                # No row waits to be saved, so a download or a hash in some library's thread must not hold us up.
                timer = threading.Timer(_UNWIND_SECONDS, os._exit, [Stopped.exit_status])
                timer.daemon = True
                timer.start()
                self.check()
