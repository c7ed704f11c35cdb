"""Reads the rows of a CSV file in large batches, with the line number and the offset at which each row starts."""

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
    lines: np.ndarray  # The number of the line on which each row starts, from 1.
    offsets: np.ndarray  # The offset in the file at which each row starts.
    text: str  # The unparsed text of all the rows.


def row_batches(file: TextFile, dialect: Dialect, first_offset: int, counts_bytes: bool) -> Iterator[RowBatch]:
    """Yield all the rows. Offsets count the bytes of UTF-8 if `counts_bytes`, and else characters."""
    # `waiting_lines` holds the lines that have been read but are not yet in a batch. Advancing `line_lists` reads
    # more of the file, and appends the new lines to `waiting_lines` as a side effect.
    waiting_lines: list[str] = []
    line_lists = _line_lists(file, waiting_lines)
    lines_before = 0
    offset = first_offset
    while waiting_lines or next(line_lists, []):
        rows = _parse_single_line_rows(dialect, waiting_lines)
        if rows is None:
            # A quoted cell may span lines, so let the parser read further to finish the last row. The list is
            # copied because reading further appends to it.
            later_lines = chain.from_iterable(line_lists)
            reader = dialect.rows(chain(waiting_lines.copy(), later_lines))
            rows, row_ends = _rows_up_to_line(len(waiting_lines), reader, file, lines_before)
        else:
            row_ends = np.arange(1, len(rows) + 1)
        # `row_ends[i]` is the number of waiting lines up to the end of row i.
        num_lines = int(row_ends[-1])
        lines = waiting_lines[:num_lines]
        del waiting_lines[:num_lines]
        text = "".join(lines)
        if counts_bytes and not text.isascii():
            line_sizes = [len(line.encode(errors="surrogateescape")) for line in lines]
        else:
            line_sizes = list(map(len, lines))
        line_ends = np.fromiter(line_sizes, np.int64, num_lines).cumsum()
        line_offsets = offset + np.append(0, line_ends)  # The extra last item is where the next batch starts.
        row_starts = np.append(0, row_ends[:-1])
        yield RowBatch(rows, lines_before + row_starts + 1, line_offsets[row_starts], text)
        lines_before += num_lines
        offset = int(line_offsets[-1])


def lines_of(file: TextFile, text: TextIO) -> Iterator[str]:
    """Yield the lines of an open file one at a time, and refuse one that is over the limit."""
    for line in iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""):
        _refuse_long_line(file, line)
        yield line


def broken_quotes_refusal(file: TextFile, line: int, error: csv.Error) -> Refusal:
    """Return the error for a quoted cell that is not closed properly, in the row at this line."""
    return Refusal(
        f"manifest {file.path}, line {line}: a quoted cell is not closed properly ({error}), which "
        'hides where the next row starts; inside quotes, write " as ""'
    )


def _parse_single_line_rows(dialect: Dialect, lines: list[str]) -> list[list[str]] | None:
    """Return the rows if each line is exactly one row, or else None."""
    try:
        rows = list(dialect.rows(lines))
    except csv.Error:  # The last row may continue in the lines that follow.
        return None
    return rows if len(rows) == len(lines) else None


def _rows_up_to_line(
    last_line: int, reader: Any, file: TextFile, lines_before: int
) -> tuple[list[list[str]], np.ndarray]:
    """Return a csv.reader's rows up to the one that holds `last_line`, and the line at which each one ends."""
    rows: list[list[str]] = []
    row_ends = [0]
    try:
        for cells in reader:
            rows.append(cells)
            row_ends.append(reader.line_num)
            if reader.line_num >= last_line:
                break
    except csv.Error as error:
        raise broken_quotes_refusal(file, lines_before + row_ends[-1] + 1, error) from error
    return rows, np.array(row_ends[1:])


def _line_lists(file: TextFile, waiting_lines: list[str]) -> Iterator[list[str]]:
    """Yield the file's lines a list at a time, and add them to `waiting_lines` too."""
    with file.open_text(newline="") as text:
        while chunk := text.read(_CHARACTERS_AT_ONCE):
            rest_of_line = text.readline(MAX_RECORD_BYTES + 1)
            lines = io.StringIO(chunk + rest_of_line, newline="").readlines()
            _refuse_long_line(file, lines[-1])
            waiting_lines += lines
            yield lines


def _refuse_long_line(file: TextFile, line: str) -> None:
    if len(line) > MAX_RECORD_BYTES:
        raise Refusal(f"manifest {file.path} has a line over the limit of {MAX_RECORD_BYTES >> 20} MiB")
