"""The Jinja filters and tests of a task's templates. `sandbox` installs them.

Most replace Jinja's own of the same name, so that a cell counts as the number, date or list that its text spells. Those
whose Jinja names start with an underscore are not for users: `rewrite` puts them in place of operators and loops.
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
from batchrun.tasks.cells import CellError, is_gap_mark, readings_of
from batchrun.tasks.null import NULL, is_blank

# The keys under which Jinja's context holds the file's Notation and the row's Budget. Since they have a space, no
# template can name them.
NOTATION = "the notation"
BUDGET = "the budget"

# Each comparison, with the names of the Jinja tests that stand for it.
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
        "min": partial(_extreme, "min"),
        "max": partial(_extreme, "max"),
    }
    filters |= {name: partial(_of_number, function) for name, function in _NUMBER_FILTERS.items()}
    filters |= {name: partial(_of_list, name) for name in _LIST_FILTERS}
    filters |= {name: partial(_with_bounded_width, name) for name in ("center", "indent", "batch", "slice")}
    tests: dict[str, Callable[..., Any]] = {
        "number": _is_number,
        "true": partial(_is_truth_value, True),
        "false": partial(_is_truth_value, False),
    }
    tests |= {name: partial(_of_number, function) for name, function in _NUMBER_TESTS.items()}
    for comparison, names in _COMPARING_TESTS.items():
        tests |= {name: partial(_test_comparison, comparison) for name in names}
    environment.filters |= {name: pass_context(function) for name, function in filters.items()}
    environment.tests |= {name: pass_context(function) for name, function in tests.items()}


def _notation(context: Context) -> Notation:
    return context.parent[NOTATION]


def _jinjas_own(context: Context, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Call Jinja's own filter of this name. Some are marked to take a context or the environment before the value."""
    function = FILTERS[name]
    requested = getattr(function, "jinja_pass_arg", None)
    if requested is None:
        return function(value, *args, **kwargs)
    first_arguments = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}
    return function(first_arguments[requested.name], value, *args, **kwargs)


def _compare(context: Context, left: Any, name: str, right: Any, has_literal: bool) -> bool:
    return comparisons.compare(name, left, right, has_literal, _notation(context))


def _test_comparison(name: str, context: Context, value: Any, other: Any) -> bool:
    return comparisons.compare(name, value, other, has_literal=True, notation=_notation(context))


def _is_truth_value(wanted: bool, context: Context, value: Any) -> bool:
    """Run the test `is true` or `is false`, which a cell passes if it spells that value."""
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
    """Return what a for loop goes through, having counted its turns against the budget."""
    budget = context.parent[BUDGET]
    return budget.enter_loop(comparisons.as_list(items), depth)


def _counted(context: Context, value: Any) -> Any:
    """Return the value, having counted its characters against the budget."""
    budget = context.parent[BUDGET]
    return budget.count_text(value)


def _of_number(function: Callable[..., Any], context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply one of Jinja's filters or tests to the number that a cell spells. An empty cell stays empty."""
    if is_blank(value):
        return NULL
    return function(arithmetic.as_number(value, _notation(context)), *args, **kwargs)


def _of_list(name: str, context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply one of Jinja's filters to the list that a cell spells."""
    return _jinjas_own(context, name, comparisons.as_list(value), *args, **kwargs)


def _with_bounded_width(name: str, context: Context, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply one of Jinja's filters that pad to a width, unless that is over the limit."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, int):
            limits.check_size(argument)
    return _jinjas_own(context, name, value, *args, **kwargs)


def _number(context: Context, value: Any, decimal_mark: str | None = None) -> Any:
    """Return the number that a cell spells with this decimal mark. An empty cell stays empty."""
    if decimal_mark not in (None, ".", ","):
        raise ValueError('the decimal mark must be "." or ","')
    if decimal_mark is None or not isinstance(value, str) or is_blank(value):
        return arithmetic.as_number(value, _notation(context))
    # This notation always gives both readings: the first with a decimal point, and the second with a decimal comma.
    readings = readings_of(value, Notation.SEMICOLONS)
    if readings is None or not readings.is_number or "%" in value:
        return arithmetic.as_number(value, Notation.SEMICOLONS)
    number = readings.first if decimal_mark == "." else readings.second
    if number is None:
        raise CellError(value, f"is not a number with the decimal mark {decimal_mark!r}; fix the cell")
    return number if type(number) is bool else arithmetic.plain_number(number)


def _date(context: Context, value: Any, form: str) -> Any:
    """Return the date that a cell spells in the strptime format `form`. An empty cell stays empty."""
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
        return _jinjas_own(context, "int", value, fallback, base)
    return _converted(int, value, default, _notation(context))


def _converted(kind: type, value: Any, default: Any, notation: Notation) -> Any:
    """Convert a cell to `kind`, which is int or float.

    Jinja would silently give 0 for a cell that is no number. Here that is an error, unless there is a default.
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
    """Return the function that gives an item's attribute, or without one the item itself."""
    return make_attrgetter(context.environment, attribute)


def _sum(context: Context, items: Any, attribute: str | int | None = None, start: Any = 0) -> Any:
    """Add the cells. As in a spreadsheet, empty ones are passed over."""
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
    """Sort by value if all the cells have one, and else as Jinja does. Empty cells come last."""
    items = list(comparisons.as_list(items))
    if "," in str(attribute):  # Several attributes.
        return _jinjas_own(context, "sort", items, reverse, case_sensitive, attribute)
    get = _getter(context, attribute)
    filled = [item for item in items if not is_blank(get(item))]
    blanks = [item for item in items if is_blank(get(item))]
    key = _key_by_value(context, filled, get)
    if key is None:
        return _jinjas_own(context, "sort", filled, reverse, case_sensitive, attribute) + blanks
    return sorted(filled, key=key, reverse=reverse) + blanks


def _extreme(name: str, context: Context, items: Any, case_sensitive: bool = False, attribute: Any = None) -> Any:
    """Return the least or the greatest of the cells that are not empty."""
    get = _getter(context, attribute)
    filled = [item for item in comparisons.as_list(items) if not is_blank(get(item))]
    if not filled:
        return NULL
    key = _key_by_value(context, filled, get)
    if key is None:
        return _jinjas_own(context, name, filled, case_sensitive, attribute)
    return min(filled, key=key) if name == "min" else max(filled, key=key)


def _key_by_value(context: Context, items: list[Any], get: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
    """Return a sort key, or None if these are ordinary texts. Comparing a number with NaN raises CellError."""
    notation = _notation(context)
    cells = [cell for cell in map(get, items) if not is_gap_mark(cell)]
    if not cells or not all(readings_of(cell, notation) for cell in cells):
        return None

    def order(left: Any, right: Any) -> int:
        is_less = comparisons.compare("lt", get(left), get(right), has_literal=False, notation=notation)
        is_more = comparisons.compare("gt", get(left), get(right), has_literal=False, notation=notation)
        return int(is_more) - int(is_less)  # -1, 0 or 1, as cmp_to_key wants.

    return cmp_to_key(order)
