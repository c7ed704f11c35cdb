"""Loads the values and the merged ranges of a workbook's sheets."""

import contextlib
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from batchrun.core.errors import Refusal, one_line
from batchrun.manifests.formats.valueless_cells import ValuelessCell, column_number, valueless_cells

_MOST_UNPACKED_BYTES, _MOST_CELLS = 1 << 30, 50_000_000
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})([0-9]{1,7})"[^>]*(?<!/)>')
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class MergedRange(NamedTuple):
    """Its rows and columns count from 0."""

    rows: range
    columns: range


class Sheet(NamedTuple):
    values: list[list[Any]]  # An empty cell is "".
    merged_ranges: list[MergedRange]
    valueless_cells: list[ValuelessCell]


def load_sheets(path: Path, wanted: str | None) -> dict[str, Sheet]:
    """Return the wanted sheet, or else all of them, by name."""
    _refuse_huge(path)
    sheets = {}
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if wanted is not None and wanted not in names:
            raise Refusal(f"manifest {path} has no sheet {wanted}, only {', '.join(names)}")
        ods_ranges = _merged_ranges_of_ods(path)
        for name in [wanted] if wanted else names:
            sheet = book.get_sheet_by_name(name)
            ranges = [
                MergedRange(range(top, bottom + 1), range(left, right + 1))
                for (top, left), (bottom, right) in sheet.merged_cell_ranges or ()
            ]
            values = sheet.to_python(skip_empty_area=False)
            sheets[name] = Sheet(values, ods_ranges.get(name, ranges), _valueless_cells_of(path, name))
    except (CalamineError, ElementTree.ParseError, zipfile.BadZipFile, zlib.error, ValueError) as error:
        raise Refusal(f"manifest {path} is a damaged workbook, or an archive ({one_line(error)}); unpack it") from error
    return sheets


def _valueless_cells_of(path: Path, sheet_name: str) -> list[ValuelessCell]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as book:
        return list(valueless_cells(book, sheet_name))


def _merged_ranges_of_ods(path: Path) -> dict[str, list[MergedRange]]:
    """Return them by sheet, or nothing for another kind of workbook. Calamine gives them only for Excel's."""
    if not zipfile.is_zipfile(path):
        return {}
    found: dict[str, list[MergedRange]] = {}
    with zipfile.ZipFile(path) as book:
        if "content.xml" not in book.namelist():
            return {}
        ranges: list[MergedRange] = []
        top = 0
        for _, element in ElementTree.iterparse(book.open("content.xml")):
            if element.tag == f"{_ODS_TABLE}table-row":
                ranges += _ranges_starting_in(element, top)
                top += _count_of(element, "rows-repeated")
                element.clear()
            elif element.tag == f"{_ODS_TABLE}table":
                found[element.get(f"{_ODS_TABLE}name", "")] = ranges
                ranges = []
                top = 0
    return found


def _ranges_starting_in(row: ElementTree.Element, top: int) -> list[MergedRange]:
    ranges = []
    left = 0
    for cell in row:
        height = _count_of(cell, "rows-spanned")
        width = _count_of(cell, "columns-spanned")
        if height > 1 or width > 1:
            ranges.append(MergedRange(range(top, top + height), range(left, left + width)))
        left += _count_of(cell, "columns-repeated")
    return ranges


def _count_of(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_ODS_TABLE}number-{what}", 1))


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
            width = max(column_number(letters.decode()) for letters in columns)
            if width * height > _MOST_CELLS:
                problem = (
                    f"its sheet spans {height:,} rows by {width:,} columns, over the limit of {_MOST_CELLS:,} cells"
                )
                raise Refusal(f"manifest {path}: {problem}; remove stray cells, or save it as CSV")
