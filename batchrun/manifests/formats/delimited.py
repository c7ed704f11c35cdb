"""Reads CSV and TSV as spreadsheets save them, and text files of one text a line."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, repeat
from typing import TextIO

from batchrun.core.cells import is_export_header, normalised_line_breaks, unguarded
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats import sniffing
from batchrun.manifests.formats.dialect import Dialect
from batchrun.manifests.formats.grid import Grid, Row
from batchrun.manifests.formats.header import num_label_rows
from batchrun.manifests.formats.line_batches import RowBatch, broken_quotes_refusal, lines_of, row_batches
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, UNDECODED, TextFile
from batchrun.manifests.record import Fields, Hints, Notation, Place, Record
from batchrun.manifests.record_batch import Columns, RecordBatch, in_batches

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_TEXT_SUFFIXES = {".txt", ".text"}
_SEEKABLE_ENCODINGS = ("utf-8", "cp125", "iso8859", "ascii")  # By the starts of their names. They keep no state.
_SIGN_OF_JSON = re.compile(r"[{\[]\s*[\"{}\]]|^\s*[{\[]")
_START_OF_JSON_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_ROWS_AT_ONCE = 256


def is_delimited(file: TextFile, hints: Hints) -> bool:
    """Return whether the file is a table of text cells, and not JSON."""
    if _has_suffix(file, _TEXT_SUFFIXES) and hints.columns and not hints.earlier_rules:
        return True
    if _has_suffix(file, _TABLE_SUFFIXES):
        return not _START_OF_JSON_RECORDS.match(file.opening)
    return bool(file.opening.strip()) and not _SIGN_OF_JSON.search(file.opening)


def _has_suffix(file: TextFile, suffixes: set[str]) -> bool:
    return any(suffix.lower() in suffixes for suffix in file.path.suffixes)


def _is_one_text_a_line(file: TextFile, hints: Hints) -> bool:
    return len(hints.columns) == 1 and not _has_suffix(file, _TABLE_SUFFIXES) and not hints.earlier_rules


class DelimitedRows(Grid):
    """Reads such a file. Its offsets count bytes where the file can be sought, and else characters."""

    unit = "line"

    def __init__(self, file: TextFile, hints: Hints) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        self._file = file
        self._can_seek = not file.is_compressed and file.encoding.startswith(_SEEKABLE_ENCODINGS)
        self._counts_bytes = self._can_seek and file.is_utf8
        self._first_offset = len(codecs.BOM_UTF8) if file.has_utf8_mark else 0
        layout = hints.layout_of(file.path)
        is_new = "quoting" not in layout  # Otherwise the whole file has been looked at before.
        if is_new and not file.is_declared:
            file.refuse_undecodable("CSV UTF-8, or as xlsx", takes_flags=hints.is_manifest)

        if _is_one_text_a_line(file, hints):
            header = sniffing.Header(delimiter=None, row=-1, names=hints.columns)
        else:
            header = sniffing.find_header(file, hints)
        if any(map(UNDECODED.search, header.names)):
            raise Refusal(f"manifest {file.path} has a header that is not valid {file.encoding}; save it as UTF-8")
        # In our own exports, an apostrophe keeps a spreadsheet from running a cell.
        self._is_guarded = hints.is_manifest and not hints.earlier_rules and is_export_header(header.names)
        names = list(map(unguarded, header.names)) if self._is_guarded else header.names
        opening = sniffing.opening_rows(file, header.delimiter)
        super().__init__(file.path, opening, header.row, names, num_label_rows(opening, header.row), hints)

        if is_new:
            layout["quoting"] = sniffing.find_quoting(file, header, hints)
        self._dialect = Dialect(header.delimiter, layout["quoting"])
        if header.delimiter == ";":
            self.notation = Notation.SEMICOLONS

    def rows(self) -> Iterator[Row]:
        with self._file.open_text("") as text:
            for place, cells, _ in self._rows_from(text, (1, self._first_offset)):
                yield place, cells

    def read_batches(self) -> Iterator[RecordBatch]:
        """Yield the same records as `read_all`. Stretches of tidy rows never take the form of records."""
        if self._dialect.delimiter is None or self._is_guarded:
            yield from in_batches(self.read_all())
            return
        num_rows_before = 0
        for batch in row_batches(self._file, self._dialect, self._first_offset, self._counts_bytes):
            columns = self._tidy_columns(batch, num_rows_before)
            if columns is None:
                places = zip(batch.lines.tolist(), batch.offsets.tolist(), strict=True)
                rows = self.records_among(zip(places, batch.rows, strict=True), num_rows_before)
                yield from in_batches((place, self.fields(cells)) for place, cells in rows)
            else:
                yield RecordBatch(batch.lines, batch.offsets, columns=columns)
            num_rows_before += len(batch.rows)
        self.note_unnamed_columns()

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        if not self._can_seek:
            yield from super().read_at(places)
            return
        with self._file.open_text("") as text:
            rows: Iterator[tuple[Place, list[str], int]] = iter(())
            next_offset = None
            for place in places:
                _, offset = place
                if offset != next_offset:
                    text.seek(offset)
                    rows = self._rows_from(text, place)
                row = next(rows, None)
                if row is not None:
                    _, cells, next_offset = row
                    yield place, self.fields(cells)

    def given_rows(self) -> Iterator[list[str]]:
        rows = chain.from_iterable(self._untrimmed_batches())
        places = zip(count(1), repeat(0))  # They are only for warnings, which the scan has given already.
        return (cells for _, cells in self.records_among(zip(places, rows, strict=False)))

    def fields(self, cells: list[str]) -> Fields | RowError:
        joined = "".join(cells)
        if "\r" in joined:  # A prompt does not depend on which system saved the file.
            cells = list(map(normalised_line_breaks, cells))
        fields = super().fields(cells)
        if type(fields) is dict and _has_undecoded_bytes(joined):
            problem = f"it is not valid {self._file.encoding}; save the file as UTF-8"
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        return fields

    def _tidy_columns(self, batch: RowBatch, num_rows_before: int) -> Columns | None:
        """Return what `fields` would make of each row, as columns, or None if some row needs a closer look."""
        if _has_undecoded_bytes(batch.text):
            return None
        rows = batch.rows
        if "\r" in batch.text and any("\r" in "".join(cells) for cells in rows):
            rows = [list(map(normalised_line_breaks, cells)) for cells in rows]
        return self.columns_of(rows, num_rows_before)

    def _rows_from(self, text: TextIO, first_place: Place) -> Iterator[tuple[Place, list[str], int]]:
        """Yield each row from this place on, with its own place and the offset after it."""
        place = first_place
        next_line, next_offset = first_place

        def counted_lines() -> Iterator[str]:
            nonlocal next_line, next_offset
            for line in lines_of(self._file, text):
                next_line += 1
                is_wide = self._counts_bytes and not line.isascii()
                next_offset += len(line.encode(errors="surrogateescape")) if is_wide else len(line)
                yield line

        try:
            for cells in self._dialect.rows(counted_lines()):
                yield place, list(map(unguarded, cells)) if self._is_guarded else cells, next_offset
                place = (next_line, next_offset)
        except csv.Error as error:
            raise broken_quotes_refusal(self._file, place[0], error) from error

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
                raise broken_quotes_refusal(self._file, first_line + len(batch_lines) - 1, error) from error

    def _has_padded_header(self) -> bool:
        """Return whether it is written like `id, text`. Then the space belongs to the delimiter in each row."""
        padded_header = f"{self._dialect.delimiter} ".join(self._header)
        return len(self._header) > 1 and padded_header in self._file.opening.splitlines()

    def _with_leading_spaces(self, lines: list[str]) -> Iterator[list[str]]:
        """Read each row with its spaces, unless they stand before a quoted cell and so are only padding."""
        row_lines: list[str] = []
        for cells in self._dialect.rows(_noted(lines, row_lines)):
            spaced_cells = next(self._dialect.rows(row_lines, keeps_spaces=True, is_strict=False))
            is_same_row = [cell.lstrip(" ") for cell in spaced_cells] == [cell.lstrip(" ") for cell in cells]
            yield spaced_cells if is_same_row else cells
            row_lines.clear()


def _has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and UNDECODED.search(text) is not None


def _noted(lines: Iterable[str], taken: list[str]) -> Iterator[str]:
    """Yield the lines, and add each to `taken` as it is taken."""
    for line in lines:
        taken.append(line)
        yield line


def _num_spaces(texts: Iterable[str]) -> int:
    return "".join(texts).count(" ")
