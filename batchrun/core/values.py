"""Checks the values of a request's fields, one at a time.

A check takes the field's name and its value. It returns the value in normalised form, or raises RowError.
"""

import ast
import contextlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, inspect

from batchrun.core.errors import ErrorCode, RowError

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_MAX_OPTIONS = 10_000
_MAX_INT64 = 2**63 - 1
_MAX_SHOWN_CHARACTERS = 60
# Matches a multiple-choice option that starts with a marker, which is a letter or a number. The marker is either
# bracketed, as in "(a) Wren" and "[1] Wren", or bare, as in "A. Wren" and "1) Wren".
_MARKED_OPTION = re.compile(
    r"\s*(?:"
    r"[(\[](?P<bracketed>[A-Za-z]|[0-9]{1,2})[)\]][.:]?\s*"
    r"|(?P<bare>[A-Za-z]|[0-9]{1,2})(?:[.:]\s+|\)\s*)"
    r")(?P<text>\S.*)",
    re.DOTALL,
)
# Matches a Python string literal in single or double quotes.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
# Matches what remains of "['a', 'b']" once the strings are removed: brackets, commas and white space.
_EMPTY_LIST = re.compile(r"\s*\[[\s,]*\]\s*")
IMAGES = "_images"  # The key under which a checked message holds its ImageParts.
_WANTED_PARTS = 'a string, or a list of parts like {"text": "..."}'

Check = Callable[[str, Any], Any]  # It takes a field's name, for the error, and its value.
Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]  # A fraction or a probability.


def bad(field: str, value: Any, wanted: str) -> RowError:
    """Return the error for an invalid value. `wanted` describes the valid values, like "a list of token ids"."""
    shown = repr(value)
    if len(shown) > _MAX_SHOWN_CHARACTERS:
        shown = shown[:_MAX_SHOWN_CHARACTERS] + "..."
    return RowError(ErrorCode.BAD_FIELD, field, f"got {shown}; give {wanted}")


def unsupported(field: str, what: str) -> RowError:
    """Return the error for a valid value that asks for a feature which batchrun lacks."""
    return RowError(ErrorCode.UNSUPPORTED, field, f"this version does not support {what}; remove it")


def without_nulls(fields: dict[Any, Any]) -> dict[Any, Any]:
    """Drop the null fields, which appear because Arrow gives every struct in a column the fields of all the others."""
    return {name: value for name, value in fields.items() if value is not None}


def typed(kind: Any, wanted: str | None = None, is_strict: bool = True) -> Check:
    """Build a check for the type annotation `kind`, including any bounds given with msgspec's Meta.

    `wanted` overrides the description of the type in the error message. With `is_strict=False`, a number may exceed 64
    bits, and 0 and 1 are accepted as false and true.
    """
    # Wrapping the type in a struct is faster: msgspec analyses a struct once, but other types on every conversion.
    holder_type = msgspec.defstruct("Holder", [("value", kind)], array_like=True)
    type_info = inspect.type_info(kind)
    wants_integer = isinstance(type_info, inspect.IntType)
    accepts_0_and_1 = kind is bool and not is_strict
    if not wanted and isinstance(type_info, inspect.LiteralType):
        wanted = f"one of {', '.join(get_args(kind))}"

    def check(field: str, value: Any) -> Any:
        coerced = value
        # A data frame turns a column of integers with gaps into floats.
        if wants_integer and type(value) is float and value.is_integer():
            coerced = int(value)
        elif accepts_0_and_1 and value in (0, 1):
            coerced = bool(value)
        fits_64_bits = type(coerced) not in (int, float) or abs(coerced) <= _MAX_INT64
        if is_strict and not fits_64_bits:
            raise bad(field, value, wanted or _describe_type(type_info, refused=None))
        try:
            holder: Any = msgspec.convert([coerced], holder_type, dec_hook=_as_path)
        except msgspec.ValidationError:
            raise bad(field, value, wanted or _describe_type(type_info, refused=coerced)) from None
        return holder.value

    return check


def _as_path(kind: type, value: Any) -> Path:
    """Convert a value to a Path. This is msgspec's hook for unknown types, and Path is the only one in use."""
    return Path(os.fspath(value))


def _describe_type(type_info: inspect.Type, refused: Any) -> str:
    """Describe the values that a type accepts, for an error message.

    `refused` is the rejected value. An integer's upper bound is mentioned only if that value exceeds it.
    """
    match type_info:
        case inspect.IntType(ge=least, le=int(most)) if type(refused) is int and refused > most:
            return f"an integer from {least} to {most}"
        case inspect.IntType(ge=None):
            return "a 64-bit integer"
        case inspect.IntType(ge=least):
            return f"a 64-bit integer of at least {least}"
        case inspect.FloatType(ge=least, gt=None, le=None):
            return f"a number of at least {least}"
        case inspect.FloatType(ge=least, gt=None, le=most):
            return f"a number from {least} to {most}"
        case inspect.FloatType(gt=low, le=None):
            return f"a number above {low}"
        case inspect.FloatType(gt=low, le=most):
            return f"a number above {low} and at most {most}"
    names = {inspect.BoolType: "true or false", inspect.StrType: "a string", inspect.DictType: "an object"}
    return names.get(type(type_info), "a path")


def filled_text(field: str, value: Any) -> str:
    """Check that the value is a string that is not empty."""
    if type(value) is not str or not value:
        raise bad(field, value, "a string that is not empty")
    return value


def choices(field: str, value: Any, are_lettered: bool) -> list[str]:
    """Check a multiple-choice question's options, and return them as strings.

    `are_lettered` means that the prompt labels the options A to Z, so there can be at most 26.
    """
    if type(value) is not list or len(value) < 2:
        raise bad(field, value, "a list of at least two options")
    if are_lettered and len(value) > len(LETTERS):
        problem = f"got {len(value)} options; give at most {len(LETTERS)}, or leave out scoring letter"
        raise RowError(ErrorCode.BAD_FIELD, field, problem)
    if len(value) > _MAX_OPTIONS:
        raise RowError(ErrorCode.BAD_FIELD, field, f"got {len(value)} options; give at most {_MAX_OPTIONS}")
    options = [str(option) if type(option) is int else option for option in value]
    for option in options:
        if type(option) is not str or not option.strip():
            raise bad(field, option, "each option as a string that is not blank")
    return options


def are_markers(keys: Iterable[Any]) -> bool:
    """Return whether the keys are the sequence A, B, C, ... or 1, 2, 3, ..., ignoring case, parentheses and dots."""
    markers = [str(key).strip(" ().").upper() for key in keys]
    if len(markers) < 2:
        return False
    if markers == list(LETTERS[: len(markers)]):
        return True
    return markers == [str(number) for number in range(1, len(markers) + 1)]


def without_markers(options: list[str]) -> list[str] | None:
    """Strip the marker from each option, so that "(a) Wren" becomes "Wren".

    Return None unless every option starts with a marker, and the markers are in sequence.
    """
    markers = []
    texts = []
    for option in options:
        match = _MARKED_OPTION.fullmatch(option)
        if match is None:
            return None
        markers.append(match["bracketed"] or match["bare"])
        texts.append(match["text"])
    return texts if are_markers(markers) else None


def parsed_list(value: Any) -> Any:
    """Parse a string that holds a list or a dict in JSON, Python or NumPy notation. Return other values unchanged."""
    if type(value) is not str or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    try:
        literal = _python_literal(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value
    return literal if type(literal) in (list, dict) else value


def _python_literal(text: str) -> Any:
    """Return the value of a Python literal, or of a list of strings as NumPy prints one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about invalid escape sequences, such as "\d".
        is_list_of_strings = _EMPTY_LIST.fullmatch(_QUOTED.sub("", text))
        if is_list_of_strings:
            # NumPy prints ['a' 'b'] without commas, which Python would read as ['ab']. So parse each string by itself.
            return [ast.literal_eval(quoted) for quoted in _QUOTED.findall(text)]
        return ast.literal_eval(text.strip())


def token_ids(field: str, value: Any) -> list[int]:
    """Check that the value is a list of at least one token id."""
    if type(value) is not list or not value or not all(type(token) is int and token >= 0 for token in value):
        raise bad(field, value, "a list of token ids: integers from 0, and at least one")
    return value


class ImageParts(list[tuple[int, str]]):
    """A message's images. Each is a pair of its offset in the message's text, and its path or URL."""


def messages(field: str, value: Any) -> list[dict[str, Any]]:
    """Check a chat's messages. In the result, "content" is always a string, and any images are under the key IMAGES."""
    wanted = 'a list of objects like {"role": "user", "content": "Hi"}'
    if type(value) is not list or not value or not all(type(message) is dict for message in value):
        raise bad(field, value, wanted)
    checked = [without_nulls(message) for message in value]
    for message in checked:
        has_role = type(message.get("role")) is str
        has_body = "content" in message or "tool_calls" in message
        if not (has_role and has_body):
            raise bad(field, message, wanted)
        text, images = _text_and_images(field, message.get("content", ""))
        message["content"] = text
        if images:
            message[IMAGES] = images
    return checked


def _text_and_images(field: str, content: Any) -> tuple[str, ImageParts]:
    """Split a message's content, which is a string or a list of parts, into its text and its images."""
    images = ImageParts()
    if type(content) is str:
        return content, images
    text = ""
    for part in parts(field, content):
        image = part.get("image_url", part.get("image"))
        if image is None:
            text += part_text(field, part)
        else:
            location = image.get("url") if type(image) is dict else image
            images.append((len(text), filled_text(field, location)))
    return text, images


def joined_parts(field: str, value: Any) -> str:
    """Concatenate a list of text parts like [{"text": "a"}, {"text": "b"}]. A string is returned unchanged."""
    if type(value) is str:
        return value
    return "".join(part_text(field, part) for part in parts(field, value))


def parts(field: str, value: Any) -> list[dict[str, Any]]:
    """Check a list of content parts like {"text": "..."}, and return them with lower-case keys and without nulls."""
    if type(value) is not list or not all(type(part) is dict for part in value):
        raise bad(field, value, _WANTED_PARTS)
    checked = []
    for part in value:
        checked.append({str(name).lower(): item for name, item in without_nulls(part).items()})
    return checked


def part_text(field: str, part: dict[str, Any]) -> str:
    """Return the text of a content part. Raises RowError if the part is an image."""
    if "image" in part or "image_url" in part:
        raise RowError(ErrorCode.UNSUPPORTED, field, 'an image must be a part {"image": PATH} of a document; move it')
    if type(part.get("text")) is not str:
        raise bad(field, part, _WANTED_PARTS)
    return part["text"]
