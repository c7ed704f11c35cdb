"""Turns the signals that ask a job to stop into an orderly stop."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Stopped(BaseException):
    """Not an Exception, so that no library's error handling swallows it."""

    exit_status = 75


class StopSignals:
    """The first signal raises Stopped at once or, while deferred, at the next `check`. Later ones change nothing."""

    def __init__(self) -> None:
        self._received: str | None = None
        self._deferred = False

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if self._received else handler)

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
                self.check()
