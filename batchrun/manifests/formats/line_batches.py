"""Reads the rows of a CSV file some thousands at a time, with the line and the offset at which each one starts."""

import csv
import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TextIO

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.manifests.formats.dialect import Dialect
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile

_CHARACTERS_AT_ONCE = 1 << 17


class RowBatch(NamedTuple):
    """Consecutive rows of a file, as they are written."""

    rows: list[list[str]]
    lines: np.ndarray
    offsets: np.ndarray
    text: str  # All of their lines.


def row_batches(file: TextFile, dialect: Dialect, first_offset: int, counts_bytes: bool) -> Iterator[RowBatch]:
    """Yield all the rows. Offsets count the bytes of UTF-8 if `counts_bytes`, and else characters."""
    waiting_lines: list[str] = []  # They have been read, and are in no batch yet.
    reader = dialect.rows(chain.from_iterable(_line_lists(file, waiting_lines)))
    lines_before = 0
    offset = first_offset
    while True:
        rows, row_ends = _next_rows(file, reader, lines_before, waiting_lines)
        if not rows:
            return
        num_lines = row_ends[-1] - lines_before
        lines = waiting_lines[:num_lines]
        del waiting_lines[:num_lines]
        batch_text = "".join(lines)
        if counts_bytes and not batch_text.isascii():
            line_sizes = [len(line.encode(errors="surrogateescape")) for line in lines]
        else:
            line_sizes = list(map(len, lines))
        line_offsets = np.cumsum([offset, *line_sizes])
        row_starts = np.array([lines_before, *row_ends[:-1]])
        yield RowBatch(rows, row_starts + 1, line_offsets[row_starts - lines_before], batch_text)
        lines_before = row_ends[-1]
        offset = int(line_offsets[-1])


def lines_of(file: TextFile, text: TextIO) -> Iterator[str]:
    """Yield the lines of an open file one at a time, and refuse one that is over the limit."""
    for line in iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""):
        _refuse_long_line(file, line)
        yield line


def broken_quotes_refusal(file: TextFile, line: int, error: csv.Error) -> Refusal:
    """Return the refusal of a file whose row at this line has a quoted cell without a proper end."""
    return Refusal(
        f"manifest {file.path}, line {line}: a quoted cell is not closed properly ({error}), which "
        'hides where the next row starts; inside quotes, write " as ""'
    )


def _next_rows(
    file: TextFile, reader: Any, lines_before: int, waiting_lines: list[str]
) -> tuple[list[list[str]], list[int]]:
    """Return a csv.reader's rows until the lines at hand are used up, with the number of each row's last line."""
    rows: list[list[str]] = []
    row_ends: list[int] = []
    last_line = None
    try:
        for cells in reader:
            rows.append(cells)
            row_ends.append(reader.line_num)
            if last_line is None:  # The first row has made the reader fetch more lines, if it needed any.
                last_line = lines_before + len(waiting_lines)
            if reader.line_num >= last_line:
                break
    except csv.Error as error:
        first_line_of_row = (row_ends[-1] if row_ends else lines_before) + 1
        raise broken_quotes_refusal(file, first_line_of_row, error) from error
    return rows, row_ends


def _line_lists(file: TextFile, waiting_lines: list[str]) -> Iterator[list[str]]:
    """Yield the file's lines a list at a time, and add them to `waiting_lines` too."""
    with file.open_text("") as text:
        while piece := text.read(_CHARACTERS_AT_ONCE):
            rest_of_line = text.readline(MAX_RECORD_BYTES + 1)
            lines = io.StringIO(piece + rest_of_line, newline="").readlines()
            _refuse_long_line(file, lines[-1])
            waiting_lines += lines
            yield lines


def _refuse_long_line(file: TextFile, line: str) -> None:
    if len(line) > MAX_RECORD_BYTES:
        raise Refusal(f"manifest {file.path} has a line over the limit of {MAX_RECORD_BYTES >> 20} MiB")
