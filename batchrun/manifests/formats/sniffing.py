"""Finds out how a CSV or TSV file is written: its delimiter, the row of its header, and its kind of quoting.

A "misfit" is a row whose number of cells does not fit the header. A good guess leaves few misfits.
"""

import contextlib
import csv
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from batchrun.core.errors import Refusal
from batchrun.manifests.formats.dialect import Dialect, Quoting
from batchrun.manifests.formats.grid import OPENING_ROWS
from batchrun.manifests.formats.header import header_row, no_header
from batchrun.manifests.formats.line_batches import lines_of
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import Hints

_DELIMITERS = ",;\t|"  # In a tie, the delimiter that comes first here wins.


class Header(NamedTuple):
    """A file's header, and the delimiter with which it was found."""

    delimiter: str | None  # This is None for plain text, in which each whole line is one cell.
    row: int  # The header's index from 0, or -1 if the file has no header and --columns gives the names.
    names: list[str]


class _Candidate(NamedTuple):
    header: Header
    num_names: int  # The number of header cells that are not empty.
    num_misfits: int  # How many of the file's first rows have a width that does not fit the header.


def find_header(file: TextFile, hints: Hints) -> Header:
    """Try each delimiter, and return the header with the most names. In a tie, prefer the fewest misfits."""
    openings = {delimiter: opening_rows(file, delimiter) for delimiter in _DELIMITERS}
    candidates = []
    for delimiter, rows in openings.items():
        if hints.columns:
            header = Header(delimiter, row=-1, names=hints.columns)
            num_misfits = sum(len(row) != len(hints.columns) for row in rows)
            candidates.append(_Candidate(header, len(hints.columns), num_misfits))
            continue
        row_number = header_row(rows, hints.sought)
        if row_number is not None:
            header = Header(delimiter, row=row_number, names=rows[row_number])
            num_names = sum(1 for name in header.names if name)
            num_misfits = sum(len(row) > len(header.names) for row in rows[row_number:])
            candidates.append(_Candidate(header, num_names, num_misfits))
    if not candidates:
        raise no_header(file.path, openings.values(), hints)
    best = min(candidates, key=lambda candidate: (-candidate.num_names, candidate.num_misfits))
    return best.header


def opening_rows(file: TextFile, delimiter: str | None) -> list[list[str]]:
    """Return the file's first rows, split at this delimiter. Stop early if a row cannot be parsed."""
    rows: list[list[str]] = []
    with file.open_text(newline=None) as text, contextlib.suppress(csv.Error):
        all_rows = Dialect(delimiter).rows(lines_of(file, text), is_strict=False)
        rows.extend(islice(all_rows, OPENING_ROWS))  # Unlike `list(...)`, this keeps the rows before an error.
    return rows


def find_quoting(file: TextFile, header: Header, hints: Hints) -> Quoting:
    """Return how the file writes a quotation mark. It may read the whole file to find out."""
    if header.delimiter is None:
        return "none"
    # `earlier_rules` reads the file as releases up to 0.3 did, without backslash escapes.
    if not hints.earlier_rules and _uses_backslashes(file, header):
        return "backslash"
    is_multi_column_tsv = header.delimiter == "\t" and len(header.names) > 1
    if is_multi_column_tsv and not _tsv_uses_quotes(file, header):
        return "none"
    return "doubled"


def _uses_backslashes(file: TextFile, header: Header) -> bool:
    """Return whether treating backslashes as escapes fixes a file that does not parse cleanly as standard CSV."""
    if not any('\\"' in chunk for chunk in file.chunks()):
        return False
    standard_misfits = _num_misfits(file, header, "doubled")
    if not standard_misfits:
        return False
    backslash_misfits = _num_misfits(file, header, "backslash")
    fixes_broken_quotes = standard_misfits == math.inf and backslash_misfits < math.inf
    return backslash_misfits == 0 or fixes_broken_quotes


def _num_misfits(file: TextFile, header: Header, quoting: Quoting) -> float:
    """Count the rows that are not as wide as the header. Broken quotes count as infinitely many."""
    all_rows = _all_rows(file, Dialect(header.delimiter, quoting))
    rows_below_header = islice(all_rows, header.row + 1, None)
    try:
        return sum(len(cells) != len(header.names) for cells in rows_below_header if any(cells))
    except (csv.Error, Refusal):
        return math.inf


def _tsv_uses_quotes(file: TextFile, header: Header) -> bool:
    """Return False for TSV whose quotation marks are plain text. Reading them as quoting would swallow rows."""
    with file.open_text(newline=None) as text:
        first_line = max(header.row, 0)  # Skip any titles. `header.row` is -1 if there is no header.
        lines = islice(lines_of(file, text), first_line, None)
        lines_by_num_tabs = Counter(line.count("\t") for line in lines if line.strip())
    try:
        # If lines differ in their number of tabs, some cell holds a tab or a line break, which requires quoting.
        if len(lines_by_num_tabs) > 1:
            return True
        num_rows = sum(any(cells) for cells in _all_rows(file, Dialect("\t")))
    except (csv.Error, Refusal):
        return False
    # Every line is a full row, so getting fewer rows than lines means that quoting has merged some of them.
    return num_rows >= lines_by_num_tabs.total()


def _all_rows(file: TextFile, dialect: Dialect) -> Iterator[list[str]]:
    with file.open_text(newline="") as text:
        yield from dialect.rows(lines_of(file, text))
