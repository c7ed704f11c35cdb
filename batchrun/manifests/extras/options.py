"""A question's options, in columns of their own or in a list under another name."""

import re
from collections.abc import Iterable
from typing import Any

from batchrun.core import values
from batchrun.manifests.extras.record import IN_A_TASK, Draft
from batchrun.manifests.record import folded

OPTION_LISTS = ("options", "answer_choices", "answer_options", "endings")
_OPTION_COLUMN = re.compile(r"(|op|opt|option|choice|answer|ending|sol|solution)[ _-]?([a-j]|[0-9])")
_CLEAR_PREFIXES = ("op", "opt", "option", "choice", "ending")


def option_columns(names: Iterable[str]) -> list[str]:
    """Return the names like A, B and C, or option_1 and option_2, in order."""
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _OPTION_COLUMN.fullmatch(folded(name)):
            groups.setdefault(match[1], {})[match[2]] = name
    runs = (group for group in groups.values() if len(group) > 1 and min(group) in "a01")
    return [name for _, name in sorted(max(runs, key=len, default={}).items())]


def are_clearly_options(names: list[str]) -> bool:
    """Return whether these option columns can be nothing else. a and b may be operands, and answer_1 a gold value."""
    matches = [match for name in names if (match := _OPTION_COLUMN.fullmatch(folded(name)))]
    prefix = matches[0][1]
    is_lettered = matches[0][2] == "a"
    if prefix == "":
        return is_lettered and (names[0].isupper() or len(names) >= 4)
    return prefix in _CLEAR_PREFIXES or (prefix == "answer" and is_lettered)


def are_listed_in(options: Iterable[Any], text: str) -> bool:
    """Return whether the text shows these options itself, each on a line of its own or after a marker like (b)."""
    patterns = (rf"(^|\n|\b[A-Ja-j0-9][.):\]])[\s*-]*{re.escape(str(option).strip())}" for option in options)
    return all(re.search(pattern, text) for pattern in patterns)


def as_expression(names: list[str]) -> str:
    """Return a task's expression for the list of these columns."""
    listed = ", ".join(name if name.isidentifier() else f"row[{name!r}]" for name in names)
    return f"[{listed}]"


def use_option_list(draft: Draft, name: str) -> None:
    """Make the list of this name the choices."""
    options = values.parsed_list(draft.metadata[name])
    if "choices" in draft.fields or not draft.text or type(options) not in (list, dict) or len(options) < 2:
        return
    texts = options.values() if type(options) is dict else options
    if not are_listed_in(texts, draft.text):
        _use(draft, options, f"'{name}'", name)


def use_option_columns(draft: Draft, names: list[str]) -> None:
    """Make these columns the choices. `names` has those that are empty in this record too."""
    options = [draft.metadata.get(name) for name in names]
    options = [None if option != option or option == "" else option for option in options]
    filled = [option for option in options if option is not None]
    if "choices" in draft.fields or not draft.text or not filled or are_listed_in(filled, draft.text):
        return
    described = f"the columns {', '.join(names)}"
    if are_clearly_options(names):
        _use(draft, options, described, as_expression(names))
    elif "question" in draft.fields and not all(str(option) in draft.text for option in filled):
        raise draft.refusal(f"{described} may be options, which the model would not see", _remedy(as_expression(names)))


def _use(draft: Draft, options: Any, described: str, expression: str) -> None:
    is_constrained = any(name in draft.fields or name in draft.defaults for name in ("json_schema", "regex"))
    if is_constrained or "question" not in draft.fields:
        raise draft.refusal(f"the model would not see the options in {described}", _remedy(expression))
    draft.fields["choices"] = options


def _remedy(expression: str) -> str:
    return f'give choices_from: "{expression}" in {IN_A_TASK}'
