"""Parses the forms in which a gold value lists several options: as tools export them, and as people type them.

A gold value is a row's known right answer. `readings.py` then decides which option each item names.
"""

import re
from collections.abc import Callable
from typing import Any

from batchrun.core.values import parsed_list

# The capturing groups make `split` keep the separators.
_SEPARATOR = re.compile(r"([;,|\n])")
_SEPARATOR_BUT_COMMA = re.compile(r"([;|\n])")
_BRACKETED = re.compile(r"\s*[\[{(](?P<content>.*)[\]})]\s*", re.DOTALL)
_FLAG_OF_SPELLING = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_MAX_SPLITS_KEPT = 2  # Two different ways to split a text already prove that it is ambiguous.

_ReadText = Callable[[str], int | None]  # Returns the option that a text names, if any.


def items_of(value: Any) -> list[Any] | None:
    """Return the items of a list, of an object that wraps one, or of an object with a flag for each option.

    Label Studio writes {"choices": [...]}, and BIG-bench {"Tin": 1, "Wood": 0}. Return None for a plain value.
    """
    value = parsed_list(value)
    if isinstance(value, dict):
        return _items_of_object(value)
    if isinstance(value, list):
        return _flattened(value)
    return None


def _items_of_object(value: dict[Any, Any]) -> list[Any] | None:
    """Return the items that an object wraps, or the keys that it flags as true, or None if it does neither."""
    members = {key: member for key, member in value.items() if member is not None}
    if "choices" in members:
        return _flattened([members["choices"]])
    member_values = list(members.values())
    if len(member_values) == 1 and not isinstance(member_values[0], bool):  # A wrapper like {"answer": [...]}.
        return _flattened(member_values)
    flags = flags_of(member_values)
    if flags is None:
        return None
    return [key for key, is_marked in zip(members, flags, strict=True) if is_marked]


def _flattened(values: list[Any]) -> list[Any]:
    """Return a list with each nested list or object replaced by its items."""
    items = []
    for value in values:
        inner_items = items_of(value) if isinstance(value, dict | list) else None
        if inner_items is None:
            items.append(value)
        else:
            items += inner_items
    return items


def flags_of(value: Any) -> list[bool] | None:
    """Return the truth values of a list like [0, 1, 0], or None if the value is no such list."""
    items = parsed_list(value)
    if isinstance(items, str):
        bracketed = _BRACKETED.fullmatch(items)
        items = bracketed["content"].split() if bracketed else None  # NumPy writes no commas.
    if not isinstance(items, list):
        return None
    spellings = [str(item).lower() for item in items]
    if not all(spelling in _FLAG_OF_SPELLING for spelling in spellings):
        return None
    return [_FLAG_OF_SPELLING[spelling] for spelling in spellings]


def split_into_options(text: str, read: _ReadText, choices: list[str]) -> set[int] | None:
    """Return the options that a text lists, or None unless there is exactly one way to split it into options.

    A plain `split` is not enough, because an option may itself contain a separator, like "Bus, tram or metro". A piece
    is the text between two separators, so that option spans two pieces.
    """
    max_pieces = 1 + max(len(_SEPARATOR.findall(option)) for option in choices)
    splits: set[frozenset[int]] = set()
    if _SEPARATOR_BUT_COMMA.search(text):  # If there are other separators, first assume that commas are just text.
        splits = _splits(_SEPARATOR_BUT_COMMA.split(text), read, max_pieces)
    if not splits:
        splits = _splits(_SEPARATOR.split(text), read, max_pieces)
    bracketed = _BRACKETED.fullmatch(text)
    if not splits and bracketed:
        without_quotes = re.sub("[\"']", "", bracketed["content"])
        splits = _splits(_SEPARATOR.split(without_quotes), read, max_pieces)
    return set(splits.pop()) if len(splits) == 1 else None


def _splits(pieces_and_separators: list[str], read: _ReadText, max_pieces: int) -> set[frozenset[int]]:
    """Return up to two different sets of options that the text can be split into, by dynamic programming.

    `pieces_and_separators` alternates between the two, as in ["Bus", ",", " tram"]. One option spans at most
    `max_pieces` pieces.
    """
    pieces = pieces_and_separators[::2]
    splits_of_prefix: list[set[frozenset[int]]] = [{frozenset()}]  # Item n has the splits of the first n pieces.
    for end, last_piece in enumerate(pieces, 1):
        splits: set[frozenset[int]] = set()
        if not last_piece.strip():  # A blank piece may be skipped.
            splits.update(splits_of_prefix[end - 1])
        for start in range(max(end - max_pieces, 0), end):
            # These are the pieces from `start` up to `end`, with the separators between them.
            span = "".join(pieces_and_separators[2 * start : 2 * end - 1]).strip()
            if not span or not splits_of_prefix[start]:
                continue
            option = read(span)
            if option is not None:
                splits.update(earlier_options | {option} for earlier_options in splits_of_prefix[start])
        splits_of_prefix.append(set(list(splits)[:_MAX_SPLITS_KEPT]))
    return splits_of_prefix[-1]
