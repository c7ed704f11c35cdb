"""NULL, the value that an empty cell has in a task's Jinja templates. Python's None would print as "None"."""

from typing import Any

from jinja2 import ChainableUndefined


class _Null(ChainableUndefined):
    """An empty cell. Filters treat it as an empty string, not as "None", and <, <=, > and >= are always false."""

    def __eq__(self, other: object) -> bool:
        return other is None or other is self or other == ""

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _always_false(self, other: object) -> bool:
        return False

    __hash__ = ChainableUndefined.__hash__  # Defining __eq__ would otherwise make the class unhashable.
    __lt__ = __le__ = __gt__ = __ge__ = _always_false  # type: ignore[assignment]


# The argument is the error message that Jinja raises if a template does arithmetic with NULL.
NULL = _Null("a cell that it computes with is empty")


def or_null(value: Any) -> Any:
    """Convert None and NaN (which pandas uses for a missing value) to NULL. Return any other value unchanged."""
    is_nan = type(value) is float and value != value  # Only NaN differs from itself.
    return NULL if value is None or is_nan else value


def is_blank(value: Any) -> bool:
    """Return whether the value is an empty cell: NULL, None, NaN, or a string with nothing but whitespace."""
    return or_null(value) is NULL or (isinstance(value, str) and not value.strip())
