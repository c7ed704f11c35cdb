"""Finds the cells of an xlsx sheet that hold an error or an uncalculated formula. `workbook.py` calls it.

Calamine, the library that reads workbooks, returns such cells as empty, so this module searches the sheet's XML itself.
An xlsx file is a zip archive of XML files, called "parts". In a sheet's part, a cell is a <c> element with its
reference in the attribute `r` and its type in `t`. Its children are its value <v> and its formula <f>.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

# Matches a cell of type "e" (error), or a formula with no value after it.
_VALUELESS_CELL = re.compile(rb'\st="e"|</f>(?:<v ?/>|<v></v>|</c>)')
_REFERENCE = re.compile("([A-Z]{1,3})([1-9][0-9]*)")  # Matches a cell reference like B12.
_CHUNK_BYTES = 1 << 22
_OVERLAP_BYTES = 20  # This is longer than any match of _VALUELESS_CELL, so a match that spans two chunks is found.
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
    if part is None or not _may_have_valueless_cells(book, part):
        return
    for _, element in ElementTree.iterparse(book.open(part)):
        if not element.tag.endswith("}row"):
            continue
        for cell in element:
            text = _error_or_uncalculated_formula(cell)
            reference = _REFERENCE.fullmatch(cell.get("r", ""))
            if text and reference:
                letters, digits = reference.groups()
                yield ValuelessCell(row=int(digits) - 1, column=column_number(letters) - 1, text=text)
        element.clear()  # This keeps only one row's cells in memory.


def _error_or_uncalculated_formula(cell: ElementTree.Element) -> str | None:
    """Return the cell's error or its uncalculated formula, or None for an ordinary cell."""
    value = cell.findtext("{*}v")
    formula = cell.findtext("{*}f")
    if cell.get("t") == "e":
        return value
    is_calculated = bool(value) or cell.get("t") == "str"  # A formula of type "str" may have "" as its result.
    if formula is None or is_calculated:
        return None
    return f"={formula}"


def _part_of(book: zipfile.ZipFile, sheet_name: str) -> str | None:
    """Return the name of the sheet's file in the archive, or None for a workbook that is not laid out as xlsx."""
    names = book.namelist()
    if _WORKBOOK_PART not in names or _RELATIONS_PART not in names:
        return None
    # The workbook part gives each sheet a relation id, and the relations part maps that id to the sheet's file.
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


def _may_have_valueless_cells(book: zipfile.ZipFile, part: str) -> bool:
    """Return whether the sheet may have a valueless cell. Searching its bytes is far quicker than parsing them."""
    with book.open(part) as file:
        overlap = b""
        while chunk := file.read(_CHUNK_BYTES):
            if _VALUELESS_CELL.search(overlap + chunk):
                return True
            overlap = chunk[-_OVERLAP_BYTES:]
    return False
