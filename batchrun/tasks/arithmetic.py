"""Runs the arithmetic operators of a task's templates on the cells of a table.

In a CSV file every cell is a string, so Python would evaluate "2" + "3" as "23". Here cells that look like numbers are
added as numbers, while other strings are still concatenated or repeated. `filters.py` calls this module.

A `notation` says how a file writes its numbers. A cell's "readings" are its possible values: "1,500" is 1500 or 1.5.
"""

import operator
from decimal import Decimal
from typing import Any

from batchrun.manifests.record import Notation
from batchrun.tasks import limits
from batchrun.tasks.cells import CellError, is_code, is_missing_value_mark, readings_of
from batchrun.tasks.comparisons import ambiguity, not_a_number
from batchrun.tasks.null import NULL, is_blank

# A string up to this length that contains a digit is assumed to be a quantity like "12 kg", rather than prose.
_MAX_QUANTITY_CHARACTERS = 20
OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}


def is_number(value: Any, notation: Notation) -> bool:
    """Return whether the value is a number, or a string that parses as one."""
    readings = readings_of(value, notation)
    return readings is not None and readings.is_number


def as_number(value: Any, notation: Notation) -> Any:
    """Parse a string as a number, or raise CellError. A blank string gives NULL, and other types pass through."""
    if not isinstance(value, str):
        return value
    if is_blank(value):
        return NULL
    readings = readings_of(value, notation)
    if readings is None or not readings.is_number:
        raise not_a_number(value)
    if readings.is_ambiguous:
        raise ambiguity(value, readings)
    return plain_number(Decimal(readings.any))


def plain_number(number: Decimal) -> int | float:
    """Return an int for a number that was written without a fraction, and else a float."""
    return int(number) if number.as_tuple().exponent == 0 else float(number)


def calculate(symbol: str, left: Any, right: Any, left_is_text: bool, right_is_text: bool, notation: Notation) -> Any:
    """Return `left symbol right`, where the symbol is a key of OPERATORS.

    `left_is_text` and `right_is_text` are true for an operand that the template explicitly makes a string, such as a
    quoted literal or `x|string`. So "2" + x gives "23" if the cell x is "3".
    """
    if symbol == "+" and _should_concatenate(left, right, has_text=left_is_text or right_is_text, notation=notation):
        joined = left + right
        if isinstance(joined, list | tuple):
            limits.check_size(len(joined))
        return joined
    if symbol == "%" and isinstance(left, str):
        is_format_string = left_is_text or not is_number(left, notation)
        if is_format_string:
            return left % right  # This is string formatting, as in "%.2f" % price.

    # A string times an integer is repeated, as in "-" * 3. Every other operand has to be a number.
    repeats_left = False
    repeats_right = False
    if symbol == "*":
        repeats_left = left_is_text or (type(right) is int and _is_prose(left, notation))
        repeats_right = right_is_text or (type(left) is int and _is_prose(right, notation))
    has_string_operand = isinstance(left, str) or isinstance(right, str)
    if not repeats_left:
        left = as_number(left, notation)
    if not repeats_right:
        right = as_number(right, notation)
    if symbol == "*":
        limits.check_product(left, right)
    if symbol == "**":
        limits.check_power(left, right)
    if has_string_operand and symbol in ("+", "-", "*"):
        return _calculate_in_decimal(symbol, left, right)
    return OPERATORS[symbol](left, right)


def _is_prose(value: Any, notation: Notation) -> bool:
    """Return whether multiplying this cell by an integer should repeat it.

    Cells like "NaN" and "12 kg" are not repeated, because they are more likely malformed numbers.
    """
    if not isinstance(value, str) or is_missing_value_mark(value) or is_number(value, notation):
        return False
    return len(value) > _MAX_QUANTITY_CHARACTERS or not any(map(str.isdecimal, value))


def _should_concatenate(left: Any, right: Any, has_text: bool, notation: Notation) -> bool:
    """Return whether + should concatenate rather than add. `has_text` says that an operand is explicitly a string."""
    if has_text or isinstance(left, list | tuple):
        return True
    if not isinstance(left, str) or not isinstance(right, str):
        return False
    numbers = [side for side in (left, right) if is_number(side, notation)]
    if len(numbers) < 2:
        # "3" + "NaN" was meant as a sum, and must fail as one.
        is_number_and_missing_value = bool(numbers) and (is_missing_value_mark(left) or is_missing_value_mark(right))
        return not is_number_and_missing_value
    # Both look like numbers. They may still be meant as strings, if they are quoted in a JSON file or if one has
    # leading zeros, like 007.
    if notation is Notation.JSON or is_code(left) or is_code(right):
        remedy = "write a ~ b to join them, or a|number + b|number to add them"
        raise CellError(left, f"and {right!r} may be texts or numbers; {remedy}")
    return False


def _calculate_in_decimal(symbol: str, left: Any, right: Any) -> Any:
    """Compute in decimal, so that cells of 0.1 and 0.2 come to 0.3."""
    are_numbers = all(type(side) in (int, float, Decimal) for side in (left, right))
    are_integers = type(left) is int and type(right) is int
    operation = OPERATORS[symbol]
    if are_integers or not are_numbers:
        return operation(left, right)
    exact_result = operation(Decimal(str(left)), Decimal(str(right)))
    return float(exact_result)
