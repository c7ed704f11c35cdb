"""The text of a spreadsheet's cells, and the apostrophe that keeps a spreadsheet from running a cell of CSV."""

import re
from collections.abc import Collection
from datetime import date, time
from typing import Any

# With the full-width forms, which some spreadsheets accept too.
_FORMULA_START = r"(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])"
# Text that has apostrophes before such a start gets one more, so that reading can always take one off.
_NEEDS_GUARD = re.compile(f"'*{_FORMULA_START}")
_GUARDED = re.compile(f"'+{_FORMULA_START}")
_SIGNED_NUMBER = re.compile(r" *[-+][$€£¥]?(?:[0-9]+(?:[.,][0-9]+)*\.?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)? ?[%$€£¥]? *")
# Each export has one of these pairs of columns, after a question's name.
_EXPORTED_PAIRS = (
    ("_label", "_confidence"),
    ("_labels", "_confidence"),
    ("_text", "_truncated"),
    ("_texts", "_truncated"),
    ("request_hash", "fingerprint"),
)


def guarded(text: str) -> str:
    """Return the text as a CSV export has it: with an apostrophe first, if a spreadsheet would run it."""
    if _NEEDS_GUARD.match(text) and text != "-" and not _SIGNED_NUMBER.fullmatch(text):
        return f"'{text}"
    return text


def unguarded(cell: str) -> str:
    """Return the text that a cell of a CSV export was made from."""
    return cell[1:] if _GUARDED.match(cell) else cell


def is_export_header(names: Collection[str]) -> bool:
    """Tell whether these columns are an export's. Unlike its quoting, they outlast a spreadsheet or pandas."""
    for first, second in _EXPORTED_PAIRS:
        questions = [name.removesuffix(first) for name in names if name.endswith(first)]
        if any(question + second in names for question in questions):
            return True
    return False


def cell_text(value: Any) -> str:
    """Return a workbook's value as a spreadsheet would save it in CSV, but with dates in ISO's form."""
    if type(value) is float:
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.15g}"
    if type(value) is bool:
        return str(value).upper()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def normalised_line_breaks(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
