"""Reads CSV and TSV as spreadsheets save them."""

import codecs
import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TextIO

from batchrun.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats.grid import OPENING_ROWS, Grid, header_row, no_header
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile
from batchrun.manifests.record import Fields, Hints, Place, Record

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
        has_quotes = None
        if layout := hints.layouts.get(str(file.path)):
            file.encoding, has_quotes = layout
        elif file.encoding == "utf-8" and not file.is_declared:
            _settle_encoding(file, hints)
        self._delimiter, at, header = self._find_header(hints)
        if any(map(_UNDECODED.search, header)):
            raise Refusal(f"manifest {file.path} has a header that is not valid {file.encoding}; save it as UTF-8")
        super().__init__(file.path, at, header, hints)
        self._can_seek = not file.is_compressed and file.encoding.startswith(("utf-8", "cp125", "iso8859", "ascii"))
        if has_quotes is None:
            has_quotes = self._delimiter != "\t" or len(header) == 1 or self._uses_quotes()
        self._has_quotes, hints.layouts[str(file.path)] = has_quotes, [file.encoding, has_quotes]

    def rows(self) -> Iterator[tuple[Place, list[str]]]:
        return self._all_rows(self._has_quotes)

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        if not self._can_seek:
            yield from super().read_at(places)
            return
        with self._file.open_text("") as text:
            rows: Iterator[tuple[Place, list[str], int]] = iter(())
            after = None
            for place in places:
                if place[1] != after:
                    text.seek(place[1])
                    rows = self._rows(text, self._has_quotes, place)
                for _, cells, end in islice(rows, 1):
                    after = end
                    yield place, self.fields(cells)

    def fields(self, cells: list[str]) -> Fields | RowError:
        fields = super().fields(cells)
        if type(fields) is dict and not "".join(cells).isascii() and any(map(_UNDECODED.search, cells)):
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
            rows += islice(
                csv.reader(self._lines(text), delimiter=delimiter, skipinitialspace=delimiter != "\t"), OPENING_ROWS
            )
        return rows

    def _uses_quotes(self) -> bool:
        """Much TSV has no quoting at all. Taking its quotation marks for such would swallow rows."""
        with self._file.open_text(None) as text:
            tabs = Counter(
                line.count("\t") for line in islice(self._lines(text), max(self._header_at, 0), None) if line.strip()
            )
        try:
            return len(tabs) > 1 or sum(any(cells) for _, cells in self._all_rows(True)) >= tabs.total()
        except Refusal:
            return False

    def _lines(self, text: TextIO) -> Iterator[str]:
        for line in iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""):
            if len(line) > MAX_RECORD_BYTES:
                raise Refusal(f"manifest {self._file.path} has a line over the limit of {MAX_RECORD_BYTES >> 20} MiB")
            yield line

    def _all_rows(self, has_quotes: bool) -> Iterator[tuple[Place, list[str]]]:
        with self._file.open_text("") as text:
            start = len(codecs.BOM_UTF8) * self._file.has_utf8_mark
            for place, cells, _ in self._rows(text, has_quotes, (1, start)):
                yield place, cells

    def _rows(self, text: TextIO, has_quotes: bool, first: Place) -> Iterator[tuple[Place, list[str], int]]:
        """Each with the offset after it. Offsets count bytes where the file can be sought, and else characters."""
        delimiter, (line, offset), end = self._delimiter, first, first[1]
        is_wide = self._can_seek and self._file.is_utf8

        def counted() -> Iterator[str]:
            nonlocal end
            for each in self._lines(text):
                end += len(each.encode(errors="surrogateescape")) if is_wide and not each.isascii() else len(each)
                yield each.rstrip("\r\n") + "\n" if "\r" in each else each

        quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
        rows = csv.reader(
            counted(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter != "\t"
        )
        try:
            for cells in rows:
                yield (line, offset), cells, end
                line, offset = first[0] + rows.line_num, end
        except csv.Error as error:
            raise Refusal(
                f"manifest {self._file.path}, line {line}: a quoted cell is not closed properly ({error}), which "
                'hides where the next row starts; inside quotes, write " as ""'
            ) from error
