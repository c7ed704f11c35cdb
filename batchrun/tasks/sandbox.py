"""The Jinja environments in which `templates` runs a task's templates and expressions.

Both are sandboxed, so a task can neither change a row nor reach Python's internals. `ByValueEnvironment` is the usual
one. `TextEnvironment` is its base, and is used alone to rebuild the prompts of releases up to 0.3.
"""

import json
from typing import Any

from jinja2 import StrictUndefined
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

from batchrun.tasks import filters, limits
from batchrun.tasks.comparisons import as_list
from batchrun.tasks.null import NULL, or_null

# The functions that a template may call. A column of the same name hides one.
HELPERS: dict[str, Any] = {
    "dict": dict,
    "enumerate": enumerate,
    "zip": zip,
    "range": safe_range,
    "namespace": Namespace,
}
_PADDING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")


class DataText(str):
    """Text that an expression put into a template, as opposed to the template's own wording."""

    def __str__(self) -> str:
        return self  # Jinja calls str() on what it prints, which would lose the class.


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_json_stand_in)


def _json_stand_in(value: Any) -> str | None:
    return None if value is NULL else str(value)


def _as_printed(value: Any) -> DataText:
    """Return what `{{ value }}` prints: JSON for a list or an object, and nothing for a null."""
    if isinstance(value, bytes):
        raise TypeError("it holds bytes, which are not text")
    if isinstance(value, dict | list):
        return DataText(_as_json(value))
    return DataText("" if value is None else value)


class TextEnvironment(ImmutableSandboxedEnvironment):
    """Treats a cell's text as text, even if it spells a number or a list."""

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_as_printed, optimized=False)
        self.tests["none"] = lambda value: value is None or value is NULL
        self.filters["tojson"] = _as_json  # Jinja's own filter would escape characters for HTML.
        self.globals.clear()  # So that a column may be called `range`.

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up `obj.attribute`. A field called `items` or `values` is the user's, and not a method."""
        if type(obj) is dict and attribute in obj:
            return or_null(obj[attribute])
        return or_null(super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return or_null(super().getitem(obj, argument))


class ByValueEnvironment(TextEnvironment):
    """Takes a cell for the number or the list that it spells, and keeps a template within the limits."""

    def __init__(self) -> None:
        super().__init__()
        filters.install(self)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Look up `obj[argument]`, where a cell may spell the list, or the index."""
        if type(argument) is int:
            obj = as_list(obj)
        elif isinstance(argument, str) and argument.isdecimal():
            takes_number = isinstance(obj, list | tuple) or (type(obj) is dict and argument not in obj)
            if takes_number:
                argument = int(argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function for a template, and count that against its budget."""
        num_steps = limits.STEPS_OF_A_MACRO if isinstance(function, Macro) else 1
        budget = context.parent[filters.BUDGET]
        budget.take_steps(num_steps)
        if function is safe_range:
            args = tuple(int(bound) if isinstance(bound, str) else bound for bound in args)
        elif getattr(function, "__name__", None) in _PADDING_METHODS and args:
            width = args[0]
            limits.check_size(width)
        return super().call(context, function, *args, **kwargs)
