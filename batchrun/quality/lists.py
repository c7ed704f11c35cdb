"""The ways in which a gold value lists options: as tools export them, and as people type them."""

import re
from collections.abc import Callable
from typing import Any

from batchrun.core.values import parsed_list

_SEPARATOR = re.compile(r"([;,|\n])")
_STRONG_SEPARATOR = re.compile(r"([;|\n])")
_BRACKETED = re.compile(r"\s*[\[{(](.*)[\]})]\s*", re.DOTALL)
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def items_of(value: Any) -> list[Any] | None:
    """Return the items of a list, of an object that wraps one, or of an object with a flag for each option.

    Label Studio writes {"choices": [...]}, and BIG-bench {"Tin": 1, "Wood": 0}. A plain value gives None.
    """
    value = parsed_list(value)
    if isinstance(value, dict):
        members = {key: member for key, member in value.items() if member is not None}
        if "choices" in members:
            value = [members["choices"]]
        elif len(members) == 1 and not isinstance(next(iter(members.values())), bool):
            value = list(members.values())
        elif flags_of(list(members.values())) is not None:
            return [key for key, member in members.items() if _FLAGS[str(member).lower()]]
    if not isinstance(value, list):
        return None
    items = []
    for item in value:
        inner = items_of(item) if isinstance(item, dict | list) else None
        items += [item] if inner is None else inner
    return items


def flags_of(value: Any) -> list[bool] | None:
    """Return the truth values of a list like [0, 1, 0]."""
    items = parsed_list(value)
    if isinstance(items, str):
        bracketed = _BRACKETED.fullmatch(items)
        items = bracketed[1].split() if bracketed else None  # NumPy writes no commas.
    if not isinstance(items, list):
        return None
    spellings = [str(item).lower() for item in items]
    if not all(spelling in _FLAGS for spelling in spellings):
        return None
    return [_FLAGS[spelling] for spelling in spellings]


def split_into_options(text: str, read: Callable[[str], int | None], choices: list[str]) -> set[int] | None:
    """Return the options that a text lists, unless it splits into them in no way, or in more than one.

    An option may itself hold a separator, like "Bus, tram or metro" among a form's ticked boxes.
    """
    most_pieces = 1 + max(len(_SEPARATOR.findall(option)) for option in choices)
    found: set[frozenset[int]] = set()
    if _STRONG_SEPARATOR.search(text):  # Whoever parts options with semicolons does not also use commas.
        found = _splits(_STRONG_SEPARATOR.split(text), read, most_pieces)
    if not found:
        found = _splits(_SEPARATOR.split(text), read, most_pieces)
    bracketed = _BRACKETED.fullmatch(text)
    if not found and bracketed:
        found = _splits(_SEPARATOR.split(re.sub("[\"']", "", bracketed[1])), read, most_pieces)
    return set(found.pop()) if len(found) == 1 else None


def _splits(parts: list[str], read: Callable[[str], int | None], most_pieces: int) -> set[frozenset[int]]:
    """Return up to two sets of options that the pieces can make. `parts` has pieces and separators in turn."""
    num_pieces = (len(parts) + 1) // 2
    up_to: list[set[frozenset[int]]] = [{frozenset()}]  # The splits of the first so many pieces.
    for end in range(1, num_pieces + 1):
        splits = set() if parts[2 * end - 2].strip() else set(up_to[end - 1])
        for start in range(max(end - most_pieces, 0), end):
            run = "".join(parts[2 * start : 2 * end - 1]).strip()
            option = read(run) if run and up_to[start] else None
            if option is not None:
                splits |= {earlier | {option} for earlier in up_to[start]}
        up_to.append(set(list(splits)[:2]))
    return up_to[-1]
