"""The base class of the CSV and spreadsheet readers: rows of cells under a header, with titles and gaps around them.

A table's "opening" is its first rows, which are searched for the header. A row's "place" is its line number, and an
offset at which it can be found again. A file's "layout" is a cache of facts that take a full read of the file to learn.
`hints.earlier_rules` means that the file must be read as releases up to 0.3 did, to match the results that they stored.
"""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats.header import column_names, refuse_records_above, unused_name
from batchrun.manifests.record import Fields, Hints, Place, Reader, Record, folded, picked
from batchrun.manifests.record_batch import Columns

OPENING_ROWS = 100

Row = tuple[Place, list[str]]


class Grid(Reader, ABC):
    """Turns rows of cells into records.

    Cells stay text, so an id like 007 keeps its zeros. An empty cell is an absent field.
    """

    trims_cells = True

    def __init__(
        self,
        path: Path,
        opening: list[list[str]],
        header_at: int,
        header: list[str],
        num_label_rows: int,
        hints: Hints,
    ) -> None:
        """Work out the column names and the row at which the records start.

        `header_at` is the header's index in `opening`, or -1 if the file has no header. Label rows are extra header
        rows below it, such as those in which a survey tool describes each column.
        """
        self._path = path
        self._hints = hints
        self._header_at = header_at
        if hints.earlier_rules:
            num_label_rows = 0
        else:
            refuse_records_above(path, opening, header_at)
        self._first_record_at = header_at + 1 + num_label_rows
        self._header = _trimmed(header)
        self._label_rows = [_trimmed(row) for row in opening[header_at + 1 : self._first_record_at]]
        self._names = column_names(path, header, hints)
        self._json_columns = [name for name in self._names if folded(name) in hints.as_json]
        self._has_only_named_text_columns = all(self._names) and not self._json_columns
        self._unnamed_with_cells: set[int] = set()  # The indices of the columns that have cells but no name.
        # A row can repeat the header only if its first cell is one of these.
        self._header_first_cells = {*self._header, *(row[0] for row in self._label_rows if row)}
        # These characters are stripped from a first cell before that test. In concatenated files, the second header
        # may start with a byte-order mark, which also stops the parser from removing the cell's quotes.
        self._padding = " " if hints.earlier_rules else ' "\ufeff'

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Yield every row of the file with its place, the header and empty rows too."""

    @abstractmethod
    def raw_record_cells(self) -> Iterator[list[Any]]:
        """Yield each record's cells exactly as the file has them, even for a record that `fields` would reject."""

    def own_columns(self) -> dict[str, int]:
        """Return {name: index} for the file's columns. An unnamed column is included only if it holds a value."""
        layout = self._hints.layout_of(self._path)
        if "unnamed" not in layout:
            for _ in self.read_all():  # Reading to the end stores the unnamed columns in the layout.
                pass
        named = [column for column, name in enumerate(self._names) if name]
        return {self._name_of(column): column for column in sorted(named + layout["unnamed"])}

    def read_all(self) -> Iterator[Record]:
        for place, cells in self.records_among(self.rows()):
            yield place, self.fields(cells)
        self.note_unnamed_columns()

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        for place, cells in picked(self.records_among(self.rows()), places):
            yield place, self.fields(cells)

    def note_unnamed_columns(self) -> None:
        """Record, once all rows have been read, which columns without a name hold anything."""
        self._hints.layout_of(self._path)["unnamed"] = sorted(self._unnamed_with_cells)

    def records_among(self, rows: Iterator[Row], num_rows_before: int = 0) -> Iterator[Row]:
        """Yield only the rows that are records, skipping titles, the header and its repeats, and empty rows."""
        for number, row in enumerate(rows, num_rows_before):
            place, cells = row
            if not any(map(str.strip, cells)):
                continue
            if number < self._header_at:
                self._warn_left_out(place, "stands above the header")
            elif number < self._first_record_at:
                continue
            elif cells[0].strip(self._padding) in self._header_first_cells and self._repeats_header(place, cells):
                self._warn_left_out(place, "repeats the header")
            else:
                yield row

    def fields(self, cells: list[str]) -> Fields | RowError:
        """Return a row's cells by the names of their columns."""
        names = self._names
        if len(cells) == len(names) and self._has_only_named_text_columns:
            return {name: cell.strip() or None for name, cell in zip(names, cells, strict=True)}
        fields: Fields = {}
        missing_cells = [""] * (len(names) - len(cells))
        for column, cell in enumerate(cells + missing_cells):
            if column < len(names) and names[column]:
                fields[names[column]] = cell.strip() or None
            elif cell.strip():
                fields[self._name_of(column)] = cell.strip()
                self._unnamed_with_cells.add(column)
        if any(map(str.strip, cells[len(names) :])):
            problem = (
                f"it has {len(cells)} cells under a header of {len(names)}; put quotes around text with a delimiter"
            )
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        for name in self._json_columns:
            fields[name] = parsed_cell(name, fields[name])
        return fields

    def columns_of(self, rows: list[list[str]], num_rows_before: int) -> Columns | None:
        """Return these rows' fields as columns, or None if the rows must go through `fields` one by one."""
        starts_before_records = num_rows_before < self._first_record_at
        if starts_before_records or not self._has_only_named_text_columns:
            return None
        row_widths = set(map(len, rows))
        if row_widths != {len(self._names)}:
            return None
        cells_by_column = list(zip(*rows, strict=True))
        first_cells = map(str.strip, cells_by_column[0], repeat(self._padding))
        may_repeat_header = not self._header_first_cells.isdisjoint(first_cells)
        if may_repeat_header:
            return None
        columns = [[cell.strip() or None for cell in cells] for cells in cells_by_column]
        # An empty row has an empty first cell, so the quick test of the first column usually avoids the full one.
        has_empty_row = None in columns[0] and not all(map(any, zip(*columns, strict=True)))
        return None if has_empty_row else dict(zip(self._names, columns, strict=True))

    def _repeats_header(self, place: Place, cells: list[str]) -> bool:
        """Return whether the row repeats the header or a label row. Refuse a repeat with reordered columns."""
        if len(cells) == 1:  # In a table of one column, a real value may happen to equal the column's name.
            return False
        names = _trimmed([cells[0].strip(self._padding), *cells[1:]])
        if names == self._header or names in self._label_rows:
            return True
        if sorted(names) == sorted(self._header) and not self._hints.earlier_rules:
            raise Refusal(
                f"manifest {self._path}, {self.unit} {place[0]} repeats the header in another order, so the rows "
                "below it would land in the wrong columns; put them in a file of their own"
            )
        return False

    def _warn_left_out(self, place: Place, reason: str) -> None:
        self._hints.warn(f"{self._path.name}, {self.unit} {place[0]}: a row that {reason} is left out")

    def _name_of(self, column: int) -> str:
        """Return a column's name, or a made-up one if the header gives it none."""
        name = self._names[column] if column < len(self._names) else ""
        return name or unused_name(f"column {column + 1}", self._names)


def parsed_cell(name: str, cell: str | None) -> Any:
    """Parse the cell of a request field that is not text, such as `choices` or `temperature`, as JSON."""
    if cell is None:
        return None
    # A cell that cannot be parsed is returned as text, and the field's own validation reports the problem later.
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if cell.startswith("["):
            return values.parsed_list(cell)
        if folded(name) != "stop":  # A single stop string stays text, even if it looks like JSON.
            is_boolean = folded(cell) in ("true", "false")  # A spreadsheet writes TRUE.
            return json.loads(folded(cell) if is_boolean else cell)
    return cell


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]
