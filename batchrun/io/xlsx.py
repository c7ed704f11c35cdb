"""Writes rows as an Excel workbook of one sheet, in which every cell is text or a number and none is a formula.

The file is written here because openpyxl and XlsxWriter both round a float to 16 digits, which changes it.
"""

import math
import re
import zipfile
from collections.abc import Iterable, Sequence
from decimal import Decimal
from string import ascii_uppercase
from typing import IO, Any, BinaryIO
from xml.sax.saxutils import escape

from batchrun.core.cells import cell_text, guarded
from batchrun.core.errors import Refusal

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CELL_CHARACTERS = 32_767
_MAX_SHEET_BYTES = 2_000_000_000  # A larger one needs Zip64, which not every spreadsheet opens.
_MAX_DIGITS = 15  # A spreadsheet shows zeros in place of any further digits.
_REMEDY = "export to CSV, Parquet or JSON Lines instead"

# XML cannot hold these characters, so the format spells them like _x0007_. Text that looks like that is spelt out too.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")

_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_MAIN_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_PACKAGE_NAMESPACE = "http://schemas.openxmlformats.org/package/2006"
_RELATIONS_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_SHEET_PATH = "xl/worksheets/sheet1.xml"
# A workbook is a zip archive. These are its files besides the sheet, by path.
_FIXED_FILES = {
    "[Content_Types].xml": (
        f'<Types xmlns="{_PACKAGE_NAMESPACE}/content-types">'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        '<Default Extension="xml" ContentType="application/xml"/>'
        f'<Override PartName="/xl/workbook.xml" ContentType="{_MEDIA_TYPE}.sheet.main+xml"/>'
        f'<Override PartName="/{_SHEET_PATH}" ContentType="{_MEDIA_TYPE}.worksheet+xml"/>'
        f'<Override PartName="/xl/styles.xml" ContentType="{_MEDIA_TYPE}.styles+xml"/>'
        "</Types>"
    ),
    "_rels/.rels": (
        f'<Relationships xmlns="{_PACKAGE_NAMESPACE}/relationships">'
        f'<Relationship Id="rId1" Type="{_RELATIONS_NAMESPACE}/officeDocument" Target="xl/workbook.xml"/>'
        "</Relationships>"
    ),
    "xl/workbook.xml": (
        f'<workbook xmlns="{_MAIN_NAMESPACE}" xmlns:r="{_RELATIONS_NAMESPACE}">'
        '<sheets><sheet name="results" sheetId="1" r:id="rId1"/></sheets>'
        "</workbook>"
    ),
    "xl/_rels/workbook.xml.rels": (
        f'<Relationships xmlns="{_PACKAGE_NAMESPACE}/relationships">'
        f'<Relationship Id="rId1" Type="{_RELATIONS_NAMESPACE}/worksheet" Target="worksheets/sheet1.xml"/>'
        f'<Relationship Id="rId2" Type="{_RELATIONS_NAMESPACE}/styles" Target="styles.xml"/>'
        "</Relationships>"
    ),
    # Style 1 keeps text like =1+1 as text even after someone has edited its cell.
    "xl/styles.xml": (
        f'<styleSheet xmlns="{_MAIN_NAMESPACE}">'
        '<fonts count="1"><font><sz val="11"/><name val="Calibri"/></font></fonts>'
        '<fills count="2"><fill><patternFill patternType="none"/></fill>'
        '<fill><patternFill patternType="gray125"/></fill></fills>'
        '<borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>'
        '<cellStyleXfs count="1"><xf numFmtId="0" fontId="0" fillId="0" borderId="0"/></cellStyleXfs>'
        '<cellXfs count="2"><xf numFmtId="0" fontId="0" fillId="0" borderId="0" xfId="0"/>'
        '<xf numFmtId="0" fontId="0" fillId="0" borderId="0" xfId="0" quotePrefix="1"/></cellXfs>'
        '<cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles>'
        "</styleSheet>"
    ),
}


def write_workbook(names: Sequence[str], rows: Iterable[Sequence[Any]], file: BinaryIO) -> None:
    """Write a header and rows of single values. What a sheet cannot hold is refused."""
    if len(names) > MAX_COLUMNS:
        raise Refusal(f"there are {len(names):,} columns, and a sheet holds {MAX_COLUMNS:,}; {_REMEDY}")
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as book:
        for path, content in _FIXED_FILES.items():
            book.writestr(path, _DECLARATION + content)
        with book.open(_SHEET_PATH, "w") as sheet:
            _write_sheet(names, rows, sheet)


def _write_sheet(names: Sequence[str], rows: Iterable[Sequence[Any]], sheet: IO[bytes]) -> None:
    column_letters = [_column_letters(index) for index in range(len(names))]
    num_bytes = sheet.write(f'{_DECLARATION}<worksheet xmlns="{_MAIN_NAMESPACE}"><sheetData>'.encode())
    num_bytes += sheet.write(_row_xml(1, names, names, column_letters))
    for row_number, row in enumerate(rows, start=2):  # Rows count from 1, which is the header.
        if row_number > MAX_ROWS:
            raise Refusal(f"there are more than the {MAX_ROWS - 1:,} rows that a sheet holds; {_REMEDY}")
        num_bytes += sheet.write(_row_xml(row_number, row, names, column_letters))
        if num_bytes > _MAX_SHEET_BYTES:
            raise Refusal(f"the sheet would hold more than {_MAX_SHEET_BYTES // 10**9} GB; {_REMEDY}")
    sheet.write(b"</sheetData></worksheet>")


def _column_letters(index: int) -> str:
    """Return A for 0, Z for 25, AA for 26, and so on."""
    num_rounds, letter_index = divmod(index, len(ascii_uppercase))
    prefix = _column_letters(num_rounds - 1) if num_rounds else ""
    return prefix + ascii_uppercase[letter_index]


def _row_xml(row_number: int, row: Sequence[Any], names: Sequence[str], column_letters: list[str]) -> bytes:
    """Return one row of the sheet. An empty cell is left out, so each of the others says where it is."""
    cells = []
    for value, name, letter in zip(row, names, column_letters, strict=True):
        if value is None or value != value:  # Only NaN differs from itself, and it is how pandas writes a gap.
            continue
        if _fits_number_cell(value):
            cells.append(f'<c r="{letter}{row_number}"><v>{value}</v></c>')
            continue
        text = cell_text(value)
        length = len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2  # An emoji counts twice.
        if length > MAX_CELL_CHARACTERS:
            raise Refusal(
                f"row {row_number - 1:,} has {length:,} characters in the column '{name[:100]}', and a sheet's cell "
                f"holds {MAX_CELL_CHARACTERS:,}; {_REMEDY}"
            )
        looks_like_formula = guarded(text) != text
        style = ' s="1"' if looks_like_formula else ""
        content = f'<is><t xml:space="preserve">{_xml_text(text)}</t></is>'
        cells.append(f'<c r="{letter}{row_number}"{style} t="inlineStr">{content}</c>')
    return f'<row r="{row_number}">{"".join(cells)}</row>'.encode()


def _fits_number_cell(value: Any) -> bool:
    """Return whether a value is a number that a spreadsheet keeps whole. A long id, for one, must be text."""
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is Decimal:
        return len(value.as_tuple().digits) <= _MAX_DIGITS
    return type(value) is int and abs(value) < 10**_MAX_DIGITS


def _xml_text(text: str) -> str:
    """Escape a text so that a spreadsheet reads back exactly its characters."""
    spelt = _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    return escape(spelt).replace("\r", "&#13;")  # An XML parser would turn a bare one into a line feed.
