"""The Jinja environments in which `templates.py` runs a task's templates and expressions.

Both are sandboxed, so a task can neither change a row nor reach Python's internals. Tasks normally run in
`ByValueEnvironment`. Its base class, `TextEnvironment`, is used directly to rebuild the prompts of releases up to 0.3.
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

# A template may call these functions. A column with the same name shadows the function.
HELPERS: dict[str, Any] = {
    "dict": dict,
    "enumerate": enumerate,
    "zip": zip,
    "range": safe_range,
    "namespace": Namespace,
}
# These str methods take a width, so one call could build a huge string.
_PADDING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")


class DataText(str):
    """Marks text that was printed by `{{ ... }}`, as opposed to the template's own literal text."""

    def __str__(self) -> str:
        return self  # Jinja calls str() on what it prints, which would otherwise return a plain str.


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_json_stand_in)


def _json_stand_in(value: Any) -> str | None:
    """Convert a value that JSON cannot encode. NULL, which represents an empty cell, becomes null."""
    return None if value is NULL else str(value)


def _as_printed(value: Any) -> DataText:
    """Return what `{{ value }}` prints: JSON for a list or a dict, "" for None, and otherwise `str(value)`."""
    if isinstance(value, bytes):
        raise TypeError("it holds bytes, which are not text")
    if isinstance(value, dict | list):
        return DataText(_as_json(value))
    return DataText("" if value is None else value)


class TextEnvironment(ImmutableSandboxedEnvironment):
    """Treats a string cell as a string, even if it looks like a number or a list."""

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_as_printed, optimized=False)
        self.tests["none"] = lambda value: value is None or value is NULL
        self.filters["tojson"] = _as_json  # Jinja's own filter would escape characters for HTML.
        self.globals.clear()  # Otherwise a column called `range`, for example, would be taken for Jinja's global.

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up `obj.attribute`. A dict key like `items` or `values` wins over the dict method of that name."""
        if type(obj) is dict and attribute in obj:
            return or_null(obj[attribute])
        return or_null(super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return or_null(super().getitem(obj, argument))


class ByValueEnvironment(TextEnvironment):
    """Treats cells like "12" and "[1, 2]" as numbers and lists, and limits a template's steps and output size."""

    def __init__(self) -> None:
        super().__init__()
        filters.install(self)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Look up `obj[argument]`. The list may be a string like "[1, 2]", and the index a string like "0"."""
        if type(argument) is int:
            obj = as_list(obj)
        elif isinstance(argument, str) and argument.isdecimal():
            is_missing_key = type(obj) is dict and argument not in obj  # The dict may have integer keys instead.
            if isinstance(obj, list | tuple) or is_missing_key:
                argument = int(argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function on a template's behalf, and charge the call to the row's budget of steps."""
        num_steps = limits.STEPS_OF_A_MACRO if isinstance(function, Macro) else 1
        budget = context.parent[filters.BUDGET]
        budget.take_steps(num_steps)
        if function is safe_range:
            args = tuple(int(bound) if isinstance(bound, str) else bound for bound in args)
        elif getattr(function, "__name__", None) in _PADDING_METHODS and args:
            width = args[0]
            limits.check_size(width)
        return super().call(context, function, *args, **kwargs)
