"""Reads one sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator
from datetime import date, time
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from batchrun.errors import Refusal, one_line
from batchrun.manifests.formats.grid import OPENING_ROWS, Grid, header_row, no_header
from batchrun.manifests.record import Hints


class SheetRows(Grid):
    unit = "row"

    def __init__(self, path: Path, hints: Hints) -> None:
        sheets = _sheets(path, hints.table)
        found = {
            name: -1 if hints.columns else header_row(rows[:OPENING_ROWS], hints.sought)
            for name, rows in sheets.items()
        }
        usable = {name: at for name, at in found.items() if at is not None and sheets[name]}
        if not usable:
            raise no_header(path, (rows[:OPENING_ROWS] for rows in sheets.values()), hints)
        (name, at), *others = usable.items()
        if others:
            raise Refusal(f"manifest {path} has tables on the sheets {', '.join(usable)}; name one with --table")
        if passed := [each for each, rows in sheets.items() if rows and each != name]:
            hints.warn(
                f"{path.name}: only the sheet {name} is read, and not {', '.join(passed)}; --table names another"
            )
        self._rows = sheets[name]
        super().__init__(path, at, list(hints.columns) or self._rows[at], hints)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        return enumerate(self._rows, 1)


def _sheets(path: Path, wanted: str | None) -> dict[str, list[list[str]]]:
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        if wanted is not None and wanted not in names:
            raise Refusal(f"manifest {path} has no sheet {wanted}, only {', '.join(names)}")
        cells = {
            name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            for name in ([wanted] if wanted else names)
        }
    except CalamineError as error:
        raise Refusal(f"manifest {path} is a damaged workbook, or an archive ({one_line(error)}); unpack it") from error
    return {name: [list(map(_text, row)) for row in rows] for name, rows in cells.items()}


def _text(cell: Any) -> str:
    """As a spreadsheet would save it in CSV, but for dates, which are in ISO's form."""
    if type(cell) is float:
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e15 else f"{cell:.15g}"
    return str(cell).upper() if type(cell) is bool else cell.isoformat() if isinstance(cell, date | time) else str(cell)
