"""What a gold value may mean: the option that it names, or the texts that it accepts."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from batchrun.core.values import LETTERS, are_markers, parsed_list, without_markers
from batchrun.quality.lists import flags_of, items_of, split_into_options

_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_PLACEHOLDERS = ("", "?", "-", "na", "n/a", "#n/a", "nan", "<na>", "null", "[]")
_NO_LABELS = ("none", "none of these", "none of the above")


def _loose(text: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(text)).replace("_", " ").casefold().split()).rstrip(".")


def _whole(value: Any) -> int | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if type(value) is not bool and float(value).is_integer():
            return int(float(value))
    return None


def _by_text(value: Any, choices: list[str]) -> int | None:
    if value in choices:
        return choices.index(value)
    bare = without_markers(choices)
    if bare and _loose(value) not in map(_loose, [*bare, *choices]):  # It may be an option's own marker.
        choices, value = [x.removesuffix(y).strip(" ().:") for x, y in zip(choices, bare, strict=True)], str(value)
    loose = list(map(_loose, bare if bare and _loose(value) in map(_loose, bare) else choices))
    truth = _TRUTHS.get(_loose(value), {0: False, 1: True}.get(_whole(value)))  # type: ignore[arg-type]
    spellings = [_loose(value), str(_whole(value)), *(word for word, each in _TRUTHS.items() if each is truth)]
    return next((loose.index(each) for each in spellings if loose.count(each) == 1), None)


def _by_letter(value: Any, choices: list[str]) -> int | None:
    letter = str(value).strip(" ().").upper()
    return LETTERS.index(letter) if len(letter) == 1 and letter in LETTERS[: len(choices)] else None


def _counting_from(first: int) -> Callable[[Any, list[str]], int | None]:
    def index(value: Any, choices: list[str]) -> int | None:
        number = _whole(value)
        return number - first if number is not None and 0 <= number - first < len(choices) else None

    return index


READINGS = {"text": _by_text, "letter": _by_letter, "index": _counting_from(0), "number": _counting_from(1)}
READING_NAMES = {
    "text": "the option's text",
    "letter": "letters",
    "index": "places from 0",
    "number": "places from 1",
    "flags": "a flag for each option",
}
WAYS = tuple(READING_NAMES)


def acceptable_texts(value: Any) -> list[str]:
    """Of a list, of a cell that holds one, or of an answer as SQuAD has it."""
    listed = parsed_list(value)
    if type(listed) is dict and ("text" in listed or "aliases" in listed):
        listed = listed.get("text", listed.get("aliases"))
    elif type(listed) is dict or (type(value) is str and not (type(listed) is list and {*map(type, listed)} == {str})):
        return [value if type(value) is str else json.dumps(value, ensure_ascii=False)]
    texts = [
        str(x["text"] if type(x) is dict and "text" in x else x) for x in (listed if type(listed) is list else [listed])
    ]
    is_cell = type(value) is str  # The answer may itself be a JSON list.
    return [*texts, *[value] * is_cell] or [""]


def starts_with_yes(choices: list[str]) -> bool:
    return _loose(choices[0]) in ("yes", "true")


def options_are_places(choices: list[str]) -> bool:
    """Return True for options like 0, 1, 2, or 1, 2, 3, or A, B, C, or no, yes, also with a text after each marker."""
    if [_TRUTHS.get(_loose(option)) for option in choices] == [False, True]:
        return True
    if [_whole(option) for option in choices] == list(range(len(choices))):
        return True
    return are_markers(choices) or without_markers(choices) is not None


def is_placeholder(value: Any) -> bool:
    """Return True for what tables hold in place of a missing value."""
    return _loose(value) in _PLACEHOLDERS


def is_minus_one(value: Any) -> bool:
    return _whole(value) == -1


def right_options(
    value: Any, choices: list[str], labels: list[str], is_multi_label: bool, way: str, earlier_rules: bool = False
) -> list[int] | None:
    """Return the right option of each part, or None if this reading cannot explain the value.

    `labels` are the row's own names for its options. A value that is one of them can mean nothing else.
    """

    def read(item: Any) -> int | None:
        labelled = _by_text(item, labels[: len(choices)]) if labels else None
        if labelled is None:
            return READINGS[way](item, choices)
        return labelled if way == "text" else None

    if way == "flags":
        chosen = None if earlier_rules else _flagged(value, len(choices))
    elif earlier_rules:
        chosen = _named_by_earlier_rules(value, read, is_multi_label)
    else:
        chosen = _named(value, read, choices, is_multi_label, way)
    if chosen is None:
        return None
    if is_multi_label:
        return [int(index not in chosen) for index in range(len(choices))]
    return list(chosen) if len(chosen) == 1 else None


def _flagged(value: Any, num_options: int) -> set[int] | None:
    flags = flags_of(value)
    if flags is None or len(flags) != num_options:
        return None
    return {index for index, flag in enumerate(flags) if flag}


def _named(
    value: Any, read: Callable[[Any], int | None], choices: list[str], is_multi_label: bool, way: str
) -> set[int] | None:
    whole = read(value)
    if whole is not None and not is_multi_label:
        return {whole}
    if whole is None and not is_multi_label and str(value).isalnum():  # It is no list, which is quick to see.
        return None
    items = items_of(value) if whole is None else None
    if items is None and isinstance(value, str):
        if is_multi_label and whole is None and _loose(value) in _NO_LABELS:
            return set()
        if way == "text":
            return split_into_options(value, read, choices) if is_multi_label and value.strip() else None
        if way == "letter" and re.fullmatch("[A-Z]+", value):  # Exams write several right answers as "ACD".
            items = list(value)
        else:
            items = re.findall(r"""[^\s;,|\[\]{}()"']+""", value) or [value]
    chosen = set()
    for item in [value] if items is None else items:
        option = read(item)
        if option is None or (option in chosen and way != "text"):  # [0, 1, 0] is no list of places.
            return None
        chosen.add(option)
    return chosen


def _named_by_earlier_rules(value: Any, read: Callable[[Any], int | None], is_multi_label: bool) -> set[int] | None:
    """Read a value as releases up to 0.3 did, so that their outputs keep the examples that they were made with."""
    items = [value]
    if is_multi_label and isinstance(value, list):
        items = value
    elif is_multi_label and isinstance(value, str) and read(value) is None:
        items = parsed_list(value)
        if not isinstance(items, list):
            items = [piece.strip() for piece in re.split("[;,|]", value) if piece.strip()]
    chosen = [read(item) for item in items]
    return None if None in chosen else {option for option in chosen if option is not None}
