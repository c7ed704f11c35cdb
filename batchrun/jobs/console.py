"""Writes messages and progress to standard error, which leaves standard output to a command's results."""

import contextlib
import sys
import time
from typing import Any

from batchrun.core.remote import without_credentials

LOG_SECONDS = 30.0  # The time between two progress lines in a log file.
_LOG_FORMAT = "{n_fmt} of {total_fmt}{unit} ({percentage:.0f}%), {rate_noinv_fmt}, {remaining} left"


def _tqdm() -> Any:
    """Import tqdm on first use, because the import is slow and some commands never print a message."""
    from tqdm import tqdm

    return tqdm


def printable(text: str) -> str:
    """Return the text with its control characters escaped.

    Messages may quote the user's input data, and the terminal must not execute any escape sequences in it.
    """
    if text.isprintable():
        return text
    return "".join(_escaped(character) for character in text)


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character).strip("'")


def say(message: str) -> None:
    """Print one line, without any credentials that a URL in it holds, and without breaking a progress bar."""
    line = f"batchrun: {printable(without_credentials(message))}"
    with contextlib.suppress(OSError):  # A full or closed log must not stop the job.
        _tqdm().write(line, file=sys.stderr)


def warn(message: str) -> None:
    """Print one line that is marked as a warning."""
    say(f"warning: {message}")


class Progress:
    """Shows how many requests are done: as a bar on a terminal, or as an occasional line in a log file."""

    def __init__(self, done: int, total: int, unit: str = "requests") -> None:
        self._unit = f" {unit}"
        self._done_at_start = done
        self._total = total
        self._started_at = time.monotonic()
        self._logged_at = self._started_at
        self._bar = None
        if sys.stderr.isatty():
            tqdm = _tqdm()
            # smoothing=0 shows the average rate of the whole run. miniters=0 lets any update redraw the bar.
            self._bar = tqdm(total=total, initial=done, unit=self._unit, smoothing=0, miniters=0, dynamic_ncols=True)

    def show(self, done: int) -> None:
        """Update the display. `done` includes the requests that were already done when this run started."""
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif now - self._logged_at >= LOG_SECONDS:
            self._logged_at = now
            line = _tqdm().format_meter(
                n=done,
                total=self._total,
                elapsed=now - self._started_at,
                unit=self._unit,
                initial=self._done_at_start,
                bar_format=_LOG_FORMAT,
            )
            say(line)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
