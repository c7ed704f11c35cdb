"""Writes rows as an Excel workbook of one sheet, in which every cell is text or a number and none is a formula.

The XML is written by hand because openpyxl and XlsxWriter both round floats to 16 digits, which loses precision.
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
_MAX_SHEET_BYTES = 2_000_000_000  # A larger sheet needs Zip64, which some spreadsheet programs cannot open.
_MAX_DIGITS = 15  # Spreadsheets keep 15 significant digits of a number, and show zeros for the rest.
_REMEDY = "export to CSV, Parquet or JSON Lines instead"

# XML cannot hold most control characters, so XLSX escapes them in the form _x0007_. If the text already contains
# something of that form, its first underscore is escaped too (as _x005F_), so that it is not decoded when read.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")

_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_MAIN_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_PACKAGE_NAMESPACE = "http://schemas.openxmlformats.org/package/2006"
_RELATIONS_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_SHEET_PATH = "xl/worksheets/sheet1.xml"
# A workbook is a zip archive. This maps the path of each of its files, other than the sheet, to the content.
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
    """Write a header and rows of scalar values. Raise Refusal if the data exceeds the limits of a sheet."""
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
    for row_number, row in enumerate(rows, start=2):  # Rows are numbered from 1, and row 1 is the header.
        if row_number > MAX_ROWS:
            raise Refusal(f"there are more than the {MAX_ROWS - 1:,} rows that a sheet holds; {_REMEDY}")
        num_bytes += sheet.write(_row_xml(row_number, row, names, column_letters))
        if num_bytes > _MAX_SHEET_BYTES:
            raise Refusal(f"the sheet would hold more than {_MAX_SHEET_BYTES // 10**9} GB; {_REMEDY}")
    sheet.write(b"</sheetData></worksheet>")


def _column_letters(index: int) -> str:
    """Return A for 0, Z for 25, AA for 26, and so on."""
    quotient, letter_index = divmod(index, len(ascii_uppercase))
    prefix = _column_letters(quotient - 1) if quotient else ""
    return prefix + ascii_uppercase[letter_index]


def _row_xml(row_number: int, row: Sequence[Any], names: Sequence[str], column_letters: list[str]) -> bytes:
    """Return the XML of one row. Empty cells are left out, so every other cell states its address, such as r="B2"."""
    cells = []
    for value, name, letter in zip(row, names, column_letters, strict=True):
        if value is None or value != value:  # Only NaN differs from itself. pandas uses it for missing values.
            continue
        if _fits_number_cell(value):
            cells.append(f'<c r="{letter}{row_number}"><v>{value}</v></c>')
            continue
        text = cell_text(value)
        # Excel measures length in UTF-16 code units, so an emoji counts as two characters.
        length = len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2
        if length > MAX_CELL_CHARACTERS:
            raise Refusal(
                f"row {row_number - 1:,} has {length:,} characters in the column '{name[:100]}', and a sheet's cell "
                f"holds {MAX_CELL_CHARACTERS:,}; {_REMEDY}"
            )
        looks_like_formula = guarded(text) != text  # `guarded` prefixes an apostrophe to formula-like text.
        style = ' s="1"' if looks_like_formula else ""  # Style 1 is defined in xl/styles.xml above.
        content = f'<is><t xml:space="preserve">{_xml_text(text)}</t></is>'
        cells.append(f'<c r="{letter}{row_number}"{style} t="inlineStr">{content}</c>')
    return f'<row r="{row_number}">{"".join(cells)}</row>'.encode()


def _fits_number_cell(value: Any) -> bool:
    """Return whether a value is a number that a spreadsheet stores without loss. A 20-digit id is not."""
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is Decimal:
        return len(value.as_tuple().digits) <= _MAX_DIGITS
    return type(value) is int and abs(value) < 10**_MAX_DIGITS


def _xml_text(text: str) -> str:
    """Escape text so that a spreadsheet reads back exactly its characters."""
    encoded = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    return escape(encoded).replace("\r", "&#13;")  # An XML parser would turn a literal \r into \n.
