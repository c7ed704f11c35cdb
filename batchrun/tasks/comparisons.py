"""Evaluates the comparisons and conditions of a task's templates on the cells of a table. `filters.py` calls it.

In a CSV file every cell is a string, so Python would find "9" > "10". Here cells are parsed and compared as numbers or
dates. A cell's `Readings` are its two possible values: "1,500" is 1500 or 1.5, depending on the decimal mark. CellError
is raised if the result depends on which is meant. In its message, COLUMN is later replaced by the column's name.

A `notation` says how a file writes its numbers. A "code" is a string of digits with a leading zero, like "007", and a
"gap mark" is a placeholder for a missing value, like "NaN".
"""

import operator
import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

from jinja2 import Undefined

from batchrun.core import values
from batchrun.manifests.record import Notation
from batchrun.tasks.cells import (
    ANSWERS,
    MAX_QUOTED_CHARACTERS,
    CellError,
    Readings,
    currency_of,
    is_code,
    is_missing_value_mark,
    readings_of,
)
from batchrun.tasks.null import NULL, is_blank

ORDERINGS = {"lt": operator.lt, "lteq": operator.le, "gt": operator.gt, "gteq": operator.ge}
_PYTHON_OPERATORS = ORDERINGS | {"eq": operator.eq, "ne": operator.ne}
# This allows up to 15 digits, so that different numbers never round to the same float.
_SHORT_NUMBER = re.compile(r"-?[0-9]{1,9}(\.[0-9]{1,6})?")
_STARTS_WITH_YEAR = re.compile(r"\d{4}(-|$)")
# These words are ambiguous as a condition: they may mean false, or be true like any other non-empty string.
_AMBIGUOUS_CONDITIONS = frozenset(("no", "n", "off", "nan", "null"))
_MAX_AMBIGUOUS_CHARACTERS = 7  # This leaves room for spaces around those words. Longer strings skip the lookup.
_NUMBER_TYPES = (int, float)


def compare(name: str, left: Any, right: Any, has_literal: bool, notation: Notation) -> bool:
    """Apply the comparison that Jinja's parser calls `name`, such as "eq", "lteq" or "notin".

    `has_literal` says that one side is a constant in the template, and not a cell.
    """
    # These two fast paths cover the commonest conditions, which run for every row.
    if type(left) is str and name in _PYTHON_OPERATORS:
        # Like lang == "en": a test of equality with a string that is not a number, date, time or boolean.
        if type(right) is str and name not in ORDERINGS and readings_of(right, notation) is None:
            return _PYTHON_OPERATORS[name](left, right)
        # Like amount > 100. This excludes files delimited by semicolons, where "1.500" may mean 1500.
        if type(right) in _NUMBER_TYPES and notation is not Notation.SEMICOLONS and _SHORT_NUMBER.fullmatch(left):
            return _PYTHON_OPERATORS[name](float(left), right)
    if name == "eq":
        return _equal(left, right, has_literal, notation)
    if name == "ne":
        return not _equal(left, right, has_literal, notation)
    if name == "in":
        return _contains(right, left, has_literal, notation)
    if name == "notin":
        return not _contains(right, left, has_literal, notation)
    return _in_order(ORDERINGS[name], left, right, has_literal, notation)


def is_true(value: Any, notation: Notation, is_shown: bool = False) -> bool:
    """Return whether a value is true as a condition. Unlike in Python, the strings "0" and "false" are false.

    `is_shown` says that the condition guards text which prints the same cell, as in {% if note %}{{ note }}{% endif %}.
    Such a condition only asks whether there is something to print, so cells like "no" and "000" are then true.
    """
    if not isinstance(value, str):
        return bool(value)
    readings = readings_of(value, notation)
    if readings and readings.is_number:
        is_printed_code = is_shown and is_code(value)
        if not is_printed_code:
            return bool(readings.any)
    if not is_shown and len(value) <= _MAX_AMBIGUOUS_CHARACTERS and value.strip().lower() in _AMBIGUOUS_CONDITIONS:
        raise CellError(value, 'may mean false, or be a text like any other; write COLUMN == "yes", or COLUMN != ""')
    return bool(value)


def as_list(value: Any) -> Any:
    """Parse a cell that holds a list in JSON or Python syntax. Return any other value unchanged."""
    parsed = values.parsed_list(value)
    return parsed if type(parsed) is list else value


def ambiguity(cell: Any, readings: Readings) -> CellError:
    """Return the error for a cell whose two readings give different results."""
    if not readings.is_number:
        return CellError(cell, 'may have the day or the month first; write COLUMN|date("%d/%m/%Y"), or "%m/%d/%Y"')
    either = f"may be {readings.first.normalize():f} or {readings.second.normalize():f}"
    if "%" in cell:
        return CellError(cell, f'{either}; write COLUMN|replace("%", "")|float')
    return CellError(cell, f'{either}; name the decimal mark, as in COLUMN|number(",") or COLUMN|number(".")')


def not_a_number(cell: Any) -> CellError:
    """Return the error for a text where a number is needed."""
    return CellError(cell, "is not a number; fix or empty the cell, or test first that COLUMN is number")


def _equal(left: Any, right: Any, has_literal: bool, notation: Notation) -> bool:
    """Return whether two values are equal, either as they are or once parsed as numbers, dates or booleans."""
    if left == right:
        return True
    are_texts = isinstance(left, str) and isinstance(right, str)
    if type(left) is bool or type(right) is bool:
        left = _yes_no_to_bool(left)
        right = _yes_no_to_bool(right)
    right_readings = readings_of(right, notation)
    left_readings = readings_of(left, notation) if right_readings else None
    if not left_readings or not right_readings:
        return False
    if not _are_same_kind(left_readings, right_readings):
        return False
    has_number = Decimal in (type(left_readings.any), type(right_readings.any))
    # A quoted literal like "1.0" must match exactly, and so must a code: "007" does not equal "7".
    if are_texts and has_number and (has_literal or is_code(left) or is_code(right)):
        return False
    return _under_both_conventions(operator.eq, left, right, left_readings, right_readings)


def _yes_no_to_bool(value: Any) -> Any:
    """Convert a word like "yes" or "off" to a boolean. Return any other value unchanged."""
    return ANSWERS.get(value.strip().lower(), value) if isinstance(value, str) else value


def _contains(container: Any, item: Any, has_literal: bool, notation: Notation) -> bool:
    """Return `item in container`, where members are compared by value."""
    if isinstance(container, str):
        return _text_contains(container, item, has_literal, notation)
    if item in container:
        return True
    # There is no exact match, but a number or a date may be written differently, like "1.0" in [1, 2].
    if not isinstance(container, list | tuple | dict | range) or not readings_of(item, notation):
        return False
    return any(_equal(member, item, has_literal, notation) for member in container)


def _text_contains(text: str, item: Any, has_literal: bool, notation: Notation) -> bool:
    """Return `item in text`. This tests membership if the text holds a list, and otherwise looks for a substring."""
    members = as_list(text)
    if members is text:  # The text does not hold a list.
        return item is not NULL and item in text
    is_member = _contains(members, item, has_literal, notation)
    if not is_member and isinstance(item, str) and item in text:
        remedy = "write COLUMN|list to look among its items, or COLUMN.count(...) to search its text"
        raise CellError(text, f"has {item[:MAX_QUOTED_CHARACTERS]!r} only as a part of an item; {remedy}")
    return is_member


def _in_order(order: Callable[[Any, Any], bool], left: Any, right: Any, has_literal: bool, notation: Notation) -> bool:
    """Apply an ordering like `<` to the parsed values. Raise CellError where alphabetical order would mislead."""
    if type(left) in _NUMBER_TYPES and type(right) in _NUMBER_TYPES:
        return order(left, right)
    if is_blank(left) or is_blank(right):
        # An empty cell is neither more nor less than anything, except in a comparison of texts like name > "".
        return has_literal and isinstance(left, str) and isinstance(right, str) and order(left, right)
    left_readings = readings_of(left, notation)
    right_readings = readings_of(right, notation)
    if left_readings and right_readings and _are_same_kind(left_readings, right_readings):
        return _under_both_conventions(order, left, right, left_readings, right_readings)

    # From here on, the sides are not both numbers, both dates or both times.
    texts = [side for side in (left, right) if isinstance(side, str)]
    if not texts or isinstance(left, Undefined) or isinstance(right, Undefined):
        return order(left, right)  # For a missing column, this raises Jinja's usual error.
    known_readings = [readings for readings in (left_readings, right_readings) if readings]
    has_no_dates = all(readings.is_number for readings in known_readings)  # This is also true if neither side parses.
    if len(texts) == 2 and not any(map(is_missing_value_mark, texts)):
        # Alphabetical order is right for two ordinary strings, and for ISO dates even if partial, like "2024-03". It is
        # also used if one side is a quoted literal and neither is a date or a time, as in name < "5".
        are_iso_dates = all(map(_STARTS_WITH_YEAR.match, texts))
        if not known_readings or are_iso_dates or (has_literal and has_no_dates):
            return order(left, right)

    unreadable_texts = [text for text in texts if is_missing_value_mark(text) or not readings_of(text, notation)]
    cell = unreadable_texts[0] if unreadable_texts else texts[0]
    if has_no_dates:
        raise not_a_number(cell)
    raise CellError(cell, 'cannot be compared as a date; write dates like 2024-12-31, or use COLUMN|date("%d/%m/%Y")')


def _are_same_kind(left: Readings, right: Readings) -> bool:
    """Return whether both are numbers, both are dates, or both are times of day."""
    if left.is_number or right.is_number:
        return left.is_number and right.is_number
    return isinstance(left.any, datetime) == isinstance(right.any, datetime)


def _under_both_conventions(
    test: Callable[[Any, Any], bool], left: Any, right: Any, left_readings: Readings, right_readings: Readings
) -> bool:
    """Apply the test to both first readings, then to both second readings. Raise CellError if the results differ.

    Two cells are taken to follow the same convention, such as a decimal comma, unless no convention fits both.
    """
    left_currency = currency_of(left)
    if left_currency and currency_of(right) not in (None, left_currency):
        raise CellError(left, f"is in another currency than {right!r}; convert one of them")
    pairs = [pair for pair in zip(left_readings, right_readings, strict=True) if None not in pair]
    if not pairs:
        pairs = [(left_readings.any, right_readings.any)]
    results = {test(*_align_time_zones(*pair)) for pair in pairs}
    if len(results) == 1:
        return results.pop()
    if left_readings.is_ambiguous:
        raise ambiguity(left, left_readings)
    raise ambiguity(right, right_readings)


def _align_time_zones(left: Any, right: Any) -> tuple[Any, Any]:
    """Make two datetimes comparable if only one has a time zone, by assuming that the other is in the same zone."""
    if isinstance(left, datetime) and (left.tzinfo is None) != (right.tzinfo is None):
        return left.replace(tzinfo=None), right.replace(tzinfo=None)
    return left, right
