"""The text of spreadsheet cells, for the readers of manifests and the writers of exports.

A spreadsheet runs a CSV cell that starts like a formula. Exports guard such a cell with a leading apostrophe, which
is taken off again when an export is read back.
"""

import re
from collections.abc import Collection
from datetime import date, time
from typing import Any

# How a formula starts. This includes the full-width forms of = + - @, which some spreadsheets accept too.
_FORMULA_START = r"(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"
# Text that has apostrophes before such a start gets one more, so that reading can always take one off.
_NEEDS_GUARD = re.compile(f"'*{_FORMULA_START}")
_GUARDED = re.compile(f"'+{_FORMULA_START}")
# A number like -1,200.50, +$5 or -3 %, which starts like a formula but is harmless.
_SIGNED_NUMBER = re.compile(
    r" *[-+][$€£¥]?"  # The sign, and perhaps a currency.
    r"(?:[0-9]+(?:[.,][0-9]+)*\.?|[.,][0-9]+)"  # The digits, with any points and commas.
    r"(?:[eE][-+]?[0-9]+)?"  # An exponent.
    r" ?[%$€£¥]? *"  # A unit.
)
# Each export has one of these pairs of columns, after a question's name.
_EXPORTED_PAIRS = (
    ("_label", "_confidence"),
    ("_labels", "_confidence"),
    ("_text", "_truncated"),
    ("_texts", "_truncated"),
    ("request_hash", "fingerprint"),
)
_SPREADSHEET_DIGITS = 15  # The significant digits that a spreadsheet keeps of a number.


def guarded(text: str) -> str:
    """Return the text as a CSV export has it: with an apostrophe first, if a spreadsheet would run it."""
    if not _NEEDS_GUARD.match(text):
        return text
    is_harmless = text == "-" or _SIGNED_NUMBER.fullmatch(text)
    return text if is_harmless else f"'{text}"


def unguarded(cell: str) -> str:
    """Return the text that a cell of a CSV export was made from."""
    return cell[1:] if _GUARDED.match(cell) else cell


def is_export_header(names: Collection[str]) -> bool:
    """Return whether these columns are an export's. Their names survive when a spreadsheet saves the file again."""
    for first_suffix, second_suffix in _EXPORTED_PAIRS:
        questions = [name.removesuffix(first_suffix) for name in names if name.endswith(first_suffix)]
        if any(question + second_suffix in names for question in questions):
            return True
    return False


def cell_text(value: Any) -> str:
    """Return a workbook's value as a spreadsheet would save it in CSV, but with dates in ISO's form."""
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
    """Return the text with every kind of line break as a line feed."""
    return text.replace("\r\n", "\n").replace("\r", "\n")
