"""Loads the values and the merged ranges of a workbook's sheets with calamine. `sheet.py` makes a table of them."""

import contextlib
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported, SheetTypeEnum

from batchrun.core.errors import Refusal, one_line
from batchrun.manifests.formats.valueless_cells import ValuelessCell, column_number, valueless_cells

_MAX_UNPACKED_BYTES = 1 << 30
_MAX_CELLS = 50_000_000
_CHUNK_BYTES = 1 << 22
_OVERLAP_BYTES = 1 << 10  # Chunks overlap by this much, so that a tag which spans two of them is not missed.
# The opening tag of a cell that has content, like <c r="B12">. The groups are its column's letters and its row.
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})([0-9]{1,7})"[^>]*(?<!/)>')
# The XML namespace of tables in OpenDocument (ods) files, in the form that ElementTree puts before each name.
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class MergedRange(NamedTuple):
    """A rectangle of cells that are merged into one. Its rows and columns count from 0."""

    rows: range
    columns: range


class Sheet(NamedTuple):
    """The contents of one sheet."""

    values: list[list[Any]]  # This is indexed as values[row][column]. An empty cell is "".
    merged_ranges: list[MergedRange]
    valueless_cells: list[ValuelessCell]  # These hold errors or uncalculated formulas, which `values` has as "".


def load_sheets(path: Path, wanted: str | None) -> dict[str, Sheet]:
    """Return {name: sheet} for the sheet named `wanted`, or for all sheets if it is None."""
    _refuse_huge(path)
    sheets = {}
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if wanted is not None and wanted not in names:
            raise Refusal(f"manifest {path} has no sheet {wanted}, only {', '.join(names)}")
        if wanted:
            names = [wanted]
        ods_ranges = _merged_ranges_of_ods(path)
        for name in names:
            sheet = book.get_sheet_by_name(name)
            sheets[name] = Sheet(
                values=sheet.to_python(skip_empty_area=False),
                merged_ranges=ods_ranges.get(name, _merged_ranges_of_excel(sheet)),
                valueless_cells=_valueless_cells_of(path, name),
            )
    except (CalamineError, ElementTree.ParseError, zipfile.BadZipFile, zlib.error, ValueError) as error:
        raise Refusal(f"manifest {path} is a damaged workbook, or an archive ({one_line(error)}); unpack it") from error
    return sheets


def _valueless_cells_of(path: Path, sheet_name: str) -> list[ValuelessCell]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as book:
        return list(valueless_cells(book, sheet_name))


def _merged_ranges_of_excel(sheet: CalamineSheet) -> list[MergedRange]:
    try:
        corners = sheet.merged_cell_ranges or []
    except MergedCellsNotSupported:  # Calamine reads them only from .xlsx and .xls.
        return []
    return [
        MergedRange(rows=range(top, bottom + 1), columns=range(left, right + 1))
        for (top, left), (bottom, right) in corners
    ]


def _merged_ranges_of_ods(path: Path) -> dict[str, list[MergedRange]]:
    """Return an OpenDocument workbook's merged ranges by sheet name, or {} for any other format.

    Calamine reports merged ranges only for Excel files.
    """
    if not zipfile.is_zipfile(path):
        return {}
    ranges_by_sheet: dict[str, list[MergedRange]] = {}
    with zipfile.ZipFile(path) as book:
        if "content.xml" not in book.namelist():
            return {}
        ranges: list[MergedRange] = []
        top = 0
        for _, element in ElementTree.iterparse(book.open("content.xml")):
            if element.tag == f"{_ODS_NAMESPACE}table-row":
                ranges += _ranges_starting_in(element, top)
                top += _count_of(element, "rows-repeated")
                element.clear()
            elif element.tag == f"{_ODS_NAMESPACE}table":
                # An element is reported when it ends, so a table comes after its rows.
                sheet_name = element.get(f"{_ODS_NAMESPACE}name", "")
                ranges_by_sheet[sheet_name] = ranges
                ranges = []
                top = 0
    return ranges_by_sheet


def _ranges_starting_in(row: ElementTree.Element, top: int) -> list[MergedRange]:
    """Return the merged ranges that start in this row of an OpenDocument sheet, whose index is `top`."""
    ranges = []
    left = 0
    for cell in row:
        height = _count_of(cell, "rows-spanned")
        width = _count_of(cell, "columns-spanned")
        if height > 1 or width > 1:
            ranges.append(MergedRange(rows=range(top, top + height), columns=range(left, left + width)))
        left += _count_of(cell, "columns-repeated")
    return ranges


def _count_of(element: ElementTree.Element, what: str) -> int:
    """Return an attribute like `number-rows-spanned`, which is 1 if it is left out."""
    return int(element.get(f"{_ODS_NAMESPACE}number-{what}", 1))


def _refuse_huge(path: Path) -> None:
    """Refuse a workbook that would exhaust memory.

    A sheet is loaded as a full rectangle, so a single stray cell far from the others can make it huge.
    """
    # A damaged workbook is ignored here, because calamine reports the problem when it loads the file.
    with (
        contextlib.suppress(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError),
        zipfile.ZipFile(path) as book,
    ):
        unpacked_bytes = sum(member.file_size for member in book.infolist())
        if unpacked_bytes > _MAX_UNPACKED_BYTES:
            raise Refusal(f"manifest {path} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB; save it as CSV")
        for part in book.namelist():
            if not part.startswith("xl/worksheets/"):
                continue
            height, width = _extent_of(book, part)
            if height * width > _MAX_CELLS:
                raise Refusal(
                    f"manifest {path}: its sheet spans {height:,} rows by {width:,} columns, over the limit of "
                    f"{_MAX_CELLS:,} cells; remove stray cells, or save it as CSV"
                )


def _extent_of(book: zipfile.ZipFile, part: str) -> tuple[int, int]:
    """Return the last row and the last column of an xlsx sheet that have a filled cell, counted from 1."""
    column_letters = {b"A"}
    height = 0
    with book.open(part) as sheet:
        chunk = b""
        while new_bytes := sheet.read(_CHUNK_BYTES):
            chunk = chunk[-_OVERLAP_BYTES:] + new_bytes
            references = _FILLED_CELL.findall(chunk)
            column_letters.update(letters for letters, _ in references)
            last_row = max((int(digits) for _, digits in references), default=0)
            height = max(height, last_row)
    width = max(column_number(letters.decode()) for letters in column_letters)
    return height, width
