"""Reads one sheet of an Excel or OpenDocument workbook."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from datetime import date, time
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from batchrun.errors import Refusal, one_line
from batchrun.manifests.formats.grid import OPENING_ROWS, Grid, header_row, no_header
from batchrun.manifests.record import Hints, Place

_MOST_UNPACKED_BYTES, _MOST_CELLS = 1 << 30, 50_000_000
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})([0-9]{1,7})"[^>]*(?<!/)>')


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

    def rows(self) -> Iterator[tuple[Place, list[str]]]:
        return (((number, number), cells) for number, cells in enumerate(self._rows, 1))


def _refuse_huge(path: Path) -> None:
    """A sheet is read as a full rectangle, so one cell in a far corner would take all memory."""
    # The reader says what is wrong with a damaged one.
    with (
        contextlib.suppress(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError),
        zipfile.ZipFile(path) as book,
    ):
        if sum(each.file_size for each in book.infolist()) > _MOST_UNPACKED_BYTES:
            raise Refusal(f"manifest {path} unpacks to over {_MOST_UNPACKED_BYTES >> 30} GiB; save it as CSV")
        for name in (each for each in book.namelist() if each.startswith("xl/worksheets/")):
            columns, height = {b"A"}, 0
            with book.open(name) as sheet:
                while chunk := sheet.read(1 << 22) + sheet.readline(1 << 10):
                    found = _FILLED_CELL.findall(chunk)
                    columns, height = columns | {x for x, _ in found}, max([height, *(int(x) for _, x in found)])
            width = max(sum((x - 64) * 26**at for at, x in enumerate(reversed(each))) for each in columns)
            if width * height > _MOST_CELLS:
                problem = (
                    f"its sheet spans {height:,} rows by {width:,} columns, over the limit of {_MOST_CELLS:,} cells"
                )
                raise Refusal(f"manifest {path}: {problem}; remove stray cells, or save it as CSV")


def _sheets(path: Path, wanted: str | None) -> dict[str, list[list[str]]]:
    _refuse_huge(path)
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
