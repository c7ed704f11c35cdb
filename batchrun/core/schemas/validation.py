"""Validates a finished answer against its JSON schema.

Decoding is constrained by a grammar, which may enforce only part of the schema (see `restating.py`). In particular it
cannot enforce `uniqueItems`. Duplicates in such an array are removed here, rather than reported as a violation.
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
# Each parser raises an error if the string does not have that format. Of a date-time, only the date is checked here.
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
    """The result of validating an answer."""

    text: str  # The answer, without duplicates in its `uniqueItems` arrays.
    violation: str | None = None  # How the answer violates the schema, or None if it is valid.


def checked(source: str, text: str) -> Checked:
    """Validate the answer `text` against the schema whose JSON is `source`, after removing duplicate array items."""
    from jsonschema.exceptions import best_match

    try:
        validator = _validator(source)
        value = json.loads(text, parse_float=Decimal)
        errors = list(validator.iter_errors(value))
        while errors and _drop_repeated_items(errors):
            text = _encode(value).decode()
            errors = list(validator.iter_errors(value))
        violation = best_match(errors)
    except Exception as error:  # jsonschema can raise anything for a schema that only llguidance understands.
        if _is_fully_enforced(source):
            return Checked(text)
        return Checked(text, f"it cannot be checked: {one_line(error)}")
    if violation is None:
        return Checked(text)
    return Checked(text, f"at {violation.json_path}, {violation.message}")


def _drop_repeated_items(errors: Iterable[Any]) -> bool:
    """Remove duplicates, in place, from each array that violates uniqueItems. Return whether any were removed."""
    has_dropped = False
    for error in errors:
        if error.validator == "uniqueItems":
            items = error.instance
            first_items: dict[str, Any] = {}
            for item in items:
                first_items.setdefault(_comparison_key(item), item)
            has_dropped |= len(first_items) < len(items)
            items[:] = first_items.values()
        has_dropped |= _drop_repeated_items(error.context)  # These are the errors within anyOf or oneOf branches.
    return has_dropped


def _comparison_key(item: Any) -> str:
    """Return a string that is the same for equal JSON values."""
    return json.dumps(item, sort_keys=True, default=float)  # `default` converts Decimals.


@lru_cache(maxsize=64)
def _is_fully_enforced(source: str) -> bool:
    """Return whether the grammar enforces the whole schema, because `enforceable` leaves it unchanged."""
    schema = json.loads(source)
    try:
        return enforceable(schema) == schema
    except (TypeError, RecursionError):  # In this case `core/grammars.py` compiled the schema unchanged.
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
    # If the grammar has already enforced the patterns, do not check them again: Python's regex syntax differs slightly.
    check_pattern = _skip if _is_fully_enforced(source) else _check_pattern
    schema = json.loads(source, parse_float=Decimal)
    custom_checks = {"pattern": check_pattern, "propertyNames": _check_property_names}
    standard_dialect = validators.validator_for(schema, Draft202012Validator)
    dialect = validators.extend(standard_dialect, custom_checks)
    # With an empty registry, a $ref to a URL is never downloaded.
    return dialect(schema, format_checker=formats, registry=Registry())


def _is_parsed_by(parse: Callable[[str], object], value: Any) -> bool:
    """Return True, or let `parse` raise its error. Formats apply only to strings, so other values pass."""
    if type(value) is str:
        parse(value)
    return True


def _skip(*_: Any) -> None:
    """Accept every value. This replaces a keyword's check in order to disable it."""


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Check the keyword `pattern`, unless Python cannot compile it or would interpret it unlike the grammar."""
    from jsonschema import ValidationError

    compiled = python_pattern(pattern)
    if compiled and type(value) is str and not compiled.search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _check_property_names(validator: Any, key_schema: Any, value: Any, schema: Any) -> Iterator[Exception]:
    """Check the keyword `propertyNames`, accepting the key "1" where the schema allows the number 1.

    JSON keys are always strings, but for a dict keyed by an integer enum, pydantic lists the allowed keys as numbers.
    """
    if type(value) is not dict:
        return
    for key in value:
        errors = list(validator.descend(key, key_schema))
        if not errors:
            continue
        may_be_type_mismatch = all(error.validator in ("enum", "const", "type") for error in errors)
        is_valid_once_parsed = may_be_type_mismatch and _is_valid_as_json(validator, key, key_schema)
        if not is_valid_once_parsed:
            yield from errors


def _is_valid_as_json(validator: Any, key: str, schema: Any) -> bool:
    """Return whether the key is the JSON text of a value that the schema allows."""
    try:
        return not list(validator.descend(json.loads(key), schema))
    except ValueError:
        return False
