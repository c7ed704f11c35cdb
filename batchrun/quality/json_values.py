"""Compares a model's JSON reply with the gold (known correct) object or array, leaf by leaf, for `matching.py`."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchrun.core.values import parsed_list

_JsonPath = tuple[str | int, ...]  # The keys and indices that lead to a value.

_CODE_FENCE = re.compile(r"```[a-zA-Z]*\s*(?P<content>.*?)```", re.DOTALL)
# A number without leading zeros, since "007" may be a code rather than 7. The length limit keeps `int` from failing.
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(?P<fraction>\.[0-9]+)?")
_ABSENT = object()  # Stands for a path that the reply lacks. None would not do, since a leaf can be null.


class Match(NamedTuple):
    """How well a reply matches a gold value."""

    is_exact: bool
    f1: float


def structure_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """Return the value as a dict or list, or None. A string is parsed, from inside its code fence if it has one."""
    if isinstance(value, str):
        fence = _CODE_FENCE.search(value)
        value = parsed_list(fence["content"] if fence else value)
    return value if isinstance(value, dict | list) else None


def match_of_values(reply: Any, gold: Any) -> Match:
    """Return whether all leaves match, and their F1 score. Two leaves match if their paths and values are equal."""
    reply_leaves = dict(_leaves(reply, path=()))
    gold_leaves = dict(_leaves(gold, path=()))
    num_equal = sum(_is_equal(reply_leaves.get(path, _ABSENT), value) for path, value in gold_leaves.items())
    is_exact = num_equal == len(reply_leaves) == len(gold_leaves)
    num_leaves = len(reply_leaves) + len(gold_leaves)
    return Match(is_exact, f1=2 * num_equal / num_leaves)


def _leaves(value: Any, path: _JsonPath) -> Iterator[tuple[_JsonPath, Any]]:
    """Yield each plain value and each empty container inside a value, with its path.

    Null members of an object are skipped, since Parquet gives each object in a column the keys of all the others.
    """
    if isinstance(value, dict):
        members = {str(key): member for key, member in value.items() if member is not None}
        if not members:
            yield path, {}
        for key, member in members.items():
            yield from _leaves(member, (*path, key))
    elif isinstance(value, list | tuple):
        if not value:
            yield path, []
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _is_equal(reply: Any, gold: Any) -> bool:
    """Compare two leaves. Gold built from CSV cells has only strings, so the gold "3" also equals the number 3."""
    if not isinstance(gold, str):
        if isinstance(reply, bool) != isinstance(gold, bool):  # In Python, True == 1.
            return False
        return reply == gold
    if isinstance(reply, str | bool):
        return _folded(str(reply)) == _folded(gold)
    number = _PLAIN_NUMBER.fullmatch(gold)
    if number is None:
        return False
    gold_number = float(gold) if number["fraction"] else int(gold)
    return reply == gold_number


def _folded(text: str) -> str:
    """Normalise a text's case, spacing and Unicode composition, for comparison."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
