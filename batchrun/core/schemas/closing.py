"""Closes a JSON schema's objects, so that a model writes only the properties that the schema declares.

JSON Schema allows any other property by default, and a model that may invent more often does, until it runs out of
tokens. To close an object is to forbid them. `core/grammars.py` calls `closed` before it compiles a schema.
"""

import copy
from typing import Any

from batchrun.core.schemas.walking import DEFINITION_KEYWORDS, Schema, resolve

_ITEM_KEYWORDS = ("items", "additionalItems")
_MEMBER_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "required", "minProperties")
# A schema "shapes" a value if it says something of the value's members or items.
_SHAPING_KEYWORDS = (*_MEMBER_KEYWORDS, *_ITEM_KEYWORDS, "prefixItems")
_DOCUMENT_KEYWORDS = (*DEFINITION_KEYWORDS, "$schema", "$id")
_MOST_MERGES = 2000  # Alternatives multiply, and references may lead in a circle.


class TooInvolved(Exception):
    """The parts of a schema cannot be merged in a reasonable size."""


def closed(schema: Schema) -> Schema:
    """Return a copy in which every object that declares properties allows no others, unless it says so.

    The schema must have no oneOf, which `enforceable` restates. Raises TooInvolved.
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
        referred = resolve(self._root, node.get("$ref"))
        if self._num_shaping_parts(node) > 1:
            return self._merge(node)
        _forbid_other_properties(node, [node])
        return [referred, *_listed(node, "allOf"), *_listed(node, "anyOf"), *_member_schemas(node)]

    def _num_shaping_parts(self, node: Schema) -> int:
        """Return how many schemas shape the node's value at once. Its alternatives count as one."""
        referred = resolve(self._open_root, node.get("$ref"))
        are_shaping = [_shapes(node), self._any_shapes([referred]), self._any_shapes(_listed(node, "anyOf"))]
        are_shaping += [self._any_shapes([part]) for part in _listed(node, "allOf")]
        return sum(are_shaping)

    def _any_shapes(self, nodes: list[Any]) -> bool:
        """Return whether any of the nodes shapes a value, itself or through $ref, allOf or anyOf."""
        waiting = list(nodes)
        seen = set()
        while waiting:
            node = waiting.pop()
            if type(node) is not dict or id(node) in seen:
                continue
            if _shapes(node):
                return True
            seen.add(id(node))
            waiting += [resolve(self._open_root, node.get("$ref")), *_listed(node, "allOf"), *_listed(node, "anyOf")]
        return False

    def _merge(self, node: Schema) -> list[Any]:
        """Replace the node's content by one schema for each of its alternatives, and return what is to be closed."""
        definitions: Schema = {name: node.pop(name) for name in _DOCUMENT_KEYWORDS if name in node}
        parts = self._flattened(node)
        node.clear()
        node.update(definitions)
        for part in parts:
            if self._any_shapes(_listed(part, "anyOf")):
                # Each alternative is merged with all the other parts, when its own turn comes.
                alternatives = part.pop("anyOf")
                node["anyOf"] = [{"allOf": [*copy.deepcopy(parts), alternative]} for alternative in alternatives]
                return node["anyOf"]

        _lift_properties(node, parts)
        _lift_items(node, parts)
        _forbid_other_properties(node, parts)
        node["allOf"] = parts
        return _member_schemas(node)

    def _flattened(self, node: Any) -> list[Schema]:
        """Return copies of all the schemas that apply along with the node, in order, without $ref and allOf."""
        self._num_merges += 1
        if self._num_merges > _MOST_MERGES or type(node) not in (dict, bool):
            raise TooInvolved
        if node is True:
            return []
        if node is False:
            return [{"enum": []}]
        left_out = ("$ref", "allOf", *DEFINITION_KEYWORDS)
        own_part = copy.deepcopy({keyword: value for keyword, value in node.items() if keyword not in left_out})
        parts = [] if "properties" in node else [own_part]
        for keyword, value in node.items():  # Properties are written in the order in which they are declared.
            if keyword == "properties":
                parts.append(own_part)
            elif keyword == "$ref":
                parts += self._flattened(resolve(self._open_root, value))
            elif keyword == "allOf":
                for member in _listed(node, "allOf"):
                    parts += self._flattened(member)
        return parts


def _shapes(node: Schema) -> bool:
    """Return whether the node itself says something of a value's members or items."""
    return any(keyword in node for keyword in _SHAPING_KEYWORDS)


def _lift_properties(node: Schema, parts: list[Schema]) -> None:
    """Move each property's schemas from the parts up into the node, where they are closed together.

    A part keeps the names, which its own rules may depend on.
    """
    schemas_by_name: dict[str, list[Any]] = {}
    patterns: Schema = {}
    for part in parts:
        for name, schema in _named(part, "properties").items():
            schemas_by_name.setdefault(name, []).append(schema)
            part["properties"][name] = True
        for pattern in _named(part, "patternProperties"):
            patterns[pattern] = True
    if schemas_by_name:
        node["properties"] = {name: _all_of(schemas) for name, schemas in schemas_by_name.items()}
    if patterns:
        node["patternProperties"] = patterns


def _lift_items(node: Schema, parts: list[Schema]) -> None:
    """Move the schemas of an array's items from the parts up into the node, unless a part describes a tuple."""
    if any("prefixItems" in part for part in parts):
        return
    item_schemas = [part.pop("items") for part in parts if type(part.get("items")) is dict]
    if item_schemas:
        node["items"] = _all_of(item_schemas)


def _forbid_other_properties(node: Schema, parts: list[Schema]) -> None:
    """Close the node, if it declares properties and none of the parts that it stands for asks for more."""
    properties = dict(_named(node, "properties"))
    if not properties and not _named(node, "patternProperties"):
        return
    a_part_allows_others = any(part.get("additionalProperties", False) is not False for part in parts)
    if a_part_allows_others or "additionalProperties" in node:
        return
    min_properties = 0
    for part in parts:
        for name in _listed(part, "required"):
            if type(name) is str:
                properties.setdefault(name, True)
        if type(part.get("minProperties")) is int:
            min_properties = max(min_properties, part["minProperties"])
    if min_properties <= len(properties) or node.get("patternProperties"):
        node.update(properties=properties, additionalProperties=False)


def _member_schemas(node: Schema) -> list[Any]:
    """Return the schemas of the members and items of the node's value."""
    members = [*_named(node, "properties").values(), *_named(node, "patternProperties").values()]
    others = [node.get(keyword) for keyword in ("additionalProperties", *_ITEM_KEYWORDS)]
    return [*members, *others, *_listed(node, "prefixItems"), *_listed(node, "items")]


def _all_of(schemas: list[Any]) -> Any:
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def _listed(node: Schema, keyword: str) -> list[Any]:
    """Return a keyword's list, or an empty one. A value of the wrong type is left for the compiler to report."""
    return node[keyword] if type(node.get(keyword)) is list else []


def _named(node: Schema, keyword: str) -> Schema:
    """Return a keyword's mapping of names to schemas, or an empty one."""
    return node[keyword] if type(node.get(keyword)) is dict else {}
