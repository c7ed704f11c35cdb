"""The properties of a JSON schema, as typed columns."""

import json
from functools import lru_cache
from typing import Any

import pyarrow as pa

from batchrun.core.columns import without_surrogates

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_OF_VALUES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_DEEPEST = 8
JSON_TEXT = (
    pa.large_string()
)  # For a value of no one type. It is another type than a string, so that the two never mix.

# It matches every JSON text with a number that is too large for an int64 or a float64, and few others.
LARGE_NUMBER = r"(^|[^.0-9])[0-9]{19}|[0-9][eE]\+?[0-9]"

Path = tuple[str, ...]


@lru_cache(maxsize=256)
def property_types(schema: str) -> dict[Path, pa.DataType]:
    """Those of an object within the object are columns too."""
    root = json.loads(schema)

    def walk(node: Any, path: Path) -> dict[Path, pa.DataType]:
        node = _resolved(node, root)
        if type(node.get("properties")) is dict and node["properties"] and len(path) < _DEEPEST // 2:
            return {key: kind for name, x in node["properties"].items() for key, kind in walk(x, (*path, name)).items()}
        return {path: _type_of(node, root)} if path else {}

    return walk(root, ())


def property_values(text: str | None, types: dict[Path, pa.DataType]) -> dict[Path, Any]:
    """All null for a text that was cut short. Raises ValueError for a value that its column cannot hold."""
    try:
        whole = json.loads(text or "")
    except ValueError:
        whole = None
    found = {}
    for path, kind in types.items():
        value = whole
        for name in path:
            value = value.get(name) if type(value) is dict else None
        found[path] = _held(value, kind)
    return found


def misfit_properties(text: str | None, types: dict[Path, pa.DataType]) -> list[Path]:
    """Return the properties whose values in this text need a column of JSON text."""
    misfits = []
    for path, kind in types.items():
        try:
            property_values(text, {path: kind})
        except ValueError:
            misfits.append(path)
    return misfits


def _held(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if kind == JSON_TEXT:
        return without_surrogates(json.dumps(value, ensure_ascii=False))
    if type(value) is str and kind == _SCALARS["string"]:
        return without_surrogates(value)  # JSON can spell half of a pair, as in \ud83d.
    if type(value) is bool and kind == _SCALARS["boolean"]:
        return value
    if type(value) is list and pa.types.is_list(kind):
        return [_held(item, kind.value_type) for item in value]
    if type(value) in (int, float):
        if kind == _SCALARS["number"] and abs(value) < 1e308:
            return float(value)
        if kind == _SCALARS["integer"] and abs(value) < 2**63 and value == int(value):
            return int(value)
    raise ValueError(f"{str(value)[:30]} does not fit a column of {kind}; it is in the text")


def _resolved(node: Any, root: Any) -> dict[str, Any]:
    """Past references, and past the anyOf with which Pydantic writes an optional field."""
    for _ in range(_DEEPEST):
        if type(node) is not dict:
            return {}
        if str(node.get("$ref")).startswith("#/"):
            reference, node = node["$ref"], root
            for name in reference.split("/")[1:]:
                node = node.get(name) if type(node) is dict else None
        elif len(others := [each for each in node.get("anyOf", ()) if each != {"type": "null"}]) == 1:
            node = others[0]
        else:
            return node
    return {}


def _type_of(node: dict[str, Any], root: Any, is_item: bool = False) -> pa.DataType:
    stated, listed = node.get("type"), [node["const"]] if "const" in node else node.get("enum", ())
    names = {_OF_VALUES.get(type(each)) for each in listed} or set(stated if type(stated) is list else [stated])
    names = {"number"} if names - {"null"} == {"integer", "number"} else names - {"null"}
    if names == {"array"} and not is_item and "prefixItems" not in node:
        return pa.list_(_type_of(_resolved(node.get("items"), root), root, is_item=True))
    return _SCALARS.get(str(names.pop()), JSON_TEXT) if len(names) == 1 else JSON_TEXT
