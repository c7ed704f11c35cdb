"""Closes a JSON schema's objects, so that a model writes only the properties that the schema declares.

JSON Schema allows undeclared properties by default, and a model will often keep inventing them until it runs out of
tokens. Closing an object means setting `additionalProperties: false`. `core/grammars.py` calls `closed` before it
compiles a schema.

A "node" is the schema or any schema nested in it. Several schemas can apply to one value through $ref and allOf, and
these are called the node's "parts". If they were closed separately, each would forbid the others' properties, so they
are merged first.
"""

import copy
from typing import Any

from batchrun.core.schemas.walking import DEFINITION_KEYWORDS, Schema, resolve

_ITEM_KEYWORDS = ("items", "additionalItems")
_MEMBER_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "required", "minProperties")
# A schema "shapes" a value if it constrains an object's properties or an array's items.
_SHAPING_KEYWORDS = (*_MEMBER_KEYWORDS, *_ITEM_KEYWORDS, "prefixItems")
_DOCUMENT_KEYWORDS = (*DEFINITION_KEYWORDS, "$schema", "$id")
_MAX_MERGES = 2000  # Merging needs a limit, because anyOf branches multiply and references can form a cycle.


class SchemaTooComplex(Exception):
    """A schema is too complex to merge: it needs too many merges, or one of its parts is not a schema."""


def closed(schema: Schema) -> Schema:
    """Return a copy in which every object that declares properties allows no others, unless it explicitly does.

    The schema must not contain oneOf, so pass it through `restating.enforceable` first. Raises SchemaTooComplex.
    """
    return _Closer(schema).run()


class _Closer:
    """Closes every node in a copy of the schema, after merging the node's parts if several shape its value."""

    def __init__(self, schema: Schema) -> None:
        # Merges read the unmodified schema, since the copy of a definition may already be closed for a plain $ref.
        self._open_root = schema
        self._root = copy.deepcopy(schema)
        self._num_merges = 0

    def run(self) -> Schema:
        pending: list[Any] = [self._root]
        seen: dict[int, Schema] = {}  # Holding each node keeps it alive, so that its id() cannot be reused.
        while pending:
            node = pending.pop()
            if type(node) is dict and id(node) not in seen:
                seen[id(node)] = node
                pending += self._close(node)
        return self._root

    def _close(self, node: Schema) -> list[Any]:
        """Close the value that the node describes, and return the nodes that are to be closed next."""
        referred = resolve(self._root, node.get("$ref"))
        if self._num_shaping_parts(node) > 1:
            return self._merge(node)
        _forbid_other_properties(node, [node])
        return [referred, *_list_at(node, "allOf"), *_list_at(node, "anyOf"), *_member_schemas(node)]

    def _num_shaping_parts(self, node: Schema) -> int:
        """Count the schemas that shape the node's value. All of anyOf counts as one, since one branch is enough."""
        referred = resolve(self._open_root, node.get("$ref"))
        are_shaping = [_shapes(node), self._any_shapes([referred]), self._any_shapes(_list_at(node, "anyOf"))]
        are_shaping += [self._any_shapes([part]) for part in _list_at(node, "allOf")]
        return sum(are_shaping)

    def _any_shapes(self, nodes: list[Any]) -> bool:
        """Return whether any of the nodes shapes a value, itself or through $ref, allOf or anyOf."""
        pending = list(nodes)
        seen = set()
        while pending:
            node = pending.pop()
            if type(node) is not dict or id(node) in seen:
                continue
            if _shapes(node):
                return True
            seen.add(id(node))
            pending += [resolve(self._open_root, node.get("$ref")), *_list_at(node, "allOf"), *_list_at(node, "anyOf")]
        return False

    def _merge(self, node: Schema) -> list[Any]:
        """Merge the node's parts in place, and return the nodes that are to be closed next."""
        kept_keywords: Schema = {name: node.pop(name) for name in _DOCUMENT_KEYWORDS if name in node}
        parts = self._flattened(node)
        node.clear()
        node.update(kept_keywords)
        for part in parts:
            if self._any_shapes(_list_at(part, "anyOf")):
                # Rewrite "A and (B or C)" as "(A and B) or (A and C)". `run` then merges each new branch.
                alternatives = part.pop("anyOf")
                node["anyOf"] = [{"allOf": [*copy.deepcopy(parts), alternative]} for alternative in alternatives]
                return node["anyOf"]

        _lift_properties(node, parts)
        _lift_items(node, parts)
        _forbid_other_properties(node, parts)
        node["allOf"] = parts
        return _member_schemas(node)

    def _flattened(self, node: Any) -> list[Schema]:
        """Return copies of the node's parts: its own keywords, and every schema reached through $ref and allOf."""
        self._num_merges += 1
        if self._num_merges > _MAX_MERGES or type(node) not in (dict, bool):
            raise SchemaTooComplex
        if node is True:
            return []
        if node is False:
            return [{"enum": []}]  # Like the schema `false`, an empty enum accepts nothing.
        left_out = ("$ref", "allOf", *DEFINITION_KEYWORDS)
        own_part = copy.deepcopy({keyword: value for keyword, value in node.items() if keyword not in left_out})
        # The model writes properties in the order declared, so `own_part` goes where the node has "properties".
        parts = [] if "properties" in node else [own_part]
        for keyword, value in node.items():
            if keyword == "properties":
                parts.append(own_part)
            elif keyword == "$ref":
                parts += self._flattened(resolve(self._open_root, value))
            elif keyword == "allOf":
                for member in _list_at(node, "allOf"):
                    parts += self._flattened(member)
        return parts


def _shapes(node: Schema) -> bool:
    """Return whether the node's own keywords constrain an object's properties or an array's items."""
    return any(keyword in node for keyword in _SHAPING_KEYWORDS)


def _lift_properties(node: Schema, parts: list[Schema]) -> None:
    """Move each property's schemas from the parts up into the node, where they are closed together.

    Each part keeps its property names, with the accept-all schema `true`, because its other keywords (such as
    additionalProperties) may depend on them.
    """
    schemas_by_name: dict[str, list[Any]] = {}
    patterns: Schema = {}
    for part in parts:
        for name, schema in _dict_at(part, "properties").items():
            schemas_by_name.setdefault(name, []).append(schema)
            part["properties"][name] = True
        for pattern in _dict_at(part, "patternProperties"):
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
    """Close the node, unless it declares no properties, or its parts allow or need undeclared ones."""
    properties = dict(_dict_at(node, "properties"))
    if not properties and not _dict_at(node, "patternProperties"):
        return
    a_part_allows_others = any(part.get("additionalProperties", False) is not False for part in parts)
    if a_part_allows_others or "additionalProperties" in node:
        return
    min_properties = 0
    for part in parts:
        for name in _list_at(part, "required"):
            if type(name) is str:
                properties.setdefault(name, True)  # A required property must stay allowed even if it is undeclared.
        if type(part.get("minProperties")) is int:
            min_properties = max(min_properties, part["minProperties"])
    can_meet_minimum = min_properties <= len(properties) or bool(node.get("patternProperties"))
    if can_meet_minimum:
        node.update(properties=properties, additionalProperties=False)


def _member_schemas(node: Schema) -> list[Any]:
    """Return the node's schemas for properties and array items. The list may hold non-schemas, which `run` skips."""
    members = [*_dict_at(node, "properties").values(), *_dict_at(node, "patternProperties").values()]
    others = [node.get(keyword) for keyword in ("additionalProperties", *_ITEM_KEYWORDS)]
    return [*members, *others, *_list_at(node, "prefixItems"), *_list_at(node, "items")]


def _all_of(schemas: list[Any]) -> Any:
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def _list_at(node: Schema, keyword: str) -> list[Any]:
    """Return a keyword's list, or an empty one. A value of the wrong type is left for the compiler to report."""
    return node[keyword] if type(node.get(keyword)) is list else []


def _dict_at(node: Schema, keyword: str) -> Schema:
    """Return a keyword's mapping of names to schemas, or an empty one."""
    return node[keyword] if type(node.get(keyword)) is dict else {}
