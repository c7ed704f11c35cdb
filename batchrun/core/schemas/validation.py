"""Holds a finished answer to its whole JSON schema, of which the grammar enforces only a part."""

import contextlib
import ipaddress
import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec

from batchrun.core.errors import one_line
from batchrun.core.schemas.restating import enforceable
from batchrun.core.schemas.walking import python_pattern

_encode = msgspec.json.Encoder(decimal_format="number").encode
# Each raises an error for a string that is not of its format.
_FORMAT_PARSERS: dict[str, Callable[[str], object]] = {
    "date-time": lambda text: date.fromisoformat(text[:10]),
    "regex": re.compile,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "ipvanynetwork": ipaddress.ip_network,
    "ipv6interface": ipaddress.IPv6Interface,
    "ipvanyinterface": ipaddress.ip_interface,
}


class Checked(NamedTuple):
    text: str  # The answer, in which a set holds each item once.
    violation: str | None = None


def checked(source: str, text: str) -> Checked:
    """Return the answer to the schema in `source`, and how it breaks that, if it does."""
    from jsonschema.exceptions import best_match

    try:
        validator = _validator(source)
        value = json.loads(text, parse_float=Decimal)
        errors = list(validator.iter_errors(value))
        while errors and _drop_repeated_items(errors):
            text = _encode(value).decode()
            errors = list(validator.iter_errors(value))
        found = best_match(errors)
    except Exception as error:  # It raises whatever a schema in the grammar's own dialect makes it meet.
        return Checked(text, None if _is_left_to_grammar(source) else f"it cannot be checked: {one_line(error)}")
    return Checked(text, found and f"at {found.json_path}, {found.message}")


def _drop_repeated_items(errors: Iterable[Any]) -> bool:
    """Leave the first of equal items in each set that has some. Return whether any was dropped."""
    has_dropped = False
    for error in errors:
        if error.validator == "uniqueItems":
            items = error.instance
            kept = {_identity(item): item for item in reversed(items)}
            has_dropped |= len(kept) < len(items)
            items[:] = [kept[identity] for identity in dict.fromkeys(map(_identity, items))]
        has_dropped |= _drop_repeated_items(error.context)  # The set may be one of several alternatives.
    return has_dropped


def _identity(item: Any) -> str:
    return json.dumps(item, sort_keys=True, default=float)


@lru_cache(maxsize=64)
def _is_left_to_grammar(source: str) -> bool:
    schema = json.loads(source)
    try:
        return enforceable(schema) == schema
    except (TypeError, RecursionError):  # Then it was compiled as it stands.
        return True


@lru_cache(maxsize=64)
def _validator(source: str) -> Any:
    from jsonschema import Draft202012Validator, FormatChecker, validators
    from referencing import Registry

    formats = FormatChecker(["date", "ipv4", "ipv6", "uuid"])
    for name, parse in _FORMAT_PARSERS.items():
        formats.checks(name, (ValueError, re.error))(partial(_is_parsed_by, parse))
    # The grammar follows patterns exactly, in a syntax that is not quite Python's.
    check_pattern = _skip if _is_left_to_grammar(source) else _check_pattern
    schema = json.loads(source, parse_float=Decimal)
    own_checks = {"pattern": check_pattern, "propertyNames": _check_property_names}
    dialect = validators.extend(validators.validator_for(schema, Draft202012Validator), own_checks)
    return dialect(schema, format_checker=formats, registry=Registry())  # An empty one fetches nothing.


def _is_parsed_by(parse: Callable[[str], object], value: Any) -> bool:
    if type(value) is str:
        parse(value)
    return True


def _skip(*_: Any) -> None:
    return None


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    from jsonschema import ValidationError

    compiled = python_pattern(pattern)
    if compiled and type(value) is str and not compiled.search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _check_property_names(validator: Any, names: Any, value: Any, schema: Any) -> Iterator[Exception]:
    """A key is always a string, but pydantic gives the keys of an integer enum as numbers."""
    for key in value if type(value) is dict else ():
        errors = list(validator.descend(key, names))
        with contextlib.suppress(ValueError):
            is_listed = errors and all(error.validator in ("enum", "const", "type") for error in errors)
            if is_listed and not list(validator.descend(json.loads(key), names)):
                continue
        yield from errors
