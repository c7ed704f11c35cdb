"""Parses the text of a table cell as a number, a date, a time or a boolean.

A task's templates compare and compute with these values. Some strings have two possible values, called "readings":
1,500 is 1500 or 1.5, and 03/04/2024 is in March or in April. Both are kept, so that a caller can raise CellError where
the choice would matter. A `Notation` is what the file's format implies, such as a possible decimal comma in a CSV file
that is delimited by semicolons.
"""

import re
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from batchrun.manifests.record import Notation

MAX_QUOTED_CHARACTERS = 60  # An error message quotes at most this many characters of a cell.
_MAX_VALUE_CHARACTERS = 64  # A longer cell is never parsed, and stays a string.
# This matches a currency symbol, or a currency code that is not part of a longer word.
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
# This maps the typographic signs and thousands separators that spreadsheets write to their ASCII equivalents.
_NORMALISE_PUNCTUATION = str.maketrans(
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
# This cheap test rules out most strings, which avoids trying each slow strptime format on them.
_LOOKS_LIKE_DATE = re.compile(
    r"\d[-/.]\d+[-/.]\d"  # 31/12/2024
    r"|\d:\d\d"  # 9:30
    r"|[A-Za-z]{3}.*\d\d$"  # Dec 31, 2024
    r"|\d ?[AaPp][Mm]$"  # 9 PM
)
# A time like 9:30, 09:30:15 or 9:30 PM, either alone or after a date.
_TIME_AT_END = re.compile(r"(?:^|,? |T)(\d{1,2}:\d\d(?::\d\d)?(?: ?[AaPp][Mm])?)$")

# Formats for strptime. A date in one of the first two groups has only one reading.
_UNAMBIGUOUS_DATES = ("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y")
_MONTH_NAME_FIRST = ("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y")
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y")
_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p")

# A spreadsheet saves booleans in its user's language.
_BOOLEAN_WORDS = dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True)
_BOOLEAN_WORDS |= dict.fromkeys(("false", "falsch", "faux", "falso"), False)
# These words count as booleans only when they are compared with one, since they may be ordinary text.
ANSWERS = {"yes": True, "y": True, "t": True, "on": True, "no": False, "n": False, "f": False, "off": False}
# A "gap mark" is a placeholder that programs write for a missing value.
GAP_MARKS = frozenset(("nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "-"))


class Readings(NamedTuple):
    """The two possible values of a cell. They are equal if the cell is unambiguous.

    | Cell       | `first`              | `second`            |
    | 1,500      | 1500 (decimal point) | 1.5 (decimal comma) |
    | 03/04/2024 | 4 March              | 3 April             |
    | 50%        | 50                   | 0.5                 |

    A reading is None if the cell is not valid under that convention. For example, 31/12/2024 has no `first`.
    """

    first: Any
    second: Any

    @property
    def any(self) -> Any:
        """The first reading if it is valid, and otherwise the second."""
        return self.second if self.first is None else self.first

    @property
    def is_ambiguous(self) -> bool:
        """Whether both readings are valid, and they differ."""
        return self.first is not None and self.second is not None and self.first != self.second

    @property
    def is_number(self) -> bool:
        """Whether the value is a number. As in Python, a boolean counts as one."""
        return isinstance(self.any, Decimal | bool)


class CellError(Exception):
    """A cell is invalid or ambiguous for the operation that a template applies to it.

    In the message, `problem` follows the cell's text, and the word COLUMN in it is replaced by the column's name.
    """

    def __init__(self, cell: Any, problem: str) -> None:
        super().__init__(problem)
        self.cell = cell
        self.problem = problem


def readings_of(value: Any, notation: Notation) -> Readings | None:
    """Return the readings of a string or a typed value, or None if it is not a number, date, time or boolean."""
    if isinstance(value, str):
        if len(value) > _MAX_VALUE_CHARACTERS:
            return None
        return _readings_of_text(value.strip(), notation)
    if isinstance(value, bool | datetime):
        return Readings(value, value)
    if isinstance(value, int | float | Decimal):
        # Going through repr turns 0.1 into Decimal("0.1"), rather than into the float's exact binary value.
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return Readings(number, number)
    if isinstance(value, date):
        midnight = datetime(value.year, value.month, value.day)
        return Readings(midnight, midnight)
    return None


def is_missing_value_mark(value: Any) -> bool:
    """Return whether the value is a placeholder for a missing value, like "NaN" or "n/a"."""
    return isinstance(value, str) and len(value) <= _MAX_VALUE_CHARACTERS and value.strip().lower() in GAP_MARKS


def is_code(value: Any) -> bool:
    """Return whether the value is a string of digits with a leading zero, like "007", which suggests an identifier."""
    return isinstance(value, str) and len(value) > 1 and value.startswith("0") and value.isdecimal()


def currency_of(value: Any) -> str | None:
    """Return the first currency symbol or code in a string, or None if it has none."""
    sign = _CURRENCY.search(value) if isinstance(value, str) else None
    return sign[0] if sign else None


@lru_cache(maxsize=4096)
def _readings_of_text(text: str, notation: Notation) -> Readings | None:
    if text.isdecimal():
        return Readings(Decimal(text), Decimal(text))
    word = text.lower()
    if word in _BOOLEAN_WORDS:
        return Readings(_BOOLEAN_WORDS[word], _BOOLEAN_WORDS[word])
    if word in ("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"):
        return Readings(Decimal(word), Decimal(word))
    if not any(map(str.isdecimal, text)):
        return None
    return _number(text, notation) or _date_or_time(text)


def _number(text: str, notation: Notation) -> Readings | None:
    """Parse a number with a decimal point and with a decimal comma. For "50%" the readings are 50 and 0.5 instead."""
    # These currencies use a decimal point, so the comma in "$1,500" separates thousands. A file that is delimited by
    # semicolons overrides this below.
    comma_separates_thousands = text.lstrip("-(").startswith(("$", "£", "¥", "₹"))
    text = text.translate(_NORMALISE_PUNCTUATION)
    text = _CURRENCY.sub("", text, count=1).strip()
    if text.startswith("(") and text.endswith(")"):  # In accounting, (100) means -100.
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
    may_have_decimal_comma = notation is Notation.SEMICOLONS or ("," in text and not comma_separates_thousands)
    if with_point is not None and not may_have_decimal_comma:
        return Readings(with_point, with_point)
    return Readings(with_point, with_comma)


def _with_decimal_point(text: str) -> Decimal | None:
    """Parse a number whose decimal mark is a point. Return None if the text is not such a number."""
    if not _POINT_NUMBER.fullmatch(text):
        return None
    return Decimal(text.replace(",", "").replace(" ", ""))


def _date_or_time(text: str) -> Readings | None:
    """Parse a date into datetime readings, or a time of day into time readings. Return None for any other text."""
    if _ISO_DATE.match(text):
        try:
            moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
            return Readings(moment, moment)
        except ValueError:
            pass  # The date may be followed by a time that is not ISO, like 9:30 AM. That is handled below.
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
    unambiguous_day = _parsed(text, _UNAMBIGUOUS_DATES + _MONTH_NAME_FIRST)
    month_first = unambiguous_day or _parsed(text, _MONTH_FIRST)
    day_first = unambiguous_day or _parsed(text, _DAY_FIRST)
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
