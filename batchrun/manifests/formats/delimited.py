"""Reads CSV and TSV as spreadsheets save them, and plain text files with one record per line.

A row's "place" is its line number and its offset in the file. A file's "opening" is its first characters or rows.
`hints.earlier_rules` means that the file must be read as releases up to 0.3 did, to match the results that they stored.
"""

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
# These are prefixes of encoding names. Their decoders are stateless, so reading can start at any row's offset.
_SEEKABLE_ENCODINGS = ("utf-8", "cp125", "iso8859", "ascii")
# Matches `{"`, `["`, `{}` and the like anywhere, or any opening bracket at the start.
_SIGN_OF_JSON = re.compile(r"[{\[]\s*[\"{}\]]|^\s*[{\[]")
# Matches `{"` or `[{"`. This stricter test is for files that are named like CSV or TSV.
_START_OF_JSON_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_ROWS_AT_ONCE = 256


def is_delimited(file: TextFile, hints: Hints) -> bool:
    """Return whether the file is a table of text cells, and not JSON."""
    # With --columns, a .txt file is a table even if its lines look like JSON.
    if _has_suffix(file, _TEXT_SUFFIXES) and hints.columns and not hints.earlier_rules:
        return True
    if _has_suffix(file, _TABLE_SUFFIXES):
        return not _START_OF_JSON_RECORDS.match(file.opening)
    return bool(file.opening.strip()) and not _SIGN_OF_JSON.search(file.opening)


def _has_suffix(file: TextFile, suffixes: set[str]) -> bool:
    return any(suffix.lower() in suffixes for suffix in file.path.suffixes)


def _has_one_cell_per_line(file: TextFile, hints: Hints) -> bool:
    """Return whether each whole line is one cell: --columns names one column, and the file is not named like CSV."""
    return len(hints.columns) == 1 and not _has_suffix(file, _TABLE_SUFFIXES) and not hints.earlier_rules


class DelimitedRows(Grid):
    """Reads a CSV, TSV or plain text file. Offsets count bytes if the file is seekable, and otherwise characters."""

    unit = "line"

    def __init__(self, file: TextFile, hints: Hints) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        self._file = file
        self._can_seek = not file.is_compressed and file.encoding.startswith(_SEEKABLE_ENCODINGS)
        # The other seekable encodings use one byte per character, so only UTF-8 needs its bytes counted.
        self._counts_bytes = self._can_seek and file.is_utf8
        self._first_offset = len(codecs.BOM_UTF8) if file.has_utf8_mark else 0
        layout = hints.layout_of(file.path)  # This caches the results of checks that read the whole file.
        is_first_read = "quoting" not in layout
        if is_first_read and not file.has_explicit_encoding:  # With --encoding, a bad byte only makes an error row.
            file.refuse_undecodable("CSV UTF-8, or as xlsx", takes_flags=hints.is_manifest)

        if _has_one_cell_per_line(file, hints):
            header = sniffing.Header(delimiter=None, row=-1, names=hints.columns)
        else:
            header = sniffing.find_header(file, hints)
        if any(map(UNDECODED.search, header.names)):
            raise Refusal(f"manifest {file.path} has a header that is not valid {file.encoding}; save it as UTF-8")
        # batchrun's CSV exports "guard" a cell like =1+1 with a leading apostrophe, so that a spreadsheet does not
        # run it as a formula. The apostrophe is removed when an export is read back.
        self._is_guarded = hints.is_manifest and not hints.earlier_rules and is_export_header(header.names)
        names = list(map(unguarded, header.names)) if self._is_guarded else header.names
        opening = sniffing.opening_rows(file, header.delimiter)
        super().__init__(file.path, opening, header.row, names, num_label_rows(opening, header.row), hints)

        if is_first_read:
            layout["quoting"] = sniffing.find_quoting(file, header, hints)
        self._dialect = Dialect(header.delimiter, layout["quoting"])
        if header.delimiter == ";":
            self.notation = Notation.SEMICOLONS

    def rows(self) -> Iterator[Row]:
        with self._file.open_text(newline="") as text:
            for place, cells, _ in self._rows_from(text, (1, self._first_offset)):
                yield place, cells

    def read_batches(self) -> Iterator[RecordBatch]:
        """Yield the same records as `read_all`. For speed, a batch of regular rows is stored as columns, not dicts."""
        if self._dialect.delimiter is None or self._is_guarded:
            yield from in_batches(self.read_all())
            return
        num_rows_before = 0
        for batch in row_batches(self._file, self._dialect, self._first_offset, self._counts_bytes):
            columns = self._columns_if_regular(batch, num_rows_before)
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
        with self._file.open_text(newline="") as text:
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

    def raw_record_cells(self) -> Iterator[list[str]]:
        """Yield each record's cells as the file has them, including their leading spaces."""
        rows = chain.from_iterable(self._untrimmed_batches())
        # Dummy places will do. They appear only in warnings, which were issued when the file was first read.
        places = zip(count(1), repeat(0))
        return (cells for _, cells in self.records_among(zip(places, rows, strict=False)))

    def fields(self, cells: list[str]) -> Fields | RowError:
        joined = "".join(cells)
        if "\r" in joined:  # A prompt must not depend on which operating system saved the file.
            cells = list(map(normalised_line_breaks, cells))
        fields = super().fields(cells)
        if type(fields) is dict and _has_undecoded_bytes(joined):
            problem = f"it is not valid {self._file.encoding}; save the file as UTF-8"
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        return fields

    def _columns_if_regular(self, batch: RowBatch, num_rows_before: int) -> Columns | None:
        """Return what `fields` would make of each row, as columns, or None if the rows must be read one by one."""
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
                has_multibyte_characters = self._counts_bytes and not line.isascii()
                next_offset += len(line.encode(errors="surrogateescape")) if has_multibyte_characters else len(line)
                yield line

        try:
            for cells in self._dialect.rows(counted_lines()):
                if self._is_guarded:
                    cells = list(map(unguarded, cells))
                yield place, cells, next_offset
                place = (next_line, next_offset)
        except csv.Error as error:
            raise broken_quotes_refusal(self._file, place[0], error) from error

    def _untrimmed_batches(self) -> Iterator[list[list[str]]]:
        """Yield the same rows as `rows` in batches, but keep the leading spaces that the CSV parser skips."""
        batch_lines: list[str] = []
        first_line = 1
        is_padded = self._has_padded_header()
        with self._file.open_text(newline="") as text:
            rows = self._dialect.rows(_collect_while_iterating(text, batch_lines))
            try:
                while batch := list(islice(rows, _ROWS_AT_ONCE)):
                    # Parse the batch again only if spaces were skipped. Counting them is far cheaper than parsing.
                    if not is_padded and _num_spaces(batch_lines) != _num_spaces(chain.from_iterable(batch)):
                        batch = list(self._with_leading_spaces(batch_lines))
                    yield [list(map(unguarded, cells)) for cells in batch] if self._is_guarded else batch
                    first_line += len(batch_lines)
                    batch_lines.clear()
            except csv.Error as error:
                raise broken_quotes_refusal(self._file, first_line + len(batch_lines) - 1, error) from error

    def _has_padded_header(self) -> bool:
        """Return whether the header is written like `id, text`. If so, a space after a delimiter is only padding."""
        padded_header = f"{self._dialect.delimiter} ".join(self._header)
        return len(self._header) > 1 and padded_header in self._file.opening.splitlines()

    def _with_leading_spaces(self, lines: list[str]) -> Iterator[list[str]]:
        """Yield each row with its leading spaces, unless keeping them changes how it parses, as in `a, "b, c"`."""
        row_lines: list[str] = []
        for cells in self._dialect.rows(_collect_while_iterating(lines, row_lines)):
            spaced_cells = next(self._dialect.rows(row_lines, keeps_spaces=True, is_strict=False))
            is_same_row = [cell.lstrip(" ") for cell in spaced_cells] == [cell.lstrip(" ") for cell in cells]
            yield spaced_cells if is_same_row else cells
            row_lines.clear()


def _has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and UNDECODED.search(text) is not None


def _collect_while_iterating(lines: Iterable[str], consumed: list[str]) -> Iterator[str]:
    """Yield the lines, and append each to `consumed`, so that the caller can see which lines a parser has read."""
    for line in lines:
        consumed.append(line)
        yield line


def _num_spaces(texts: Iterable[str]) -> int:
    return "".join(texts).count(" ")
