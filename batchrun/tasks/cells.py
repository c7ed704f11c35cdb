"""Reads the text of a cell as the number, date, time or truth value that it spells.

A task's templates compare and compute with these values. A text may have two readings: 1,500 is 1500 or 1.5, and
03/04/2024 is in March or in April. Both are kept, so that a caller can raise CellError where the choice would matter.
"""

import re
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from batchrun.manifests.record import Notation

MAX_QUOTED_CHARACTERS = 60  # Of a cell in an error's message.
_MAX_VALUE_CHARACTERS = 64  # A longer cell is only ever a text.
# A currency's sign, or its code as a word of its own.
_CURRENCY = re.compile(r"[$€£¥₹]|(?<![A-Za-z])(?:USD|EUR|GBP|CHF)(?![A-Za-z])")
# A number with a decimal point, whose digits may be grouped by commas or spaces, in threes or as in India.
_POINT_NUMBER = re.compile(
    r"[-+]?"
    r"(\d+"  # The whole part is like 1234567,
    r"|[1-9]\d{0,2}([, ]\d{2,3})*[, ]\d{3}"  # or like 1,234,567 or 12,34,567,
    r"|(?=\.\d))"  # or is left out, as in .5.
    r"(\.\d*)?"  # The fraction.
    r"([eE][-+]?\d{1,3})?"  # The exponent.
)
_SWAP_POINT_AND_COMMA = str.maketrans(".,", ",.")
# Spreadsheets write these for a minus sign, as full-width marks, and between thousands.
_PLAIN_SIGNS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{FULLWIDTH HYPHEN-MINUS}": "-",
        "\N{FULLWIDTH FULL STOP}": ".",
        "\N{FULLWIDTH COMMA}": ",",
        "\N{NO-BREAK SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "\N{THIN SPACE}": " ",
        "'": " ",
        "\N{RIGHT SINGLE QUOTATION MARK}": " ",
    }
)

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# A quick test, which spares most texts the slow attempts with each format.
_LOOKS_LIKE_DATE = re.compile(
    r"\d[-/.]\d+[-/.]\d"  # 31/12/2024
    r"|\d:\d\d"  # 9:30
    r"|[A-Za-z]{3}.*\d\d$"  # Dec 31, 2024
    r"|\d ?[AaPp][Mm]$"  # 9 PM
)
# A time like 9:30, 09:30:15 or 9:30 PM, either alone or after a date.
_TIME_AT_END = re.compile(r"(?:^|,? |T)(\d{1,2}:\d\d(?::\d\d)?(?: ?[AaPp][Mm])?)$")

# Formats for strptime. A date in one of the first two groups has only one reading.
_CLEAR_DATES = ("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y")
_MONTH_NAME_FIRST = ("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y")
_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p")

# A spreadsheet saves truth values in its user's language.
_TRUTHS = dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True)
_TRUTHS |= dict.fromkeys(("false", "falsch", "faux", "falso"), False)
# These count as truth values only when they are compared with one, since they may be ordinary texts.
ANSWERS = {"yes": True, "y": True, "t": True, "on": True, "no": False, "n": False, "f": False, "off": False}
# What programs write for a missing value.
GAP_MARKS = frozenset(("nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "-"))


class Readings(NamedTuple):
    """A value under two conventions: a decimal point or comma, the month or the day first, percent or fraction.

    A reading is None where the text is not valid under that convention.
    """

    first: Any
    second: Any

    @property
    def any(self) -> Any:
        """One of the valid readings."""
        return self.second if self.first is None else self.first

    @property
    def is_ambiguous(self) -> bool:
        """Whether both readings are valid, and they differ."""
        return self.first is not None and self.second is not None and self.first != self.second

    @property
    def is_number(self) -> bool:
        """Whether it is a number. As in Python, a truth value is one."""
        return isinstance(self.any, Decimal | bool)


class CellError(Exception):
    """A cell has no single value for what a task does with it.

    In the message, `problem` follows the cell's text, and the word COLUMN in it is replaced by the column's name.
    """

    def __init__(self, cell: Any, problem: str) -> None:
        super().__init__(problem)
        self.cell = cell
        self.problem = problem


def readings_of(value: Any, notation: Notation) -> Readings | None:
    """Return the readings of a text or a typed value, or None if it is no number, date, time or truth value."""
    if isinstance(value, str):
        if len(value) > _MAX_VALUE_CHARACTERS:
            return None
        return _readings_of_text(value.strip(), notation)
    if isinstance(value, bool | datetime):
        return Readings(value, value)
    if isinstance(value, int | float | Decimal):
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return Readings(number, number)
    if isinstance(value, date):
        midnight = datetime(value.year, value.month, value.day)
        return Readings(midnight, midnight)
    return None


def is_gap_mark(value: Any) -> bool:
    """Return whether it is a text like NaN, which some programs write for a missing value."""
    return isinstance(value, str) and len(value) <= _MAX_VALUE_CHARACTERS and value.strip().lower() in GAP_MARKS


def is_code(value: Any) -> bool:
    """Return whether it is digits with zeros in front, like 007, which a number would lose."""
    return isinstance(value, str) and len(value) > 1 and value.startswith("0") and value.isdecimal()


def currency_of(value: Any) -> str | None:
    """Return the currency sign that a text has beside its number."""
    sign = _CURRENCY.search(value) if isinstance(value, str) else None
    return sign[0] if sign else None


@lru_cache(maxsize=4096)
def _readings_of_text(text: str, notation: Notation) -> Readings | None:
    if text.isdecimal():
        return Readings(Decimal(text), Decimal(text))
    word = text.lower()
    if word in _TRUTHS:
        return Readings(_TRUTHS[word], _TRUTHS[word])
    if word in ("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"):
        return Readings(Decimal(word), Decimal(word))
    if not any(map(str.isdecimal, text)):
        return None
    return _number(text, notation) or _date_or_time(text)


def _number(text: str, notation: Notation) -> Readings | None:
    """Return a number's readings with a decimal point and with a decimal comma, or as percent and as a fraction."""
    # Where these signs stand in front, and cells are not between semicolons, a comma only groups thousands.
    groups_by_comma = text.lstrip("-(").startswith(("$", "£", "¥", "₹"))
    text = text.translate(_PLAIN_SIGNS)
    text = _CURRENCY.sub("", text, count=1).strip()
    if text.startswith("(") and text.endswith(")"):  # Accountants write a negative amount so.
        text = "-" + text[1:-1].strip()
    if text.endswith("%"):
        percent = _number(text[:-1], notation)
        if percent is None:
            return None
        return Readings(percent.any, percent.any / 100)
    with_point = _with_decimal_point(text)
    with_comma = _with_decimal_point(text.translate(_SWAP_POINT_AND_COMMA))
    if with_point is None and with_comma is None:
        return None
    may_have_decimal_comma = notation is Notation.SEMICOLONS or ("," in text and not groups_by_comma)
    if with_point is not None and not may_have_decimal_comma:
        return Readings(with_point, with_point)
    return Readings(with_point, with_comma)


def _with_decimal_point(text: str) -> Decimal | None:
    """Return the number that the text spells if its decimal mark is a point, or None if it then spells none."""
    if not _POINT_NUMBER.fullmatch(text):
        return None
    return Decimal(text.replace(",", "").replace(" ", ""))


def _date_or_time(text: str) -> Readings | None:
    """Return a date as a datetime, or a time of day as a time."""
    if _ISO_DATE.match(text):
        try:
            moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
            return Readings(moment, moment)
        except ValueError:
            pass  # It may be followed by a time like 9:30 AM.
    if not _LOOKS_LIKE_DATE.search(text):
        return None
    clock = datetime.min  # Only its time of day counts, which is midnight unless the text has one.
    written_clock = _TIME_AT_END.search(text)
    if written_clock:
        parsed_clock = _parsed(written_clock[1].replace(" ", ""), _TIME_FORMATS)
        if parsed_clock is None:
            return None
        clock = parsed_clock
        text = text[: written_clock.start()]
    if not text:
        return Readings(clock.time(), clock.time())
    clear_day = _parsed(text, _CLEAR_DATES + _MONTH_NAME_FIRST)
    month_first = clear_day or _parsed(text, _MONTH_FIRST)
    day_first = clear_day or _parsed(text, _DAY_FIRST)
    if month_first is None and day_first is None:
        return None
    return Readings(_at_time_of(clock, month_first), _at_time_of(clock, day_first))


def _at_time_of(clock: datetime, day: datetime | None) -> datetime | None:
    return None if day is None else datetime.combine(day, clock.time())


def _parsed(text: str, formats: tuple[str, ...]) -> datetime | None:
    """Parse the text with the first of these strptime formats that fits it. Return None if none does."""
    for date_format in formats:
        try:
            return datetime.strptime(text, date_format)
        except ValueError:
            continue
    return None
