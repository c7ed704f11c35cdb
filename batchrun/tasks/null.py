"""NULL, the value that an empty cell has in a task's Jinja templates. Python's None would print as "None"."""

from typing import Any

from jinja2 import ChainableUndefined


class _Null(ChainableUndefined):
    """An empty cell. Unlike None it is no text in any filter, and it is neither more nor less than anything."""

    def __eq__(self, other: object) -> bool:
        return other is None or other is self or other == ""

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _never(self, other: object) -> bool:
        return False

    __hash__ = ChainableUndefined.__hash__
    __lt__ = __le__ = __gt__ = __ge__ = _never  # type: ignore[assignment]


NULL = _Null("a cell that it computes with is empty")  # Jinja's error says this if a template computes with it.


def or_null(value: Any) -> Any:
    """Return NULL for None and for NaN, which is how pandas writes a gap, and any other value as it is."""
    is_nan = type(value) is float and value != value
    return NULL if value is None or is_nan else value


def is_blank(value: Any) -> bool:
    """Return whether the value is an empty cell, in any of the forms that files give one."""
    return or_null(value) is NULL or (isinstance(value, str) and not value.strip())
