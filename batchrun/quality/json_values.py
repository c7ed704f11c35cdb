"""Compares a reply that is JSON with a gold object or array, value by value."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from batchrun.core.values import parsed_list

Place = tuple[str | int, ...]  # The keys and indices that lead to a value.

_FENCED = re.compile(r"```[a-zA-Z]*\s*(.*?)```", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")
_ABSENT = object()


def structure_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """Return the object or array that a value is, or that its text holds, also inside a code fence."""
    if isinstance(value, str):
        fenced = _FENCED.search(value)
        value = parsed_list(fenced[1] if fenced else value)
    return value if isinstance(value, dict | list) else None


def match_of_values(reply: Any, gold: Any) -> tuple[bool, float]:
    """Return whether all values are equal, and the F1 over the values by their places."""
    given = dict(_leaves(reply, ()))
    wanted = dict(_leaves(gold, ()))
    num_equal = sum(_is_equal(given.get(place, _ABSENT), value) for place, value in wanted.items())
    return num_equal == len(given) == len(wanted), 2 * num_equal / (len(given) + len(wanted))


def _leaves(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """A null member is an absent one, since Parquet gives each object in a column the keys of all the others."""
    members: dict[Any, Any] = {}
    if isinstance(value, dict):
        members = {str(key): member for key, member in value.items() if member is not None}
        value = {}
    elif isinstance(value, list | tuple):
        members = dict(enumerate(value))
        value = []
    if not members:
        yield place, value
    for key, member in members.items():
        yield from _leaves(member, (*place, key))


def _is_equal(given: Any, gold: Any) -> bool:
    """Gold that was put together from a CSV file's cells is all text, so its text may stand for a number."""
    if not isinstance(gold, str):
        return isinstance(given, bool) == isinstance(gold, bool) and given == gold
    if isinstance(given, str | bool):
        return _folded(str(given)) == _folded(gold)
    number = _PLAIN_NUMBER.fullmatch(gold)
    return number is not None and given == (float(gold) if number[2] else int(gold))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
