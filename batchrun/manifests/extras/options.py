"""Fills in a request's `choices` from options that are in separate columns, or in a list under another name."""

import re
from collections.abc import Iterable
from typing import Any

from batchrun.core import values
from batchrun.manifests.extras.record import IN_A_TASK, RecordInProgress
from batchrun.manifests.record import folded

# Datasets use these names for a field that holds all the options.
OPTION_LISTS = ("options", "answer_choices", "answer_options", "endings")
# A column's name like b, option_2 or ending0. Its marker is the letter or the digit at the end.
_OPTION_COLUMN = re.compile(
    r"(?P<prefix>|op|opt|option|choice|answer|ending|sol|solution)[ _-]?(?P<marker>[a-j]|[0-9])"
)
_UNAMBIGUOUS_PREFIXES = ("op", "opt", "option", "choice", "ending")  # Columns with these prefixes can only be options.
_FIRST_MARKERS = ("a", "0", "1")  # A series of option columns must start with one of these markers.
_MIN_LOWER_CASE_OPTIONS = 4  # Two or three columns named a, b and c may be the operands of an arithmetic problem.
# What comes before an option in a text: the start of a line or a marker like b), and then perhaps a bullet.
_BEFORE_LISTED_OPTION = r"(^|\n|\b[A-Ja-j0-9][.):\]])[\s*-]*"


def option_columns(names: Iterable[str]) -> list[str]:
    """Return the longest series of names like A, B and C, or option_1 and option_2, in order."""
    series_by_prefix: dict[str, dict[str, str]] = {}  # For example, {"option": {"1": "Option_1", "2": "Option_2"}}.
    for name in names:
        match = _OPTION_COLUMN.fullmatch(folded(name))
        if match:
            series = series_by_prefix.setdefault(match["prefix"], {})
            series[match["marker"]] = name
    candidates = [series for series in series_by_prefix.values() if len(series) > 1 and min(series) in _FIRST_MARKERS]
    longest = max(candidates, key=len, default={})
    return [longest[marker] for marker in sorted(longest)]


def are_clearly_options(names: list[str]) -> bool:
    """Return whether these columns can only be options.

    Some names are ambiguous: a and b may be operands, and answer_1 and answer_2 may be gold answers.
    """
    first = _OPTION_COLUMN.fullmatch(folded(names[0]))
    assert first is not None  # The names come from `option_columns`.
    is_lettered = first["marker"] == "a"
    if first["prefix"] == "":
        return is_lettered and (names[0].isupper() or len(names) >= _MIN_LOWER_CASE_OPTIONS)
    if first["prefix"] == "answer":
        return is_lettered
    return first["prefix"] in _UNAMBIGUOUS_PREFIXES


def are_listed_in(options: Iterable[Any], text: str) -> bool:
    """Return whether the text already lists every option, at the start of a line or after a marker like (b)."""
    for option in options:
        pattern = _BEFORE_LISTED_OPTION + re.escape(str(option).strip())
        if not re.search(pattern, text):
            return False
    return True


def as_expression(names: list[str]) -> str:
    """Return an expression for a task file that lists these columns, such as `[A, B, row['option 3']]`."""
    listed = ", ".join(name if name.isidentifier() else f"row[{name!r}]" for name in names)
    return f"[{listed}]"


def use_option_list(record: RecordInProgress, name: str) -> None:
    """Use the list in the field `name` as the choices, unless the request has choices or its text lists them."""
    options = values.parsed_list(record.metadata[name])  # A CSV cell may hold the list as text.
    if "choices" in record.fields or not record.text:
        return
    if type(options) not in (list, dict) or len(options) < 2:
        return
    texts = options.values() if type(options) is dict else options
    if not are_listed_in(texts, record.text):
        _set_choices(record, options, source=f"'{name}'", expression=name)


def use_option_columns(record: RecordInProgress, names: list[str]) -> None:
    """Use the columns `names` as the choices, unless the request has choices or its text lists them.

    Some of the columns may be empty in this record. If it is unclear whether they are options, and a question does not
    contain all their values, refuse the run.
    """
    if "choices" in record.fields or not record.text:
        return
    options = [_none_if_empty(record.metadata.get(name)) for name in names]
    filled = [option for option in options if option is not None]
    if not filled or are_listed_in(filled, record.text):
        return
    source = f"the columns {', '.join(names)}"
    expression = as_expression(names)
    if are_clearly_options(names):
        _set_choices(record, options, source=source, expression=expression)
    elif "question" in record.fields and not all(str(option) in record.text for option in filled):
        raise record.refusal(f"{source} may be options, which the model would not see", _remedy(expression))


def _none_if_empty(cell: Any) -> Any:
    is_nan = cell != cell  # pandas writes NaN for a missing value.
    return None if is_nan or cell == "" else cell


def _set_choices(record: RecordInProgress, options: Any, source: str, expression: str) -> None:
    """Set the request's choices, or refuse the run if it is not a question or has a JSON schema or a regex.

    `source` and `expression` are used only in the error message.
    """
    is_constrained = any(name in record.fields or name in record.defaults for name in ("json_schema", "regex"))
    if is_constrained or "question" not in record.fields:
        raise record.refusal(f"the model would not see the options in {source}", _remedy(expression))
    record.fields["choices"] = options


def _remedy(expression: str) -> str:
    return f'give choices_from: "{expression}" in {IN_A_TASK}'
