"""Interprets one gold value: the option that it names, or the texts that it accepts.

A gold value is a row's known right answer. A reading is one way to interpret it. With the options Tin and Wood, Wood is
"Wood" in the reading `text`, "B" in `letter`, 1 in `index`, 2 in `number`, and [0, 1] in `flags`. `ties.py` chooses one
reading for all the rows of a question.
"""

import contextlib
import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from batchrun.core.values import LETTERS, are_markers, parsed_list, without_markers
from batchrun.quality.lists import flags_of, items_of, split_into_options

# How each reading is described in messages to the user.
READING_NAMES = {
    "text": "the option's text",
    "letter": "letters",
    "index": "places from 0",
    "number": "places from 1",
    "flags": "a flag for each option",
}
READINGS = tuple(READING_NAMES)

_TRUTH_OF_WORD = {"yes": True, "true": True, "no": False, "false": False}
_TRUTH_OF_NUMBER: dict[int | None, bool] = {0: False, 1: True}
_PLACEHOLDERS = ("", "?", "-", "na", "n/a", "#n/a", "nan", "<na>", "null", "[]")
_NO_LABELS = ("none", "none of these", "none of the above")  # Multi-label values that mean that no label applies.
_LIST_ITEM = re.compile(r"""[^\s;,|\[\]{}()"']+""")  # Anything between separators, brackets and quotes.

_ReadItem = Callable[[Any], int | None]  # Returns the option that one item names, if any.


def _folded(value: object) -> str:
    """Return a value as text for loose comparison, normalising case, spacing, underscores and final full stops."""
    text = unicodedata.normalize("NFKC", str(value)).replace("_", " ").casefold()
    return " ".join(text.split()).rstrip(".")


def _as_integer(value: Any) -> int | None:
    """Return the whole number that a value like 2, 2.0 or "2" stands for, or None. Booleans give None."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if type(value) is not bool and float(value).is_integer():
            return int(float(value))
    return None


def _by_text(value: Any, choices: list[str]) -> int | None:
    """Return the index of the option whose text matches the value, exactly or else loosely and uniquely, or None."""
    if value in choices:
        return choices.index(value)
    folded_value = _folded(value)
    names = [_folded(option) for option in choices]
    bare_options = without_markers(choices)  # "(a) Tin" has the marker "a" and the bare text "Tin".
    if bare_options:
        bare_names = [_folded(option) for option in bare_options]
        if folded_value in bare_names:
            names = bare_names
        elif folded_value not in names:  # The value may be just a marker, like "a".
            names = [_folded(_marker_of(option, bare)) for option, bare in zip(choices, bare_options, strict=True)]
            value = str(value)

    # A value like 1, "true" or "yes" also matches an equivalent option, such as "1", "True" or "Yes".
    number = _as_integer(value)
    truth = _TRUTH_OF_WORD.get(folded_value, _TRUTH_OF_NUMBER.get(number))
    truth_words = [word for word, truth_of_word in _TRUTH_OF_WORD.items() if truth_of_word is truth]
    for spelling in (folded_value, str(number), *truth_words):
        if names.count(spelling) == 1:
            return names.index(spelling)
    return None


def _marker_of(option: str, bare_option: str) -> str:
    return option.removesuffix(bare_option).strip(" ().:")


def _by_letter(value: Any, choices: list[str]) -> int | None:
    letter = str(value).strip(" ().").upper()
    if len(letter) == 1 and letter in LETTERS[: len(choices)]:
        return LETTERS.index(letter)
    return None


def _by_index(value: Any, choices: list[str]) -> int | None:
    index = _as_integer(value)
    if index is not None and 0 <= index < len(choices):
        return index
    return None


def _by_number(value: Any, choices: list[str]) -> int | None:
    number = _as_integer(value)
    if number is not None and 1 <= number <= len(choices):
        return number - 1
    return None


# "flags" is absent, since it applies to a whole list rather than to a single item.
_ITEM_READERS = {"text": _by_text, "letter": _by_letter, "index": _by_index, "number": _by_number}


def acceptable_texts(value: Any) -> list[str]:
    """Return the texts that a generation's gold value accepts.

    The value may be one answer, a list of answers, a string that encodes such a list (as a CSV cell does), or an object
    with the key "text" (SQuAD) or "aliases" (TriviaQA).
    """
    is_string = type(value) is str
    parsed = parsed_list(value)
    if type(parsed) is dict:
        if "text" not in parsed and "aliases" not in parsed:
            return [value if is_string else json.dumps(value, ensure_ascii=False)]
        parsed = parsed.get("text", parsed.get("aliases"))
    elif is_string and not _is_list_of_texts(parsed):
        return [value]

    answers = parsed if type(parsed) is list else [parsed]
    texts = [_text_of_answer(answer) for answer in answers]
    if is_string:  # The expected reply may be the JSON text itself, so accept that too.
        texts.append(value)
    return texts or [""]


def _is_list_of_texts(value: Any) -> bool:
    return type(value) is list and len(value) > 0 and all(type(item) is str for item in value)


def _text_of_answer(answer: Any) -> str:
    if type(answer) is dict and "text" in answer:
        return str(answer["text"])
    return str(answer)


def starts_with_yes(choices: list[str]) -> bool:
    return _folded(choices[0]) in ("yes", "true")


def options_are_positions(choices: list[str]) -> bool:
    """Return whether the options' texts merely give their positions.

    Examples are [0, 1, 2], [1, 2, 3], [A, B, C] and [no, yes]. Options with markers, like "(a) Tin", also count.
    """
    if [_TRUTH_OF_WORD.get(_folded(option)) for option in choices] == [False, True]:
        return True
    if [_as_integer(option) for option in choices] == list(range(len(choices))):
        return True
    return are_markers(choices) or without_markers(choices) is not None


def is_placeholder(value: Any) -> bool:
    """Return whether the value is a common stand-in for a missing value, like "n/a" or "?"."""
    return _folded(value) in _PLACEHOLDERS


def is_minus_one(value: Any) -> bool:
    return _as_integer(value) == -1


def correct_options(
    value: Any,
    choices: list[str],
    option_labels: list[str],
    is_multi_label: bool,
    reading: str,
    earlier_rules: bool = False,
) -> list[int] | None:
    """Return the option indices that the gold value stands for, or None if it names no option in this reading.

    The list has one entry, except for a multi-label question, where it has 0 (yes) or 1 (no) for each label.

    `option_labels` are the dataset's own names for the row's options. A value that matches one of them is accepted only
    in the reading `text`, so that it cannot be mistaken for a letter or a position. With `earlier_rules`, the value is
    interpreted as in releases up to 0.3.
    """

    def read_item(item: Any) -> int | None:
        if option_labels:
            labelled_option = _by_text(item, option_labels[: len(choices)])
            if labelled_option is not None:
                return labelled_option if reading == "text" else None
        return _ITEM_READERS[reading](item, choices)

    if reading == "flags":
        named = None if earlier_rules else _flagged_options(value, len(choices))
    elif earlier_rules:
        named = _named_by_earlier_rules(value, read_item, is_multi_label)
    else:
        named = _named_options(value, read_item, choices, is_multi_label=is_multi_label, reading=reading)
    if named is None:
        return None
    if is_multi_label:
        return [0 if option in named else 1 for option in range(len(choices))]
    return list(named) if len(named) == 1 else None


def _flagged_options(value: Any, num_options: int) -> set[int] | None:
    """Return the options that a list like [0, 1, 0] marks, or None unless the value has one flag per option."""
    flags = flags_of(value)
    if flags is None or len(flags) != num_options:
        return None
    return {option for option, is_marked in enumerate(flags) if is_marked}


def _named_options(
    value: Any, read_item: _ReadItem, choices: list[str], is_multi_label: bool, reading: str
) -> set[int] | None:
    """Return the options that a single value or a list names, or None if any item is not an option."""
    whole_option = read_item(value)  # First try the whole value as a single option.
    if not is_multi_label:
        if whole_option is not None:
            return {whole_option}
        if str(value).isalnum():  # Fast path: without separators or brackets, it is not a list.
            return None

    if whole_option is None:
        items = items_of(value)
        if items is not None:
            return _options_of_items(items, read_item, reading)
    if not isinstance(value, str):
        return _options_of_items([value], read_item, reading)

    if is_multi_label and whole_option is None and _folded(value) in _NO_LABELS:
        return set()
    if reading == "text":
        if is_multi_label and value.strip():
            return split_into_options(value, read_item, choices)
        return None
    if reading == "letter" and re.fullmatch("[A-Z]+", value):  # Exams write several right answers as "ACD".
        return _options_of_items(list(value), read_item, reading)
    return _options_of_items(_LIST_ITEM.findall(value) or [value], read_item, reading)


def _options_of_items(items: list[Any], read_item: _ReadItem, reading: str) -> set[int] | None:
    options = set()
    for item in items:
        option = read_item(item)
        if option is None:
            return None
        # Positions do not repeat, so a list like [0, 1, 0] must be flags rather than positions.
        if option in options and reading != "text":
            return None
        options.add(option)
    return options


def _named_by_earlier_rules(value: Any, read_item: _ReadItem, is_multi_label: bool) -> set[int] | None:
    """Read a value as releases up to 0.3 did, so that jobs from those releases keep the same few-shot examples."""
    items = [value]
    if is_multi_label and isinstance(value, list):
        items = value
    elif is_multi_label and isinstance(value, str) and read_item(value) is None:
        items = parsed_list(value)
        if not isinstance(items, list):
            items = [piece.strip() for piece in re.split("[;,|]", value) if piece.strip()]
    options = set()
    for item in items:
        option = read_item(item)
        if option is None:
            return None
        options.add(option)
    return options
