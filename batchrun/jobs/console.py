"""Messages and progress, on standard error."""

import contextlib
import sys
import time
from typing import Any

from batchrun.core.remote import without_credentials

LOG_SECONDS = 30.0
_LOG_FORMAT = "{n_fmt} of {total_fmt} requests ({percentage:.0f}%), {rate_noinv_fmt}, {remaining} left"


def _tqdm() -> Any:
    from tqdm import tqdm  # Slow to import, and some commands say nothing.

    return tqdm


def printable(text: str) -> str:
    """A manifest's text can reach a message, and must not reach the terminal as control codes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A full or closed log must not stop the job.
        _tqdm().write(f"batchrun: {printable(without_credentials(message))}", file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


class Progress:
    """A bar on a terminal, and a plain line now and then in a log file."""

    def __init__(self, done: int, total: int) -> None:
        self._initial = done
        self._total = total
        self._started = self._logged = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            self._bar = _tqdm()(
                total=total, initial=done, unit=" requests", smoothing=0, miniters=0, dynamic_ncols=True
            )

    def show(self, done: int) -> None:
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif now - self._logged >= LOG_SECONDS:
            self._logged = now
            elapsed = now - self._started
            say(
                _tqdm().format_meter(
                    done, self._total, elapsed, unit=" requests", initial=self._initial, bar_format=_LOG_FORMAT
                )
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
