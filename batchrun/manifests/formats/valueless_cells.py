"""Finds the cells of an xlsx sheet that hold an error or an uncalculated formula. `workbook.py` calls it.

Calamine, the library that reads workbooks, gives such cells as empty. So the sheet's XML is searched here.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

# In a sheet's XML: a cell of the type "error", or a formula with no value after it.
_SIGNS = re.compile(rb'\st="e"|</f>(?:<v ?/>|<v></v>|</c>)')
_REFERENCE = re.compile("([A-Z]{1,3})([1-9][0-9]*)")  # Like B12.
_CHUNK_BYTES = 1 << 22
_OVERLAP_BYTES = 20  # More than any of the signs takes, so that one across two chunks is found.
_WORKBOOK_PART = "xl/workbook.xml"
_RELATIONS_PART = "xl/_rels/workbook.xml.rels"


class ValuelessCell(NamedTuple):
    """A cell that has no value, but is not empty. Its row and its column count from 0."""

    row: int
    column: int
    text: str  # An error like #N/A, or a formula that no spreadsheet has calculated yet.

    @property
    def is_formula(self) -> bool:
        return self.text.startswith("=")


def column_number(letters: str) -> int:
    """Return 1 for A, 27 for AA, and so on."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def valueless_cells(book: zipfile.ZipFile, sheet_name: str) -> Iterator[ValuelessCell]:
    """Yield the sheet's cells that hold an error, or a formula without a result."""
    part = _part_of(book, sheet_name)
    if part is None or not _may_have_any(book, part):
        return
    for _, element in ElementTree.iterparse(book.open(part)):
        if not element.tag.endswith("}row"):
            continue
        for cell in element:
            text = _text_without_value(cell)
            reference = _REFERENCE.fullmatch(cell.get("r", ""))
            if text and reference:
                letters, digits = reference.groups()
                yield ValuelessCell(row=int(digits) - 1, column=column_number(letters) - 1, text=text)
        element.clear()  # So that only one row's cells are in memory.


def _text_without_value(cell: ElementTree.Element) -> str | None:
    """Return the cell's error or its uncalculated formula, or None for an ordinary cell."""
    value = cell.findtext("{*}v")
    formula = cell.findtext("{*}f")
    if cell.get("t") == "e":
        return value
    is_calculated = bool(value) or cell.get("t") == "str"  # The result may be an empty text.
    if formula is None or is_calculated:
        return None
    return f"={formula}"


def _part_of(book: zipfile.ZipFile, sheet_name: str) -> str | None:
    """Return the name of the sheet's file in the archive, or None for a workbook that is not laid out as xlsx."""
    names = book.namelist()
    if _WORKBOOK_PART not in names or _RELATIONS_PART not in names:
        return None
    relations = ElementTree.fromstring(book.read(_RELATIONS_PART))
    targets = {relation.get("Id"): relation.get("Target", "") for relation in relations}
    workbook = ElementTree.fromstring(book.read(_WORKBOOK_PART))
    for sheet in workbook.iterfind(".//{*}sheet"):
        if sheet.get("name") == sheet_name:
            relation_id = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            target = targets.get(relation_id, "")  # It is relative to /xl, or else absolute.
            part = str(PurePosixPath("/xl", target)).lstrip("/")
            return part if part in names else None
    return None


def _may_have_any(book: zipfile.ZipFile, part: str) -> bool:
    """Tell whether the sheet may have such a cell. Searching its bytes is far quicker than parsing them."""
    with book.open(part) as file:
        overlap = b""
        while chunk := file.read(_CHUNK_BYTES):
            if _SIGNS.search(overlap + chunk):
                return True
            overlap = chunk[-_OVERLAP_BYTES:]
    return False
