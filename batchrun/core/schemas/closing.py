"""Closes a JSON schema's objects, so that a model writes only the properties that the schema declares.

JSON Schema allows any other property by default, and a model that may go on often does, until it is cut.
"""

import copy
from typing import Any

from batchrun.core.schemas.walking import resolve

Schema = dict[str, Any]

_OF_ITEMS = ("items", "additionalItems")
_OF_MEMBERS = ("properties", "patternProperties", "additionalProperties", "required", "minProperties")
_SHAPING = (*_OF_MEMBERS, *_OF_ITEMS, "prefixItems")
_OF_DOCUMENT = ("$defs", "definitions", "$schema", "$id")
_MOST_MERGES = 2000  # Alternatives multiply, and references may lead in a circle.


class TooInvolved(Exception):
    """The parts of a schema cannot be merged in a reasonable size."""


def closed(schema: Schema) -> Schema:
    """Return a copy in which every object that declares properties allows no others, unless it says so.

    The schema has no oneOf. Raises TooInvolved.
    """
    return _Closer(schema).run()


class _Closer:
    """A value that one schema describes is closed in place. Where several do, they are first merged into one."""

    def __init__(self, schema: Schema) -> None:
        self._open_root = schema  # A definition may be closed where it stands alone, and be merged elsewhere.
        self._root = copy.deepcopy(schema)
        self._num_merges = 0

    def run(self) -> Schema:
        waiting: list[Any] = [self._root]
        seen: dict[int, Schema] = {}
        while waiting:
            node = waiting.pop()
            if type(node) is dict and id(node) not in seen:
                seen[id(node)] = node
                waiting += self._close(node)
        return self._root

    def _close(self, node: Schema) -> list[Any]:
        """Close the value that the node describes, and return the nodes that are to be closed next."""
        references = [resolve(self._root, node.get("$ref"))]
        if self._num_shaping_parts(node) > 1:
            return self._merge(node)
        _forbid_other_properties(node, [node])
        return [*references, *_listed(node, "allOf"), *_listed(node, "anyOf"), *_member_schemas(node)]

    def _num_shaping_parts(self, node: Schema) -> int:
        groups = [[resolve(self._open_root, node.get("$ref"))], _listed(node, "anyOf")]
        groups += [[part] for part in _listed(node, "allOf")]
        has_own = any(keyword in node for keyword in _SHAPING)
        return has_own + sum(self._any_shapes(group) for group in groups)

    def _any_shapes(self, nodes: list[Any]) -> bool:
        """Return whether any of them says something of a value's members or items."""
        waiting, seen = list(nodes), set()
        while waiting:
            node = waiting.pop()
            if type(node) is not dict or id(node) in seen:
                continue
            if any(keyword in node for keyword in _SHAPING):
                return True
            seen.add(id(node))
            waiting += [resolve(self._open_root, node.get("$ref")), *_listed(node, "allOf"), *_listed(node, "anyOf")]
        return False

    def _merge(self, node: Schema) -> list[Any]:
        """Replace the node's content by one schema for each of its alternatives, and return what is to be closed."""
        definitions: Schema = {name: node.pop(name) for name in _OF_DOCUMENT if name in node}
        parts = self._flattened(node)
        node.clear()
        node.update(definitions)
        choice = next((part for part in parts if self._any_shapes(_listed(part, "anyOf"))), None)
        if choice is not None:
            alternatives = choice.pop("anyOf")
            node["anyOf"] = [{"allOf": [*copy.deepcopy(parts), alternative]} for alternative in alternatives]
            return node["anyOf"]

        # The schemas of a member move up, and are closed together. Each part keeps the names, for its own rules.
        by_name: dict[str, list[Any]] = {}
        for part in parts:
            for name, value in _named(part, "properties").items():
                by_name.setdefault(name, []).append(value)
                part["properties"][name] = True
        if by_name:
            node["properties"] = {name: _all_of(values) for name, values in by_name.items()}
        patterns = {pattern: True for part in parts for pattern in _named(part, "patternProperties")}
        if patterns:
            node["patternProperties"] = patterns
        if not any("prefixItems" in part for part in parts):
            items = [part.pop("items") for part in parts if type(part.get("items")) is dict]
            node.update({"items": _all_of(items)} if items else {})
        _forbid_other_properties(node, parts)
        node["allOf"] = parts
        return _member_schemas(node)

    def _flattened(self, node: Any) -> list[Schema]:
        """Return copies of all the schemas that apply along with the node, in order, without $ref and allOf."""
        self._num_merges += 1
        if self._num_merges > _MOST_MERGES or type(node) not in (dict, bool):
            raise TooInvolved
        if type(node) is bool:
            return [] if node else [{"enum": []}]
        own = {name: value for name, value in node.items() if name not in ("$ref", "allOf", "$defs", "definitions")}
        own = copy.deepcopy(own)
        parts = [] if "properties" in node else [own]
        for keyword, value in node.items():  # Properties are written in the order in which they are declared.
            if keyword == "properties":
                parts.append(own)
            elif keyword == "$ref":
                parts += self._flattened(resolve(self._open_root, value))
            elif keyword == "allOf":
                parts += [part for member in _listed(node, "allOf") for part in self._flattened(member)]
        return parts


def _forbid_other_properties(node: Schema, parts: list[Schema]) -> None:
    """Close the node, if it declares properties and none of the parts that it stands for asks for more."""
    properties = _named(node, "properties")
    if not properties and not _named(node, "patternProperties"):
        return
    if any(part.get("additionalProperties", False) is not False for part in parts) or "additionalProperties" in node:
        return
    required = [name for part in parts for name in _listed(part, "required") if type(name) is str]
    properties = properties | {name: True for name in required if name not in properties}
    least = max((part["minProperties"] for part in parts if type(part.get("minProperties")) is int), default=0)
    if least <= len(properties) or node.get("patternProperties"):
        node.update(properties=properties, additionalProperties=False)


def _member_schemas(node: Schema) -> list[Any]:
    """Return the schemas of the members and items of the node's value."""
    members = [*_named(node, "properties").values(), *_named(node, "patternProperties").values()]
    others = [node.get(keyword) for keyword in ("additionalProperties", *_OF_ITEMS)]
    return [*members, *others, *_listed(node, "prefixItems"), *_listed(node, "items")]


def _all_of(schemas: list[Any]) -> Any:
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def _listed(node: Schema, keyword: str) -> list[Any]:
    """A keyword with a value of the wrong type is left for the compiler to report."""
    return node[keyword] if type(node.get(keyword)) is list else []


def _named(node: Schema, keyword: str) -> Schema:
    return node[keyword] if type(node.get(keyword)) is dict else {}
