"""Checks of single values. Each returns the value as a request holds it, or raises RowError."""

import math
from typing import Any

from batchrun.errors import ErrorCode, RowError
from batchrun.requests import LETTERS

_LARGEST_INTEGER = 2**63 - 1
_PARTS = 'a string, or a list of parts like {"text": "..."}'


def bad(field: str, value: Any, wanted: str) -> RowError:
    shown = repr(value)
    return RowError(ErrorCode.BAD_FIELD, field, f"got {shown[:60] + '...' * (len(shown) > 60)}; give {wanted}")


def unsupported(field: str, what: str) -> RowError:
    return RowError(ErrorCode.UNSUPPORTED, field, f"this version does not support {what}; remove it")


def without_nulls(fields: dict[Any, Any]) -> dict[Any, Any]:
    """A null field is an absent one. Arrow gives every struct in a column the fields of all the others."""
    return {name: value for name, value in fields.items() if value is not None}


def text(field: str, value: Any) -> str:
    if type(value) is not str:
        raise bad(field, value, "a string")
    return value


def filled_text(field: str, value: Any) -> str:
    if type(value) is not str or not value:
        raise bad(field, value, "a string that is not empty")
    return value


def one_of(field: str, value: Any, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise bad(field, value, f"one of {', '.join(allowed)}")
    return value


def boolean(field: str, value: Any) -> bool:
    if type(value) is not bool:
        raise bad(field, value, "true or false")
    return value


def integer(field: str, value: Any, least: int = -_LARGEST_INTEGER) -> int:
    # A data frame turns a column of integers with gaps into floats.
    whole = int(value) if type(value) is float and value.is_integer() else value
    if type(whole) is not int or not least <= whole <= _LARGEST_INTEGER:
        raise bad(field, value, "a 64-bit integer" + f" of at least {least}" * (least > -_LARGEST_INTEGER))
    return whole


def number(field: str, value: Any, wanted: str, most: float = math.inf) -> float:
    if type(value) not in (int, float) or not 0 <= value <= min(most, _LARGEST_INTEGER):
        raise bad(field, value, wanted)
    return float(value)


def choices(field: str, value: Any, are_lettered: bool) -> list[str]:
    if type(value) is not list or len(value) < 2:
        raise bad(field, value, "a list of at least two options")
    if are_lettered and len(value) > len(LETTERS):
        problem = f"got {len(value)} options; give at most {len(LETTERS)}, or use scoring text"
        raise RowError(ErrorCode.BAD_FIELD, field, problem)
    options = [str(option) if type(option) is int else option for option in value]
    for option in options:
        if type(option) is not str or not option.strip():
            raise bad(field, option, "each option as a string that is not blank")
    return options


def token_ids(field: str, value: Any) -> list[int]:
    if type(value) is not list or not value or not all(type(token) is int and token >= 0 for token in value):
        raise bad(field, value, "a list of token ids: integers from 0, and at least one")
    return value


def messages(field: str, value: Any) -> list[dict[str, Any]]:
    wanted = 'a list of objects like {"role": "user", "content": "Hi"}'
    if type(value) is not list or not value or not all(type(message) is dict for message in value):
        raise bad(field, value, wanted)
    checked = [without_nulls(message) for message in value]
    for message in checked:
        if type(message.get("role")) is not str or not ("content" in message or "tool_calls" in message):
            raise bad(field, message, wanted)
        message["content"] = joined_parts(field, message.get("content", ""))
    return checked


def joined_parts(field: str, value: Any) -> str:
    """A string, or a list of text parts, which are joined with nothing between them."""
    if type(value) is str:
        return value
    return "".join(part_text(field, part) for part in parts(field, value))


def parts(field: str, value: Any) -> list[dict[str, Any]]:
    if type(value) is not list or not all(type(part) is dict for part in value):
        raise bad(field, value, _PARTS)
    return [{str(name).lower(): item for name, item in without_nulls(part).items()} for part in value]


def part_text(field: str, part: dict[str, Any]) -> str:
    if "image" in part or "image_url" in part:
        raise RowError(ErrorCode.UNSUPPORTED, field, 'an image must be a part {"image": PATH} of a document; move it')
    if type(part.get("text")) is not str:
        raise bad(field, part, _PARTS)
    return part["text"]
