"""Converts spreadsheet cells to and from text, when reading input files and writing exports.

A spreadsheet evaluates a CSV cell that starts like a formula (CSV injection). Exports "guard" such a cell with a
leading apostrophe, which is removed when an export is read back.
"""

import re
from collections.abc import Collection
from datetime import date, time
from typing import Any

# How a formula starts. This includes the full-width forms of = + - @, which some spreadsheets accept too.
_FORMULA_START = r"(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"
# Text that already looks guarded gets another apostrophe ('=1 becomes ''=1), so that reading can always remove one.
_NEEDS_GUARD = re.compile(f"'*{_FORMULA_START}")
_GUARDED = re.compile(f"'+{_FORMULA_START}")
# A number like -1,200.50, +$5 or -3 %, which starts like a formula but is harmless.
_SIGNED_NUMBER = re.compile(
    r" *[-+][$€£¥]?"  # The sign, and perhaps a currency.
    r"(?:[0-9]+(?:[.,][0-9]+)*\.?|[.,][0-9]+)"  # The digits, with any points and commas.
    r"(?:[eE][-+]?[0-9]+)?"  # An exponent.
    r" ?[%$€£¥]? *"  # A unit.
)
# Every export has at least one of these pairs of columns. Those that start with "_" are suffixes to a question's name,
# as in "topic_label" and "topic_confidence".
_EXPORTED_PAIRS = (
    ("_label", "_confidence"),
    ("_labels", "_confidence"),
    ("_text", "_truncated"),
    ("_texts", "_truncated"),
    ("request_hash", "fingerprint"),
)
_SPREADSHEET_DIGITS = 15  # The number of significant digits that a spreadsheet keeps.


def guarded(text: str) -> str:
    """Prefix the text with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not _NEEDS_GUARD.match(text):
        return text
    is_harmless = text == "-" or _SIGNED_NUMBER.fullmatch(text)
    return text if is_harmless else f"'{text}"


def unguarded(cell: str) -> str:
    """Remove the apostrophe that `guarded` added, if any."""
    return cell[1:] if _GUARDED.match(cell) else cell


def is_export_header(names: Collection[str]) -> bool:
    """Return whether a file with these column names is a batchrun export.

    We go by the names because they survive when a spreadsheet saves the file again.
    """
    for first_suffix, second_suffix in _EXPORTED_PAIRS:
        questions = [name.removesuffix(first_suffix) for name in names if name.endswith(first_suffix)]
        if any(question + second_suffix in names for question in questions):
            return True
    return False


def cell_text(value: Any) -> str:
    """Return a workbook's value as a spreadsheet would save it in CSV, but with dates in ISO 8601 format."""
    if type(value) is float:
        if value.is_integer() and abs(value) < 10**_SPREADSHEET_DIGITS:
            return str(int(value))
        return f"{value:.{_SPREADSHEET_DIGITS}g}"
    if type(value) is bool:
        return str(value).upper()
    if isinstance(value, date | time):
        return value.isoformat()
    return str(value)


def normalised_line_breaks(text: str) -> str:
    """Convert CRLF and CR line breaks to LF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")
