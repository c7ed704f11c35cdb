"""The Jinja filters and tests of a task's templates. `sandbox.py` installs them.

Most replace Jinja's built-ins of the same name, so that a table cell such as "12" or "[1, 2]" is treated as the number,
date or list that it represents. Filters registered under a name with a leading underscore are internal: `rewrite.py`
inserts calls to them in place of operators, conditions and loops. NULL is the value of an empty cell.
"""

from collections.abc import Callable, Iterable
from datetime import date, datetime, time
from functools import cmp_to_key, partial
from typing import Any

from jinja2 import Environment, Undefined, pass_context
from jinja2.filters import FILTERS, make_attrgetter
from jinja2.runtime import Context
from jinja2.tests import TESTS

from batchrun.manifests.record import Notation
from batchrun.tasks import arithmetic, comparisons, limits
from batchrun.tasks.cells import CellError, is_missing_value_mark, readings_of
from batchrun.tasks.null import NULL, is_blank

# Jinja's context holds the file's `Notation` (how it writes numbers) and the row's `Budget` (its resource usage) under
# these keys. They contain a space, so that no template can refer to them as variables.
NOTATION = "the notation"
BUDGET = "the budget"

# This maps each comparison, as Jinja's parser names it, to the Jinja tests that perform it.
_COMPARING_TESTS = {
    "eq": ("==", "eq", "equalto"),
    "ne": ("!=", "ne"),
    "lt": ("<", "lt", "lessthan"),
    "lteq": ("<=", "le"),
    "gt": (">", "gt", "greaterthan"),
    "gteq": (">=", "ge"),
    "in": ("in",),
}
_LIST_FILTERS = ("list", "join", "first", "last", "length", "count", "unique", "map", "select", "reject")
_NUMBER_FILTERS: dict[str, Any] = {name: FILTERS[name] for name in ("abs", "round")}
_NUMBER_TESTS: dict[str, Any] = {name: TESTS[name] for name in ("odd", "even", "divisibleby")}
_NO_DEFAULT = object()


def install(environment: Environment) -> None:
    """Give the environment our filters and tests, in place of Jinja's of the same names."""
    filters: dict[str, Callable[..., Any]] = {
        "_compare": _compare,
        "_calculate": _calculate,
        "_is_true": _is_true,
        "_loop": _loop,
        "_counted": _counted,
        "number": _number,
        "date": _date,
        "int": _int,
        "float": _float,
        "sum": _sum,
        "sort": _sort,
        "min": partial(_min_or_max, "min"),
        "max": partial(_min_or_max, "max"),
    }
    filters |= {name: partial(_apply_to_number, function) for name, function in _NUMBER_FILTERS.items()}
    filters |= {name: partial(_apply_to_list, name) for name in _LIST_FILTERS}
    filters |= {name: partial(_with_bounded_width, name) for name in ("center", "indent", "batch", "slice")}
    tests: dict[str, Callable[..., Any]] = {
        "number": _is_number,
        "true": partial(_is_truth_value, True),
        "false": partial(_is_truth_value, False),
    }
    tests |= {name: partial(_apply_to_number, function) for name, function in _NUMBER_TESTS.items()}
    for comparison, names in _COMPARING_TESTS.items():
        tests |= {name: partial(_test_comparison, comparison) for name in names}
    # `pass_context` makes Jinja pass its context first. It follows any argument that `partial` has bound above.
    environment.filters |= {name: pass_context(function) for name, function in filters.items()}
    environment.tests |= {name: pass_context(function) for name, function in tests.items()}


def _notation(context: Context) -> Notation:
    return context.parent[NOTATION]


def _call_builtin(context: Context, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Call Jinja's built-in filter of this name. Some of them expect a context or the environment before the value."""
    function = FILTERS[name]
    requested = getattr(function, "jinja_pass_arg", None)
    if requested is None:
        return function(value, *args, **kwargs)
    first_arguments = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}
    return function(first_arguments[requested.name], value, *args, **kwargs)


def _compare(context: Context, left: Any, name: str, right: Any, has_literal: bool) -> bool:
    return comparisons.compare(name, left, right, has_literal, _notation(context))


def _test_comparison(name: str, context: Context, value: Any, other: Any) -> bool:
    # Whether `other` is a literal is not known here, so assume that it is, as in select("eq", "a").
    return comparisons.compare(name, value, other, has_literal=True, notation=_notation(context))


def _is_truth_value(wanted: bool, context: Context, value: Any) -> bool:
    """Implement the tests `is true` and `is false`. A string like "true" or "yes" counts as the boolean it names."""
    if isinstance(value, str):
        return _test_comparison("eq", context, value, wanted)
    return value is wanted


def _calculate(context: Context, left: Any, symbol: str, right: Any, left_is_text: bool, right_is_text: bool) -> Any:
    return arithmetic.calculate(symbol, left, right, left_is_text, right_is_text, _notation(context))


def _is_true(context: Context, value: Any, is_shown: bool) -> bool:
    return comparisons.is_true(value, _notation(context), is_shown)


def _is_number(context: Context, value: Any) -> bool:
    return arithmetic.is_number(value, _notation(context))


def _loop(context: Context, items: Any, depth: int) -> Iterable[Any]:
    """Return the items of a `for` loop, after charging its iterations to the budget. `depth` is its nesting level."""
    budget = context.parent[BUDGET]
    return budget.enter_loop(comparisons.as_list(items), depth)


def _counted(context: Context, value: Any) -> Any:
    """Charge a string's length to the budget, and return the value unchanged."""
    budget = context.parent[BUDGET]
    return budget.count_text(value)


def _apply_to_number(function: Callable[..., Any], context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Parse a cell as a number, and apply a built-in filter or test to it. An empty cell stays empty."""
    if is_blank(value):
        return NULL
    return function(arithmetic.as_number(value, _notation(context)), *args, **kwargs)


def _apply_to_list(name: str, context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a built-in filter to a cell, which is first parsed as a list if it holds one."""
    return _call_builtin(context, name, comparisons.as_list(value), *args, **kwargs)


def _with_bounded_width(name: str, context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a built-in filter that takes a width or a count, after checking that against the size limit."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, int):
            limits.check_size(argument)
    return _call_builtin(context, name, value, *args, **kwargs)


def _number(context: Context, value: Any, decimal_mark: str | None = None) -> Any:
    """Parse a cell as a number, with the given decimal mark if there is one. An empty cell stays empty."""
    if decimal_mark not in (None, ".", ","):
        raise ValueError('the decimal mark must be "." or ","')
    if decimal_mark is None or not isinstance(value, str) or is_blank(value):
        return arithmetic.as_number(value, _notation(context))
    # Whatever the file's notation, SEMICOLONS gives both values: `first` with a decimal point, `second` with a comma.
    readings = readings_of(value, Notation.SEMICOLONS)
    if readings is None or not readings.is_number or "%" in value:
        # The decimal mark does not apply to a non-number or a percentage, so leave those to `as_number` and its errors.
        return arithmetic.as_number(value, Notation.SEMICOLONS)
    number = readings.first if decimal_mark == "." else readings.second
    if number is None:
        raise CellError(value, f"is not a number with the decimal mark {decimal_mark!r}; fix the cell")
    return number if type(number) is bool else arithmetic.plain_number(number)


def _date(context: Context, value: Any, form: str) -> Any:
    """Parse a cell as a date in the strptime format `form`. An empty cell stays empty."""
    if is_blank(value):
        return NULL
    if isinstance(value, date):
        return value
    try:
        moment = datetime.strptime(str(value).strip(), form)
    except ValueError as error:
        raise CellError(value, f"is not a date like {form}; fix the cell, or the format") from error
    is_midnight = moment.timetz() == time()
    return moment.date() if is_midnight else moment


def _float(context: Context, value: Any, default: Any = _NO_DEFAULT) -> Any:
    return _converted(float, value, default, _notation(context))


def _int(context: Context, value: Any, default: Any = _NO_DEFAULT, base: int = 10) -> Any:
    if base != 10:
        fallback = 0 if default is _NO_DEFAULT else default
        return _call_builtin(context, "int", value, fallback, base)
    return _converted(int, value, default, _notation(context))


def _converted(kind: type, value: Any, default: Any, notation: Notation) -> Any:
    """Convert a cell to `kind`, which is int or float.

    Jinja would silently give 0 for a cell that is not a number. Here that is an error, unless there is a default.
    """
    if isinstance(value, Undefined) and value is not NULL:
        return kind(value)  # This raises Jinja's error for a missing column.
    if default is not _NO_DEFAULT and not arithmetic.is_number(value, notation):
        return default
    if is_blank(value):
        return NULL
    if isinstance(value, str) and not arithmetic.is_number(value, notation):
        raise CellError(value, f"is not a number; fix or empty the cell, or give a default, like |{kind.__name__}(0)")
    return kind(arithmetic.as_number(value, notation))


def _getter(context: Context, attribute: str | int | None) -> Callable[[Any], Any]:
    """Return a function that gets an item's attribute, or the item itself if `attribute` is None."""
    return make_attrgetter(context.environment, attribute)


def _sum(context: Context, items: Any, attribute: str | int | None = None, start: Any = 0) -> Any:
    """Add up the cells. As in a spreadsheet, empty cells are skipped."""
    total = start
    for value in map(_getter(context, attribute), comparisons.as_list(items)):
        if not is_blank(value):
            total = arithmetic.calculate(
                "+", total, value, left_is_text=False, right_is_text=False, notation=_notation(context)
            )
    return total


def _sort(
    context: Context, items: Any, reverse: bool = False, case_sensitive: bool = False, attribute: Any = None
) -> list[Any]:
    """Sort by parsed value if all cells are numbers or dates, and otherwise as Jinja does. Empty cells come last."""
    items = list(comparisons.as_list(items))
    if "," in str(attribute):  # Sorting by several attributes, like "age,name", is left to Jinja.
        return _call_builtin(context, "sort", items, reverse, case_sensitive, attribute)
    get = _getter(context, attribute)
    filled = [item for item in items if not is_blank(get(item))]
    blanks = [item for item in items if is_blank(get(item))]
    key = _key_by_value(context, filled, get)
    if key is None:
        return _call_builtin(context, "sort", filled, reverse, case_sensitive, attribute) + blanks
    return sorted(filled, key=key, reverse=reverse) + blanks


def _min_or_max(name: str, context: Context, items: Any, case_sensitive: bool = False, attribute: Any = None) -> Any:
    """Return the least or the greatest of the cells that are not empty."""
    get = _getter(context, attribute)
    filled = [item for item in comparisons.as_list(items) if not is_blank(get(item))]
    if not filled:
        return NULL
    key = _key_by_value(context, filled, get)
    if key is None:
        return _call_builtin(context, name, filled, case_sensitive, attribute)
    return min(filled, key=key) if name == "min" else max(filled, key=key)


def _key_by_value(context: Context, items: list[Any], get: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """Return a sort key that compares the items' parsed values, or None if some cell is an ordinary string.

    Placeholders like "NaN" are ignored in that decision. Comparing one with a number then raises CellError.
    """
    notation = _notation(context)
    cells = [cell for cell in map(get, items) if not is_missing_value_mark(cell)]
    if not cells or not all(readings_of(cell, notation) for cell in cells):
        return None

    def order(left: Any, right: Any) -> int:
        is_less = comparisons.compare("lt", get(left), get(right), has_literal=False, notation=notation)
        is_more = comparisons.compare("gt", get(left), get(right), has_literal=False, notation=notation)
        return int(is_more) - int(is_less)  # -1, 0 or 1, as cmp_to_key wants.

    return cmp_to_key(order)
