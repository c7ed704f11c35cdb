"""Reads CSV and TSV as spreadsheets save them."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from batchrun.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats.grid import OPENING_ROWS, Grid, header_row, no_header
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile
from batchrun.manifests.record import Fields, Hints

_SUFFIXES = {".csv", ".tsv", ".tab"}
_DELIMITERS = ",;\t|"
_WITHOUT_ASCII = re.compile("[^\x00-\x7f]{4,}")
_UNDECODED = re.compile("[\ud800-\udfff]")


def is_delimited(file: TextFile) -> bool:
    if _SUFFIXES.isdisjoint(suffix.lower() for suffix in file.path.suffixes):
        return bool(file.opening.strip()) and not re.search(r"[{\[]\s*[\"{}\]]|^\s*[{\[]", file.opening)
    return not re.match(r'\s*(\[\s*)?\{\s*"', file.opening)


def _settle_encoding(file: TextFile, hints: Hints) -> None:
    """Takes Windows-1252 if most of what is not ASCII is not UTF-8 either. A stray byte spoils just its row."""
    broken = special = in_words = 0
    with file.open_text() as text:
        while chunk := text.read(1 << 22):
            if not chunk.isascii():
                broken += len(_UNDECODED.findall(chunk))
                special += len(chunk) - len(chunk.encode("ascii", "ignore"))
                in_words += sum(map(len, _WITHOUT_ASCII.findall(chunk)))
    if 2 * broken > special:
        if 2 * in_words > special:  # No language of Windows-1252 has whole words like that.
            raise Refusal(
                f"manifest {file.path} is neither UTF-8 nor Western text; give --encoding, like cp1251 or gbk"
            )
        file.encoding = "cp1252"
        hints.warn(f"{file.path.name}: it is not UTF-8, and is read as Windows-1252; --encoding names another")


class DelimitedRows(Grid):
    unit = "line"

    def __init__(self, file: TextFile, hints: Hints) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        self._file = file
        if file.encoding == "utf-8" and not file.is_declared:
            _settle_encoding(file, hints)
        self._delimiter, at, header = self._find_header(hints)
        super().__init__(file.path, at, header, hints)
        self._has_quotes = self._delimiter != "\t" or len(header) == 1 or self._uses_quotes()

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        return self._rows(self._has_quotes)

    def fields(self, cells: list[str]) -> Fields | RowError:
        fields = super().fields(cells)
        if type(fields) is dict and not all(map(str.isascii, cells)) and any(map(_UNDECODED.search, cells)):
            problem = f"it is not valid {self._file.encoding}; save the file as UTF-8"
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        return fields

    def _find_header(self, hints: Hints) -> tuple[str, int, list[str]]:
        """The delimiter that gives the widest header, and then the fewest rows that are wider still."""
        openings, found = {each: self._opening(each) for each in _DELIMITERS}, []
        for place, (delimiter, rows) in enumerate(openings.items()):
            if hints.columns:
                found.append(
                    (0, sum(len(row) != len(hints.columns) for row in rows), place, delimiter, -1, hints.columns)
                )
            elif (at := header_row(rows, hints.sought)) is not None:
                overflowing = sum(len(row) > len(rows[at]) for row in rows[at:])
                found.append((-sum(map(bool, rows[at])), overflowing, place, delimiter, at, rows[at]))
        if not found:
            raise no_header(self._file.path, openings.values(), hints)
        return min(found)[3:]

    def _opening(self, delimiter: str) -> list[list[str]]:
        rows: list[list[str]] = []
        with self._file.open_text(None) as text, contextlib.suppress(csv.Error):
            rows += islice(csv.reader(text, delimiter=delimiter, skipinitialspace=delimiter != "\t"), OPENING_ROWS)
        return rows

    def _uses_quotes(self) -> bool:
        """Much TSV has no quoting at all. Taking its quotation marks for such would swallow rows."""
        with self._file.open_text(None) as text:
            tabs = Counter(line.count("\t") for line in islice(text, max(self._header_at, 0), None) if line.strip())
        try:
            return len(tabs) > 1 or sum(any(cells) for _, cells in self._rows(True)) >= tabs.total()
        except Refusal:
            return False

    def _rows(self, has_quotes: bool) -> Iterator[tuple[int, list[str]]]:
        """Each row with its first line."""
        delimiter, line = self._delimiter, 1
        with self._file.open_text(None) as text:
            quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
            rows = csv.reader(
                text, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter != "\t"
            )
            try:
                for cells in rows:
                    yield line, cells
                    line = rows.line_num + 1
            except csv.Error as error:
                raise Refusal(
                    f"manifest {self._file.path}, line {line}: a quoted cell is not closed properly ({error}), which "
                    'hides where the next row starts; inside quotes, write " as ""'
                ) from error
