"""Reads one sheet of an Excel or OpenDocument workbook as a table. Indices of rows and columns count from 0.

A sheet's "opening" is its first rows, which are searched for the header. A "valueless" cell holds an error like #N/A,
or a formula with no stored result. `hints.sought` holds the lower-case names of the columns that the job reads.
"""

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

_LARGEST_EXACT_FLOAT = 2**53


class SheetRows(Grid):
    """Reads the sheet that has the job's columns.

    Readers locate a record by a place, which is (line, offset). Here both are the row's number, from 1.
    """

    unit = "row"

    def __init__(self, path: Path, hints: Hints) -> None:
        sheets = load_sheets(path, hints.table)
        openings = {name: _opening_of(sheet) for name, sheet in sheets.items()}
        sheet_name, header_index = _find_table(path, openings, hints)
        sheet = sheets[sheet_name]
        opening = openings[sheet_name]

        header = list(hints.columns) or opening[header_index]
        num_extra_header_rows = num_label_rows(opening, header_index)
        # `earlier_rules` reads the sheet as releases up to 0.3 did, without handling merged cells or checking formulas.
        if not hints.earlier_rules:
            below_header = header_index + 1
            num_merged = _num_rows_merged_with_header(sheet, header_index)
            header = _flattened_header(header, opening[below_header : below_header + num_merged], hints)
            num_extra_header_rows = max(num_extra_header_rows, num_merged)
            _fill_merged_ranges(sheet, header, first_record_index=below_header + num_extra_header_rows)
            _refuse_uncalculated(path, sheet, header, header_index, hints)

        self._values = sheet.values
        self._valueless_cells: dict[int, dict[int, str]] = defaultdict(dict)  # By row, and then by column.
        for cell in sheet.valueless_cells:
            self._valueless_cells[cell.row][cell.column] = cell.text
        self._is_export = is_export_header(header)
        super().__init__(path, opening, header_index, header, num_extra_header_rows, hints)

    def rows(self) -> Iterator[Row]:
        for number, values in enumerate(self._values, 1):
            yield (number, number), _texts(values)

    def fields(self, cells: list[str]) -> Fields | RowError:
        if self._is_export:
            # The sheet was exported by batchrun, and keeps the line breaks of the CSV file that it came from.
            # Normalise them as the CSV reader does, so that both files give the same prompts.
            cells = [normalised_line_breaks(cell) for cell in cells]
        return super().fields(cells)

    def raw_record_cells(self) -> Iterator[list[Any]]:
        """Yield each record's cells as the user sees them: numbers as numbers, and an error like #N/A as its text."""
        for (number, _), _ in self.records_among(self.rows()):
            values = self._values[number - 1]
            error_texts = self._valueless_cells.get(number - 1, {})
            yield [error_texts.get(column) or _number_or_text(value) for column, value in enumerate(values)]


def _opening_of(sheet: Sheet) -> list[list[str]]:
    """Return the first rows as text, to be searched for the header."""
    return [_texts(values) for values in sheet.values[:OPENING_ROWS]]


def _find_table(path: Path, openings: dict[str, list[list[str]]], hints: Hints) -> tuple[str, int]:
    """Return the name of the one sheet that has the job's columns, and its header's index (-1 with --columns)."""
    filled_sheets = [name for name, opening in openings.items() if opening]
    header_indices = {}
    for name in filled_sheets:
        header_index = -1 if hints.columns else header_row(openings[name], hints.sought)
        if header_index is not None:
            header_indices[name] = header_index
    if not header_indices:
        raise no_header(path, openings.values(), hints)
    if len(header_indices) > 1:
        raise Refusal(f"manifest {path} has tables on the sheets {', '.join(header_indices)}; name one with --table")

    (chosen,) = header_indices
    others = [name for name in filled_sheets if name != chosen]
    if others:
        hints.warn(f"{path.name}: only the sheet {chosen} is read, and not {', '.join(others)}; --table names another")
    return chosen, header_indices[chosen]


def _refuse_uncalculated(path: Path, sheet: Sheet, header: list[str], header_index: int, hints: Hints) -> None:
    """Refuse a formula without a result in a column that the job reads, since it would pass for an empty cell.

    Libraries such as openpyxl write formulas without calculating them.
    """
    used_names = {*hints.sought, *hints.used}
    used_columns = {column for column, name in enumerate(header) if folded(name) in used_names}
    for cell in sheet.valueless_cells:
        if cell.is_formula and cell.row > header_index and cell.column in used_columns:
            raise Refusal(
                f"manifest {path}, row {cell.row + 1}, column '{header[cell.column]}' has a formula with no stored "
                f"result ({cell.text[:60]}); open the workbook in a spreadsheet and save it, or, if that is text, "
                "write it as CSV"
            )


def _num_rows_merged_with_header(sheet: Sheet, header_index: int) -> int:
    """Count the rows below the header that its merged cells extend into."""
    last_rows = [merged.rows[-1] for merged in sheet.merged_ranges if header_index in merged.rows]
    return max(last_rows, default=header_index) - header_index


def _flattened_header(header: list[str], lower_rows: list[list[str]], hints: Hints) -> list[str]:
    """Flatten a header of several rows. Each column takes the name that the job reads, or else its bottom name."""
    names = list(header)
    for row in lower_rows:
        for column, (upper_name, lower_name) in enumerate(zip(names, row, strict=True)):
            if lower_name and folded(upper_name) not in hints.sought:
                names[column] = lower_name
    return names


def _fill_merged_ranges(sheet: Sheet, header: list[str], first_record_index: int) -> None:
    """Copy the value of each merged range, which the file holds only in its first cell, to its other cells."""
    values = sheet.values
    # A row with no values of its own is only the lower part of merged cells, so filling it would invent a record.
    is_record = [any(value != "" for value in row) for row in values]
    named_columns = [column for column, name in enumerate(header) if name]
    for merged in sheet.merged_ranges:
        top = merged.rows[0]
        left = merged.columns[0]
        is_among_records = first_record_index <= top < len(values) and left < len(values[top])
        if not is_among_records:
            continue
        columns = [column for column in _columns_to_fill(merged, named_columns) if column < len(values[top])]
        for row in range(top, min(merged.rows.stop, len(values))):
            if is_record[row]:
                for column in columns:
                    values[row][column] = values[top][left]


def _columns_to_fill(merged: MergedRange, named_columns: list[int]) -> list[int]:
    """Return the columns that get a merged range's value."""
    left = merged.columns[0]
    covered = [column for column in named_columns if column in merged.columns]
    if covered == named_columns:  # A heading or a note across the whole table is not the value of each column.
        return [left]
    return [left, *covered]


def _texts(values: list[Any]) -> list[str]:
    return list(map(cell_text, values))


def _number_or_text(value: Any) -> Any:
    if type(value) is float and value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
        return int(value)  # A workbook stores whole numbers as floats too.
    if type(value) in (int, float):
        return value
    return cell_text(value)
