"""Checks of single values. Each returns the value as a request holds it, or raises RowError."""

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
_MOST_OPTIONS = 10_000
_LARGEST_INTEGER = 2**63 - 1
_MARKED = re.compile(
    r"\s*(?:[(\[]([A-Za-z]|[0-9]{1,2})[)\]][.:]?\s*|([A-Za-z]|[0-9]{1,2})(?:[.:]\s+|\)\s*))(\S.*)", re.DOTALL
)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
IMAGES = "_images"
_PARTS = 'a string, or a list of parts like {"text": "..."}'

Check = Callable[[str, Any], Any]  # It takes a field's name, for the error, and its value.
Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


def bad(field: str, value: Any, wanted: str) -> RowError:
    shown = repr(value)
    return RowError(ErrorCode.BAD_FIELD, field, f"got {shown[:60] + '...' * (len(shown) > 60)}; give {wanted}")


def unsupported(field: str, what: str) -> RowError:
    return RowError(ErrorCode.UNSUPPORTED, field, f"this version does not support {what}; remove it")


def without_nulls(fields: dict[Any, Any]) -> dict[Any, Any]:
    """A null field is an absent one. Arrow gives every struct in a column the fields of all the others."""
    return {name: value for name, value in fields.items() if value is not None}


def typed(kind: Any, wanted: str | None = None, is_strict: bool = True) -> Check:
    """The check of a type and its bounds. Unless it is strict, a number may exceed 64 bits, and 1 may mean true."""
    holder, facts = msgspec.defstruct("Holder", [("value", kind)], array_like=True), inspect.type_info(kind)
    is_integer, is_switch = isinstance(facts, inspect.IntType), kind is bool and not is_strict
    wanted = wanted or (f"one of {', '.join(get_args(kind))}" if isinstance(facts, inspect.LiteralType) else None)

    def check(field: str, value: Any) -> Any:
        # A data frame turns a column of integers with gaps into floats.
        given = int(value) if is_integer and type(value) is float and value.is_integer() else value
        given = bool(given) if is_switch and given in (0, 1) else given
        if fits := not is_strict or type(given) not in (int, float) or abs(given) <= _LARGEST_INTEGER:
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.structs.astuple(msgspec.convert([given], holder, dec_hook=_as_path))[0]
        raise bad(field, value, wanted or _described(facts, given if fits else None))

    return check


def _as_path(kind: type, value: Any) -> Path:
    return Path(os.fspath(value))


def _described(kind: inspect.Type, refused: Any) -> str:
    """Error rows are hashed by their messages, so these words do not change."""
    match kind:
        case inspect.IntType(ge=least, le=int(most)) if type(refused) is int and refused > most:
            return f"an integer from {least} to {most}"
        case inspect.IntType(ge=least):
            return "a 64-bit integer" + f" of at least {least}" * (least is not None)
        case inspect.FloatType(ge=least, gt=None, le=most):
            return f"a number of at least {least}" if most is None else f"a number from {least} to {most}"
        case inspect.FloatType(gt=low, le=most):
            return f"a number above {low}" + f" and at most {most}" * (most is not None)
    names = {inspect.BoolType: "true or false", inspect.StrType: "a string", inspect.DictType: "an object"}
    return names.get(type(kind), "a path")


def filled_text(field: str, value: Any) -> str:
    if type(value) is not str or not value:
        raise bad(field, value, "a string that is not empty")
    return value


def choices(field: str, value: Any, are_lettered: bool) -> list[str]:
    if type(value) is not list or len(value) < 2:
        raise bad(field, value, "a list of at least two options")
    if are_lettered and len(value) > len(LETTERS):
        problem = f"got {len(value)} options; give at most {len(LETTERS)}, or use scoring text"
        raise RowError(ErrorCode.BAD_FIELD, field, problem)
    if len(value) > _MOST_OPTIONS:
        raise RowError(ErrorCode.BAD_FIELD, field, f"got {len(value)} options; give at most {_MOST_OPTIONS}")
    options = [str(option) if type(option) is int else option for option in value]
    for option in options:
        if type(option) is not str or not option.strip():
            raise bad(field, option, "each option as a string that is not blank")
    return options


def are_markers(keys: Iterable[Any]) -> bool:
    """Whether they run like A, B, C or 1, 2, 3."""
    found = [str(each).strip(" ().").upper() for each in keys]
    return len(found) > 1 and found in (list(LETTERS[: len(found)]), [str(at + 1) for at in range(len(found))])


def without_markers(options: list[str]) -> list[str] | None:
    """None unless each option starts with its own, like "(a) Wren", and they run in order."""
    if not _MARKED.fullmatch(options[0]):
        return None
    matches = [match for each in options if (match := _MARKED.fullmatch(each))]
    is_run = len(matches) == len(options) and are_markers(each[1] or each[2] for each in matches)
    return [each[3] for each in matches] if is_run else None


def parsed_list(value: Any) -> Any:
    """A cell that holds a list or an object as JSON, Python or NumPy write one. Any other value stays as it is."""
    if type(value) is not str or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with (
        contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # Of an unknown escape.
        if re.fullmatch(
            r"\s*\[[\s,]*\]\s*", _QUOTED.sub("", value)
        ):  # Python would join NumPy's, which have no commas.
            return [ast.literal_eval(each) for each in _QUOTED.findall(value)]
        if type(found := ast.literal_eval(value.strip())) in (list, dict):
            return found
    return value


def token_ids(field: str, value: Any) -> list[int]:
    if type(value) is not list or not value or not all(type(token) is int and token >= 0 for token in value):
        raise bad(field, value, "a list of token ids: integers from 0, and at least one")
    return value


class ImageParts(list[tuple[int, str]]):
    """Each image's place in a message's text, and its path or URL."""


def messages(field: str, value: Any) -> list[dict[str, Any]]:
    """Each one's content becomes its text, and any images go under the key IMAGES."""
    wanted = 'a list of objects like {"role": "user", "content": "Hi"}'
    if type(value) is not list or not value or not all(type(message) is dict for message in value):
        raise bad(field, value, wanted)
    checked = [without_nulls(message) for message in value]
    for message in checked:
        if type(message.get("role")) is not str or not ("content" in message or "tool_calls" in message):
            raise bad(field, message, wanted)
        content, text, images = message.get("content", ""), "", ImageParts()
        for part in [{"text": content}] if type(content) is str else parts(field, content):
            if (image := part.get("image_url", part.get("image"))) is None:
                text += part_text(field, part)
            else:
                images.append((len(text), filled_text(field, image.get("url") if type(image) is dict else image)))
        message |= {"content": text, IMAGES: images} if images else {"content": text}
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
