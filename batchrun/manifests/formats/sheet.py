"""Reads one sheet of an Excel or OpenDocument workbook."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchrun.core.cells import cell_text, is_export_header, normalised_line_breaks
from batchrun.core.errors import Refusal, RowError
from batchrun.manifests.formats.grid import OPENING_ROWS, Grid, Row
from batchrun.manifests.formats.header import header_row, no_header, num_label_rows
from batchrun.manifests.formats.workbook import MergedRange, Sheet, load_sheets
from batchrun.manifests.record import Fields, Hints, folded


class SheetRows(Grid):
    unit = "row"

    def __init__(self, path: Path, hints: Hints) -> None:
        sheets = load_sheets(path, hints.table)
        openings = {name: [_texts(row) for row in sheet.values[:OPENING_ROWS]] for name, sheet in sheets.items()}
        name, header_at = _find_table(path, openings, hints)
        sheet = sheets[name]
        opening = openings[name]
        header = list(hints.columns) or opening[header_at]
        num_labels = num_label_rows(opening, header_at)
        if not hints.earlier_rules:
            num_merged = _num_rows_merged_with_header(sheet, header_at)
            header = _joined_header(header, opening[header_at + 1 : header_at + 1 + num_merged], hints)
            num_labels = max(num_labels, num_merged)
            _fill_merged_ranges(sheet, header, header_at + 1 + num_labels)
            _refuse_uncalculated(path, sheet, header, header_at, hints)
        self._values = sheet.values
        self._valueless_cells: dict[int, dict[int, str]] = defaultdict(dict)  # By row, and then by column.
        for cell in sheet.valueless_cells:
            self._valueless_cells[cell.row][cell.column] = cell.text
        self._is_export = is_export_header(header)
        super().__init__(path, opening, header_at, header, num_labels, hints)

    def rows(self) -> Iterator[Row]:
        return (((number, number), _texts(row)) for number, row in enumerate(self._values, 1))

    def fields(self, cells: list[str]) -> Fields | RowError:
        # An export has the line breaks of the CSV file that it came from, and must give the same prompts.
        return super().fields(list(map(normalised_line_breaks, cells)) if self._is_export else cells)

    def given_rows(self) -> Iterator[list[Any]]:
        for (number, _), _ in self.records_among(self.rows()):
            values = self._values[number - 1]
            texts = self._valueless_cells.get(number - 1, {})
            yield [texts.get(at) or _number_or_text(value) for at, value in enumerate(values)]


def _find_table(path: Path, openings: dict[str, list[list[str]]], hints: Hints) -> tuple[str, int]:
    """Return the name of the one sheet that has the job's columns, and the row of its header."""
    found = {name: -1 if hints.columns else header_row(rows, hints.sought) for name, rows in openings.items() if rows}
    usable = {name: header_at for name, header_at in found.items() if header_at is not None}
    if not usable:
        raise no_header(path, openings.values(), hints)
    if len(usable) > 1:
        raise Refusal(f"manifest {path} has tables on the sheets {', '.join(usable)}; name one with --table")
    name, header_at = usable.popitem()
    others = [other for other in found if other != name]
    if others:
        hints.warn(f"{path.name}: only the sheet {name} is read, and not {', '.join(others)}; --table names another")
    return name, header_at


def _refuse_uncalculated(path: Path, sheet: Sheet, header: list[str], header_at: int, hints: Hints) -> None:
    """Libraries such as openpyxl write a formula without its result, and the job would take it for an empty cell."""
    used = {at for at, name in enumerate(header) if folded(name) in hints.sought or folded(name) in hints.used}
    uncalculated = (cell for cell in sheet.valueless_cells if cell.is_formula and cell.row > header_at)
    cell = next((cell for cell in uncalculated if cell.column in used), None)
    if cell is not None:
        raise Refusal(
            f"manifest {path}, row {cell.row + 1}, column '{header[cell.column]}' has a formula with no stored result "
            f"({cell.text[:60]}); open the workbook in a spreadsheet and save it, or, if that is text, write it as CSV"
        )


def _num_rows_merged_with_header(sheet: Sheet, header_at: int) -> int:
    return max((merged.rows[-1] - header_at for merged in sheet.merged_ranges if header_at in merged.rows), default=0)


def _joined_header(header: list[str], lower_rows: list[list[str]], hints: Hints) -> list[str]:
    """In a header of several rows, a column goes by the name that the job uses, or else by its lowest."""
    for row in lower_rows:
        header = [
            upper if folded(upper) in hints.sought else lower or upper for upper, lower in zip(header, row, strict=True)
        ]
    return header


def _fill_merged_ranges(sheet: Sheet, header: list[str], first_record_at: int) -> None:
    """Give each cell of a merged range its value, which the file holds only in the first."""
    # A row that holds nothing of its own only makes the one above it taller.
    is_record = [any(value != "" for value in row) for row in sheet.values]
    named_columns = [at for at, name in enumerate(header) if name]
    for merged in sheet.merged_ranges:
        top = merged.rows[0]
        left = merged.columns[0]
        if not (first_record_at <= top < len(sheet.values) and left < len(sheet.values[top])):
            continue
        columns = [at for at in _filled_columns(merged, named_columns) if at < len(sheet.values[top])]
        for row_at in range(top, min(merged.rows.stop, len(sheet.values))):
            if is_record[row_at]:
                for column_at in columns:
                    sheet.values[row_at][column_at] = sheet.values[top][left]


def _filled_columns(merged: MergedRange, named_columns: list[int]) -> list[int]:
    """A heading or a note across the whole table is not the value of each column."""
    covered = [at for at in named_columns if at in merged.columns]
    return [merged.columns[0]] if covered == named_columns else [merged.columns[0], *covered]


def _texts(row: list[Any]) -> list[str]:
    return list(map(cell_text, row))


def _number_or_text(value: Any) -> Any:
    if type(value) is float and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # A workbook has only floats.
    return value if type(value) in (int, float) else cell_text(value)
