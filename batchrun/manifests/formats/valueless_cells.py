"""Finds the cells of an xlsx sheet that calamine reads as empty, though they hold an error or a formula."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

_SIGNS = re.compile(rb'\st="e"|</f>(?:<v ?/>|<v></v>|</c>)')
_REFERENCE = re.compile("([A-Z]{1,3})([1-9][0-9]*)")


class ValuelessCell(NamedTuple):
    row: int  # This and the next count from 0.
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
    part = _part_of(book, sheet_name)
    if part is None or not _may_have_any(book, part):
        return
    for _, element in ElementTree.iterparse(book.open(part)):
        if element.tag.endswith("}row"):
            for cell in element:
                text = _text_without_value(cell)
                reference = _REFERENCE.fullmatch(cell.get("r", ""))
                if text and reference:
                    yield ValuelessCell(int(reference[2]) - 1, column_number(reference[1]) - 1, text)
            element.clear()


def _text_without_value(cell: ElementTree.Element) -> str | None:
    value = cell.findtext("{*}v")
    formula = cell.findtext("{*}f")
    if cell.get("t") == "e":
        return value
    is_calculated = bool(value) or cell.get("t") == "str"  # The result may be an empty text.
    return None if formula is None or is_calculated else f"={formula}"


def _part_of(book: zipfile.ZipFile, sheet_name: str) -> str | None:
    """Return the name of the sheet's file in the archive, or None for a workbook that is not laid out as xlsx."""
    names = book.namelist()
    if "xl/workbook.xml" not in names or "xl/_rels/workbook.xml.rels" not in names:
        return None
    relations = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    targets = {relation.get("Id"): relation.get("Target", "") for relation in relations}
    for sheet in ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        if sheet.get("name") == sheet_name:
            relation_id = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            part = str(PurePosixPath("/xl", targets.get(relation_id, ""))).lstrip("/")
            return part if part in names else None
    return None


def _may_have_any(book: zipfile.ZipFile, part: str) -> bool:
    """Search the bytes, which is far quicker than parsing them."""
    with book.open(part) as file:
        overlap = b""
        while chunk := file.read(1 << 22):
            if _SIGNS.search(overlap + chunk):
                return True
            overlap = chunk[-20:]
    return False
