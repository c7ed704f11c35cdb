"""What CSV files and spreadsheets have in common: rows of cells under a header, with titles and gaps around them."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats.header import column_names, refuse_records_above, unused_name
from batchrun.manifests.record import Fields, Hints, Place, Reader, Record, folded, picked

OPENING_ROWS = 100

Row = tuple[Place, list[str]]


class Grid(Reader, ABC):
    """Cells stay text, so an id like 007 keeps its zeros. An empty cell is an absent field."""

    def __init__(
        self,
        path: Path,
        opening: list[list[str]],
        header_at: int,
        header: list[str],
        num_label_rows: int,
        hints: Hints,
    ) -> None:
        """`header_at` counts the opening rows from 0, and is -1 if the file has no header.

        Label rows lie under the header and belong to it.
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
        self._converted = [name for name in self._names if folded(name) in hints.as_json]
        self._is_plain = all(self._names) and not self._converted
        self._unnamed_with_cells: set[int] = set()

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def given_rows(self) -> Iterator[list[Any]]:
        """Yield the cells of each record as the file has them, even of one that is an error row."""

    def own_columns(self) -> dict[str, int]:
        """Return each column's place in a row, by its name. One that has no name counts if some row fills it."""
        layout = self._hints.layout_of(self._path)
        if "unnamed" not in layout:
            for _ in self.read_all():
                pass
        named = [at for at, name in enumerate(self._names) if name]
        return {self._name_at(at): at for at in sorted(named + layout["unnamed"])}

    def read_all(self) -> Iterator[Record]:
        for place, cells in self.records_among(self.rows()):
            yield place, self.fields(cells)
        self._hints.layout_of(self._path)["unnamed"] = sorted(self._unnamed_with_cells)

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        return ((place, self.fields(cells)) for place, cells in picked(self.records_among(self.rows()), places))

    def records_among(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Leave out the rows that are no records: titles, the header and its repeats, and empty ones."""
        header_starts = {*self._header, *(row[0] for row in self._label_rows if row)}
        # Where files were joined, the byte-order mark of the second stands before its header, and any quotes.
        padding = " " if self._hints.earlier_rules else ' "\ufeff'
        for number, row in enumerate(rows):
            place, cells = row
            first_cell = cells[0].strip() if cells else ""
            if not first_cell and not any(map(str.strip, cells)):
                continue
            if number < self._first_record_at:
                if number < self._header_at:
                    self._warn_left_out(place, "stands above the header")
            elif cells[0].strip(padding) in header_starts and self._repeats_header(place, cells, padding):
                self._warn_left_out(place, "repeats the header")
            else:
                yield row

    def _repeats_header(self, place: Place, cells: list[str], padding: str) -> bool:
        if len(cells) == 1:  # In a table of one column, a text may well be the same word.
            return False
        found = _trimmed([cells[0].strip(padding), *cells[1:]])
        if found == self._header or found in self._label_rows:
            return True
        if sorted(found) == sorted(self._header) and not self._hints.earlier_rules:
            raise Refusal(
                f"manifest {self._path}, {self.unit} {place[0]} repeats the header in another order, so the rows "
                "below it would land in the wrong columns; put them in a file of their own"
            )
        return False

    def _warn_left_out(self, place: Place, reason: str) -> None:
        self._hints.warn(f"{self._path.name}, {self.unit} {place[0]}: a row that {reason} is left out")

    def _name_at(self, at: int) -> str:
        name = self._names[at] if at < len(self._names) else ""
        return name or unused_name(f"column {at + 1}", self._names)

    def fields(self, cells: list[str]) -> Fields | RowError:
        names = self._names
        if len(cells) == len(names) and self._is_plain:
            return {name: cell.strip() or None for name, cell in zip(names, cells, strict=True)}
        fields: Fields = {}
        for at, cell in enumerate(cells + [""] * (len(names) - len(cells))):
            if at < len(names) and names[at]:
                fields[names[at]] = cell.strip() or None
            elif cell.strip():
                fields[self._name_at(at)] = cell.strip()
                self._unnamed_with_cells.add(at)
        if any(map(str.strip, cells[len(names) :])):
            problem = (
                f"it has {len(cells)} cells under a header of {len(names)}; put quotes around text with a delimiter"
            )
            return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
        for name in self._converted:
            fields[name] = parsed_cell(name, fields[name])
        return fields


def parsed_cell(name: str, cell: str | None) -> Any:
    """Return the value of a request's field that is not text, which its cell holds as JSON."""
    if cell is None:
        return None
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # The field's own check says what is wrong.
        if cell.startswith("["):
            return values.parsed_list(cell)
        if folded(name) != "stop":
            return json.loads(folded(cell) if folded(cell) in ("true", "false") else cell)
    return cell


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]
