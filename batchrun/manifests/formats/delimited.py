"""Reads CSV and TSV as spreadsheets save them, and text files of one text a line."""

import codecs
import contextlib
import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, islice, repeat
from operator import itemgetter
from typing import TextIO

from batchrun.core.cells import is_export_header, normalised_line_breaks, unguarded
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats.dialect import Dialect, Quoting
from batchrun.manifests.formats.grid import OPENING_ROWS, Grid, Row
from batchrun.manifests.formats.header import header_row, no_header, num_label_rows
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, UNDECODED, TextFile
from batchrun.manifests.record import Fields, Hints, Notation, Place, Record

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_TEXT_SUFFIXES = {".txt", ".text"}
_DELIMITERS = ",;\t|"
_ROWS_AT_ONCE = 256


def is_delimited(file: TextFile, hints: Hints) -> bool:
    if _has_suffix(file, _TEXT_SUFFIXES) and hints.columns and not hints.earlier_rules:
        return True
    if not _has_suffix(file, _TABLE_SUFFIXES):
        return bool(file.opening.strip()) and not re.search(r"[{\[]\s*[\"{}\]]|^\s*[{\[]", file.opening)
    return not re.match(r'\s*(\[\s*)?\{\s*"', file.opening)


def _has_suffix(file: TextFile, suffixes: set[str]) -> bool:
    return any(suffix.lower() in suffixes for suffix in file.path.suffixes)


def _is_one_text_a_line(file: TextFile, hints: Hints) -> bool:
    return len(hints.columns) == 1 and not _has_suffix(file, _TABLE_SUFFIXES) and not hints.earlier_rules


class DelimitedRows(Grid):
    unit = "line"

    def __init__(self, file: TextFile, hints: Hints) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        self._file = file
        self._can_seek = not file.is_compressed and file.encoding.startswith(("utf-8", "cp125", "iso8859", "ascii"))
        layout = hints.layout_of(file.path)
        if "quoting" not in layout and not file.is_declared:
            file.refuse_undecodable("CSV UTF-8, or as xlsx", takes_flags=hints.is_manifest)
        delimiter, header_at, header = self._find_header(hints)
        if any(map(UNDECODED.search, header)):
            raise Refusal(f"manifest {file.path} has a header that is not valid {file.encoding}; save it as UTF-8")
        self._is_guarded = hints.is_manifest and not hints.earlier_rules and is_export_header(header)
        opening = self._opening(delimiter)
        if self._is_guarded:
            header = list(map(unguarded, header))
        super().__init__(file.path, opening, header_at, header, num_label_rows(opening, header_at), hints)
        if "quoting" not in layout:
            layout["quoting"] = self._find_quoting(delimiter, len(header), hints)
        self._dialect = Dialect(delimiter, layout["quoting"])
        if delimiter == ";":
            self.notation = Notation.SEMICOLONS

    def rows(self) -> Iterator[Row]:
        return self._all_rows(self._dialect)

    def given_rows(self) -> Iterator[list[str]]:
        rows = chain.from_iterable(self._untrimmed_batches())
        places = zip(count(1), repeat(0))  # They are only for warnings, which the scan has given already.
        return map(itemgetter(1), self.records_among(zip(places, rows, strict=False)))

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
                    rows = self._rows(text, self._dialect, place)
                for _, cells, end in islice(rows, 1):
                    after = end
                    yield place, self.fields(cells)

    def fields(self, cells: list[str]) -> Fields | RowError:
        joined = "".join(cells)
        if "\r" in joined:  # A prompt does not depend on which system saved the file.
            cells = list(map(normalised_line_breaks, cells))
        fields = super().fields(cells)
        if type(fields) is dict and not joined.isascii() and UNDECODED.search(joined):
            problem = f"it is not valid {self._file.encoding}; save the file as UTF-8"
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        return fields

    def _find_header(self, hints: Hints) -> tuple[str | None, int, list[str]]:
        """The delimiter that gives the widest header, and then the fewest rows that are wider still."""
        if _is_one_text_a_line(self._file, hints):
            return None, -1, hints.columns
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

    def _opening(self, delimiter: str | None) -> list[list[str]]:
        rows: list[list[str]] = []
        with self._file.open_text(None) as text, contextlib.suppress(csv.Error):
            rows += islice(Dialect(delimiter).rows(self._lines(text), is_strict=False), OPENING_ROWS)
        return rows

    def _find_quoting(self, delimiter: str | None, width: int, hints: Hints) -> Quoting:
        if delimiter is None:
            return "none"
        if not hints.earlier_rules and self._uses_backslashes(delimiter, width):
            return "backslash"
        if delimiter == "\t" and width > 1 and not self._tsv_uses_quotes():
            return "none"
        return "doubled"

    def _uses_backslashes(self, delimiter: str, width: int) -> bool:
        """Tell whether only that reading makes a table of the file. Otherwise a backslash is plain text."""
        if not any('\\"' in chunk for chunk in self._file.chunks()):
            return False
        usual_misfits = self._num_misfits(Dialect(delimiter), width)
        if not usual_misfits:
            return False
        misfits = self._num_misfits(Dialect(delimiter, "backslash"), width)
        return misfits == 0 or misfits < usual_misfits == math.inf

    def _num_misfits(self, dialect: Dialect, width: int) -> float:
        """Count the rows that are not as wide as the header. Broken quotes count as infinitely many."""
        rows = islice(self._all_rows(dialect), self._header_at + 1, None)
        try:
            return sum(len(cells) != width for _, cells in rows if any(cells))
        except Refusal:
            return math.inf

    def _tsv_uses_quotes(self) -> bool:
        """Much TSV has no quoting at all. Taking its quotation marks for such would swallow rows."""
        with self._file.open_text(None) as text:
            tabs = Counter(
                line.count("\t") for line in islice(self._lines(text), max(self._header_at, 0), None) if line.strip()
            )
        try:
            return len(tabs) > 1 or sum(any(cells) for _, cells in self._all_rows(Dialect("\t"))) >= tabs.total()
        except Refusal:
            return False

    def _lines(self, text: TextIO) -> Iterator[str]:
        for line in iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""):
            if len(line) > MAX_RECORD_BYTES:
                raise Refusal(f"manifest {self._file.path} has a line over the limit of {MAX_RECORD_BYTES >> 20} MiB")
            yield line

    def _all_rows(self, dialect: Dialect) -> Iterator[Row]:
        with self._file.open_text("") as text:
            start = len(codecs.BOM_UTF8) if self._file.has_utf8_mark else 0
            for place, cells, _ in self._rows(text, dialect, (1, start)):
                yield place, cells

    def _rows(self, text: TextIO, dialect: Dialect, first: Place) -> Iterator[tuple[Place, list[str], int]]:
        """Each with the offset after it. Offsets count bytes where the file can be sought, and else characters."""
        place = first
        next_line, end = first
        is_wide = self._can_seek and self._file.is_utf8

        def counted_lines() -> Iterator[str]:
            nonlocal next_line, end
            for line in self._lines(text):
                next_line += 1
                end += len(line.encode(errors="surrogateescape")) if is_wide and not line.isascii() else len(line)
                yield line

        try:
            for cells in dialect.rows(counted_lines()):
                yield place, list(map(unguarded, cells)) if self._is_guarded else cells, end
                place = (next_line, end)
        except csv.Error as error:
            raise self._broken_quotes(place[0], error) from error

    def _untrimmed_batches(self) -> Iterator[list[list[str]]]:
        """Yield the same rows as `rows`, but with the spaces at the start of their cells."""
        batch_lines: list[str] = []
        first_line = 1
        is_padded = self._has_padded_header()
        with self._file.open_text("") as text:
            rows = self._dialect.rows(_noted(text, batch_lines))
            try:
                while batch := list(islice(rows, _ROWS_AT_ONCE)):
                    # Counting shows whether any were skipped, and costs far less than parsing twice.
                    if not is_padded and _num_spaces(batch_lines) != _num_spaces(chain.from_iterable(batch)):
                        batch = list(self._with_leading_spaces(batch_lines))
                    yield [list(map(unguarded, cells)) for cells in batch] if self._is_guarded else batch
                    first_line += len(batch_lines)
                    batch_lines.clear()
            except csv.Error as error:
                raise self._broken_quotes(first_line + len(batch_lines) - 1, error) from error

    def _has_padded_header(self) -> bool:
        """Tell whether it is written like `id, text`. Then the space belongs to the delimiter in each row."""
        padded_header = f"{self._dialect.delimiter} ".join(self._header)
        return len(self._header) > 1 and padded_header in self._file.opening.splitlines()

    def _with_leading_spaces(self, lines: list[str]) -> Iterator[list[str]]:
        """Read each row with its spaces, unless they stand before a quoted cell and so are only padding."""
        row_lines: list[str] = []
        for cells in self._dialect.rows(_noted(lines, row_lines)):
            spaced = next(self._dialect.rows(row_lines, keeps_spaces=True, is_strict=False))
            is_same_row = [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells]
            yield spaced if is_same_row else cells
            row_lines.clear()

    def _broken_quotes(self, line: int, error: csv.Error) -> Refusal:
        return Refusal(
            f"manifest {self._file.path}, line {line}: a quoted cell is not closed properly ({error}), which "
            'hides where the next row starts; inside quotes, write " as ""'
        )


def _noted(lines: Iterable[str], taken: list[str]) -> Iterator[str]:
    """Yield the lines, and add each to `taken` as it is taken."""
    for line in lines:
        taken.append(line)
        yield line


def _num_spaces(texts: Iterable[str]) -> int:
    return "".join(texts).count(" ")
