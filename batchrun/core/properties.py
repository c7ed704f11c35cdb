"""Turns generated JSON answers into typed columns, one for each property of their JSON schema.

These columns are part of the wide table (`results/wide.py`), which has one row per input record.
"""

import json
from functools import lru_cache
from typing import Any

import pyarrow as pa

from batchrun.core.columns import without_surrogates
from batchrun.core.schemas.walking import resolve

PropertyPath = tuple[str, ...]  # The keys that lead to a nested property, like ("address", "city").
PropertyTypes = dict[PropertyPath, pa.DataType]

# The type of a column whose values have no single Arrow type, and so are stored as JSON text. Plain strings use
# `pa.string()`, so the type alone tells the two kinds of column apart.
JSON_TEXT = pa.large_string()
# A quick filter for JSON texts in which a number may overflow an int64 or a float64. It looks for 19 digits before the
# decimal point (2**63 has 19) or a positive exponent. It misses no such text, and has few false positives.
LARGE_NUMBER = r"(^|[^.0-9])[0-9]{19}|[0-9][eE]\+?[0-9]"

_ARROW_TYPES = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_JSON_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# A schema may be recursive, so limit the depth of nested objects and the number of references followed in a row.
_MAX_NESTING = 4
_MAX_REFERENCES = 8
# A number fits a column of these types only if its magnitude is below the bound.
_FLOAT64_BOUND = 1e308
_INT64_BOUND = 2**63


@lru_cache(maxsize=256)
def property_types(schema: str) -> PropertyTypes:
    """Return the column type of each of a schema's properties. Nested objects are flattened into their properties."""
    root = json.loads(schema)
    return _types_below(root, path=(), root=root)


def listed_values(schema: str, path: PropertyPath) -> list[Any]:
    """Return the `enum` of one of a schema's `property_types`, or an empty list if it has none."""
    root = json.loads(schema)
    node = _resolved(root, root)
    for name in path:
        node = _resolved(node["properties"][name], root)
    return node.get("enum", [])


def property_values(text: str | None, types: PropertyTypes) -> dict[PropertyPath, Any]:
    """Return each property's value in an answer. All are None if it is invalid JSON, as when it was truncated.

    Raises ValueError for a value that its column cannot hold.
    """
    try:
        answer = json.loads(text or "")
    except ValueError:
        answer = None
    values = {}
    for path, arrow_type in types.items():
        value = member_at(answer, path)
        values[path] = _as_cell(value, arrow_type)
    return values


def misfit_properties(text: str | None, types: PropertyTypes) -> list[PropertyPath]:
    """Return the properties whose values in this answer do not fit their column's type, and so need JSON_TEXT."""
    misfits = []
    for path, arrow_type in types.items():
        try:
            property_values(text, {path: arrow_type})
        except ValueError:
            misfits.append(path)
    return misfits


def member_at(value: Any, path: PropertyPath) -> Any:
    """Return `value[path[0]][path[1]]...`, or None if a key is missing or a step is not an object."""
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value


def _as_cell(value: Any, arrow_type: pa.DataType) -> Any:
    """Convert a JSON value for a column of this type, or raise ValueError if it does not fit."""
    if value is None:
        return None
    if arrow_type == JSON_TEXT:
        return without_surrogates(json.dumps(value, ensure_ascii=False))
    if type(value) is str and arrow_type == _ARROW_TYPES["string"]:
        return without_surrogates(value)  # JSON can encode a lone surrogate like \ud83d, which Arrow rejects.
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
    """Return the column types for `node`, the part of the schema `root` that describes the value at `path`."""
    node = _resolved(node, root)
    properties = node.get("properties")
    if type(properties) is dict and properties and len(path) < _MAX_NESTING:
        types: PropertyTypes = {}
        for name, child in properties.items():
            types |= _types_below(child, (*path, name), root)
        return types
    if not path:  # The schema has no top-level properties. The whole answer is already in the `text` column.
        return {}
    return {path: _type_of(node, root)}


def _resolved(node: Any, root: Any) -> dict[str, Any]:
    """Follow a schema node's local `$ref`s, and unwrap `anyOf: [X, null]`, which is how Pydantic writes `X | None`.

    Return the empty schema, which allows any value, if the node cannot be resolved.
    """
    for _ in range(_MAX_REFERENCES):
        if type(node) is not dict:
            return {}
        if str(node.get("$ref")).startswith("#/"):
            node = resolve(root, node["$ref"])
            continue
        alternatives = [alternative for alternative in node.get("anyOf", ()) if alternative != {"type": "null"}]
        if len(alternatives) != 1:
            return node
        node = alternatives[0]
    return {}


def _type_of(node: dict[str, Any], root: Any, is_item: bool = False) -> pa.DataType:
    """Return the column type for a node that `_resolved` returned. `is_item` says that it describes a list's items.

    A list within a list, and a tuple (`prefixItems`), are stored as JSON text.
    """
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
    """Return the JSON types that a node allows: those of its `const` or `enum` values, or else its `type`.

    The set includes None if `type` is missing, or if a listed value is an array or an object.
    """
    listed_values = [node["const"]] if "const" in node else node.get("enum", ())
    if listed_values:
        return {_JSON_TYPE_NAMES.get(type(value)) for value in listed_values}
    stated = node.get("type")
    return set(stated) if type(stated) is list else {stated}
