"""Checks a finished answer against its whole JSON schema, of which the grammar enforced only a part while decoding.

A set here is an array with `uniqueItems`. A grammar cannot keep its items apart, so repeats are dropped afterwards.
"""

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
    "date-time": lambda text: date.fromisoformat(text[: len("2024-12-31")]),
    "regex": re.compile,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "ipvanynetwork": ipaddress.ip_network,
    "ipv6interface": ipaddress.IPv6Interface,
    "ipvanyinterface": ipaddress.ip_interface,
}


class Checked(NamedTuple):
    """An answer, and how it breaks its schema, if it does."""

    text: str  # The answer, in which a set holds each item once.
    violation: str | None = None


def checked(source: str, text: str) -> Checked:
    """Check the answer `text` against the schema in `source`, after dropping repeated items from its sets."""
    from jsonschema.exceptions import best_match

    try:
        validator = _validator(source)
        value = json.loads(text, parse_float=Decimal)
        errors = list(validator.iter_errors(value))
        while errors and _drop_repeated_items(errors):
            text = _encode(value).decode()
            errors = list(validator.iter_errors(value))
        violation = best_match(errors)
    except Exception as error:  # jsonschema can raise anything for a schema in the grammar's own dialect.
        if _is_left_to_grammar(source):
            return Checked(text)
        return Checked(text, f"it cannot be checked: {one_line(error)}")
    if violation is None:
        return Checked(text)
    return Checked(text, f"at {violation.json_path}, {violation.message}")


def _drop_repeated_items(errors: Iterable[Any]) -> bool:
    """Leave the first of equal items in each set that has some. Return whether any was dropped."""
    has_dropped = False
    for error in errors:
        if error.validator == "uniqueItems":
            items = error.instance
            first_items: dict[str, Any] = {}
            for item in items:
                first_items.setdefault(_identity(item), item)
            has_dropped |= len(first_items) < len(items)
            items[:] = first_items.values()
        has_dropped |= _drop_repeated_items(error.context)  # The set may be one of several alternatives.
    return has_dropped


def _identity(item: Any) -> str:
    """Return a text that is the same for equal JSON values."""
    return json.dumps(item, sort_keys=True, default=float)


@lru_cache(maxsize=64)
def _is_left_to_grammar(source: str) -> bool:
    """Return whether the grammar enforces the whole schema, since nothing in it had to be restated."""
    schema = json.loads(source)
    try:
        return enforceable(schema) == schema
    except (TypeError, RecursionError):  # Then it was compiled as it stands.
        return True


@lru_cache(maxsize=64)
def _validator(source: str) -> Any:
    """Return jsonschema's validator for the schema in `source`."""
    from jsonschema import Draft202012Validator, FormatChecker, validators
    from referencing import Registry

    formats = FormatChecker(["date", "ipv4", "ipv6", "uuid"])
    for name, parse in _FORMAT_PARSERS.items():
        register = formats.checks(name, raises=(ValueError, re.error))
        register(partial(_is_parsed_by, parse))
    # The grammar follows patterns exactly, in a syntax that is not quite Python's.
    check_pattern = _skip if _is_left_to_grammar(source) else _check_pattern
    schema = json.loads(source, parse_float=Decimal)
    custom_checks = {"pattern": check_pattern, "propertyNames": _check_property_names}
    standard_dialect = validators.validator_for(schema, Draft202012Validator)
    dialect = validators.extend(standard_dialect, custom_checks)
    return dialect(schema, format_checker=formats, registry=Registry())  # An empty registry fetches nothing.


def _is_parsed_by(parse: Callable[[str], object], value: Any) -> bool:
    """Return True, or let `parse` raise its error. A format says nothing of values that are not strings."""
    if type(value) is str:
        parse(value)
    return True


def _skip(*_: Any) -> None:
    """Check nothing, in the place of a keyword's check."""


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Check the keyword `pattern`, unless Python cannot read the pattern as the grammar does."""
    from jsonschema import ValidationError

    compiled = python_pattern(pattern)
    if compiled and type(value) is str and not compiled.search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _check_property_names(validator: Any, names: Any, value: Any, schema: Any) -> Iterator[Exception]:
    """Check the keyword `propertyNames`. A key is always a string, but pydantic lists an integer enum's as numbers."""
    if type(value) is not dict:
        return
    for key in value:
        errors = list(validator.descend(key, names))
        if not errors:
            continue
        is_only_unlisted = all(error.validator in ("enum", "const", "type") for error in errors)
        if not (is_only_unlisted and _is_valid_as_json(validator, key, names)):
            yield from errors


def _is_valid_as_json(validator: Any, key: str, schema: Any) -> bool:
    """Return whether the key is the JSON text of a value that the schema allows."""
    try:
        return not list(validator.descend(json.loads(key), schema))
    except ValueError:
        return False
