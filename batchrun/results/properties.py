"""Turns answers that follow a JSON schema into typed columns of the wide table, one for each of its properties."""

import json
from functools import lru_cache
from typing import Any

import pyarrow as pa

from batchrun.core.columns import without_surrogates

PropertyPath = tuple[str, ...]  # The names that lead to a property through nested objects.
PropertyTypes = dict[PropertyPath, pa.DataType]

# The type of a column whose values have no one type, and are kept as JSON. It differs from that of plain strings, so
# that the two never mix.
JSON_TEXT = pa.large_string()
# It matches every JSON text with a number that is too large for an int64 or a float64, and few others.
LARGE_NUMBER = r"(^|[^.0-9])[0-9]{19}|[0-9][eE]\+?[0-9]"

_ARROW_TYPES = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_JSON_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# A schema may refer to itself, so both of these need a bound.
_MAX_NESTING = 4
_MAX_REFERENCES = 8
_FLOAT64_BOUND = 1e308
_INT64_BOUND = 2**63


@lru_cache(maxsize=256)
def property_types(schema: str) -> PropertyTypes:
    """Return the column type of each of a schema's properties. Those of a nested object are columns too."""
    root = json.loads(schema)
    return _types_below(root, path=(), root=root)


def property_values(text: str | None, types: PropertyTypes) -> dict[PropertyPath, Any]:
    """Return each property's value in an answer. All are None if it is not JSON, as when it was cut short.

    Raises ValueError for a value that its column cannot hold.
    """
    try:
        answer = json.loads(text or "")
    except ValueError:
        answer = None
    values = {}
    for path, arrow_type in types.items():
        value = _member_at(answer, path)
        values[path] = _as_cell(value, arrow_type)
    return values


def misfit_properties(text: str | None, types: PropertyTypes) -> list[PropertyPath]:
    """Return the properties whose values in this text need a column of JSON text."""
    misfits = []
    for path, arrow_type in types.items():
        try:
            property_values(text, {path: arrow_type})
        except ValueError:
            misfits.append(path)
    return misfits


def _member_at(value: Any, path: PropertyPath) -> Any:
    """Return what these names lead to through nested objects, or None if they lead nowhere."""
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value


def _as_cell(value: Any, arrow_type: pa.DataType) -> Any:
    """Return a JSON value as a column of this type holds it, or raise ValueError if it cannot."""
    if value is None:
        return None
    if arrow_type == JSON_TEXT:
        return without_surrogates(json.dumps(value, ensure_ascii=False))
    if type(value) is str and arrow_type == _ARROW_TYPES["string"]:
        return without_surrogates(value)  # JSON can spell half of a pair, as in \ud83d.
    if type(value) is bool and arrow_type == _ARROW_TYPES["boolean"]:
        return value
    if type(value) is list and pa.types.is_list(arrow_type):
        return [_as_cell(item, arrow_type.value_type) for item in value]
    if type(value) in (int, float):
        if arrow_type == _ARROW_TYPES["number"] and abs(value) < _FLOAT64_BOUND:
            return float(value)
        if arrow_type == _ARROW_TYPES["integer"] and abs(value) < _INT64_BOUND and value == int(value):
            return int(value)
    raise ValueError(f"{str(value)[:30]} does not fit a column of {arrow_type}; it is in the text")


def _types_below(node: Any, path: PropertyPath, root: Any) -> PropertyTypes:
    """Return the columns for the part of the schema `root` that describes the value at this path."""
    node = _resolved(node, root)
    properties = node.get("properties")
    if type(properties) is dict and properties and len(path) < _MAX_NESTING:
        types: PropertyTypes = {}
        for name, child in properties.items():
            types |= _types_below(child, (*path, name), root)
        return types
    if not path:  # The answer as a whole is not an object, and has its column `text` already.
        return {}
    return {path: _type_of(node, root)}


def _resolved(node: Any, root: Any) -> dict[str, Any]:
    """Return what a node stands for, past references and the anyOf with which Pydantic writes an optional field."""
    for _ in range(_MAX_REFERENCES):
        if type(node) is not dict:
            return {}
        if str(node.get("$ref")).startswith("#/"):
            _, *names = node["$ref"].split("/")
            node = _member_at(root, tuple(names))
            continue
        alternatives = [alternative for alternative in node.get("anyOf", ()) if alternative != {"type": "null"}]
        if len(alternatives) != 1:
            return node
        node = alternatives[0]
    return {}


def _type_of(node: dict[str, Any], root: Any, is_item: bool = False) -> pa.DataType:
    """Return the column type for a resolved node. A list within a list, or a tuple, is JSON text."""
    type_names = _allowed_type_names(node) - {"null"}
    if type_names == {"integer", "number"}:
        return _ARROW_TYPES["number"]
    if type_names == {"array"} and not is_item and "prefixItems" not in node:
        item_node = _resolved(node.get("items"), root)
        return pa.list_(_type_of(item_node, root, is_item=True))
    if len(type_names) != 1:
        return JSON_TEXT
    return _ARROW_TYPES.get(str(type_names.pop()), JSON_TEXT)


def _allowed_type_names(node: dict[str, Any]) -> set[str | None]:
    """Return the JSON types of the values that a node lists, or else those that it states. None is an unknown one."""
    listed_values = [node["const"]] if "const" in node else node.get("enum", ())
    if listed_values:
        return {_JSON_TYPE_NAMES.get(type(value)) for value in listed_values}
    stated = node.get("type")
    return set(stated) if type(stated) is list else {stated}
