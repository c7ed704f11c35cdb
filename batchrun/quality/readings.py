"""What a gold value may mean: the option that it names, or the texts that it accepts."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from batchrun.values import LETTERS, parsed_list, without_markers

_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}


def _loose(text: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(text)).replace("_", " ").casefold().split()).rstrip(".")


def _whole(value: Any) -> int | None:
    with contextlib.suppress(TypeError, ValueError):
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


def through_labels(value: Any, labels: list[str], choices: list[str]) -> Any:
    """Where a row labels its own options, a gold value that is such a label becomes the option's text."""
    at = _by_text(value, labels[: len(choices)]) if labels else None
    return value if at is None else choices[at]


def right_options(value: Any, choices: list[str], is_multi_label: bool, way: str) -> list[int] | None:
    """One for each part."""
    read = READINGS[way]
    if not is_multi_label:
        return None if (index := read(value, choices)) is None else [index]
    if type(value) is str and read(value, choices) is None:
        listed = parsed_list(value)
        value = listed if type(listed) is list else [each.strip() for each in re.split("[;,|]", value) if each.strip()]
    chosen = [read(each, choices) for each in (value if type(value) is list else [value])]
    return None if None in chosen else [int(index not in chosen) for index in range(len(choices))]
