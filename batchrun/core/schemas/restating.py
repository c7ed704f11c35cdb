"""Restates or leaves out what a grammar cannot enforce of a JSON schema. The answer is checked for that afterwards."""

import copy
import json
import re
from typing import Any

from batchrun.core.schemas.walking import python_pattern, resolve, schemas_in

Schema = dict[str, Any]

_CHECKED_AFTERWARDS = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("not", "if", "then", "else", "dependentRequired", "dependentSchemas", "dependencies"),
)
_GRAMMAR_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4_WITH_PREFIX = rf"^({_OCTET}\.){{3}}{_OCTET}/(3[0-2]|[12]?[0-9])$"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Formats that pydantic writes. Any other that the grammar lacks, such as path, only describes its string.
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID.replace("VERSION", version) for version in "1345678"},
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$",
    "fraction": r"^-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?$",
    "ipv4interface": _IPV4_WITH_PREFIX,
    "ipv4network": _IPV4_WITH_PREFIX,
}
_KEY_PATTERNS = _FORMAT_PATTERNS | {
    "uuid": _UUID.replace("VERSION", "[1-8]"),
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}
_PATTERN_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def enforceable(schema: Schema) -> Schema:
    """Return a copy that llguidance can compile, as far as that depends on its keywords."""
    root = copy.deepcopy(schema)
    for node in schemas_in(root, with_definitions=True):
        _restate_one_of(node)
        _restate_format(node)
        _restate_pattern(node)
        _restate_property_names(node, schema)
        _restate_property_counts(node)
        _bound_set(node, schema)
        _declare_conditional_properties(node)
        if "unevaluatedProperties" in node:
            others = node.pop("unevaluatedProperties")
            if others is not False:
                node.setdefault("additionalProperties", others)
        for keyword in _CHECKED_AFTERWARDS:
            node.pop(keyword, None)
    return root


def _restate_one_of(node: Schema) -> None:
    if "oneOf" in node:
        _add_alternatives(node, node.pop("oneOf"))


def _add_alternatives(node: Schema, alternatives: Any) -> None:
    if "anyOf" in node:
        node["allOf"] = [{"anyOf": alternatives}, *node.get("allOf", [])]
    else:
        node["anyOf"] = alternatives


def _restate_format(node: Schema) -> None:
    name = node.get("format")
    if type(name) is not str or name in _GRAMMAR_FORMATS:
        return
    del node["format"]
    if name in _FORMAT_PATTERNS:
        node.setdefault("pattern", _FORMAT_PATTERNS[name])
    elif name == "ipvanyaddress":
        _add_alternatives(node, [{"format": "ipv4"}, {"format": "ipv6"}])


def _restate_pattern(node: Schema) -> None:
    """Without its look-arounds and word boundaries, a pattern matches all that it did, and somewhat more."""
    pattern = node.get("pattern")
    compiled = python_pattern(pattern) if type(pattern) is str else None
    if compiled is None:  # It could not be checked afterwards.
        return
    kept = []
    depth = 0  # Of the brackets within a look-around.
    for piece in _PATTERN_PIECE.findall(compiled.pattern):
        if piece.startswith("(?") or (depth and piece == "("):
            depth += 1
        elif depth:
            depth -= piece == ")"
        elif re.fullmatch(r"\\[1-9]", piece):  # A reference to a group.
            kept.append("(?:.*)")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    if "".join(kept) != pattern:
        node["pattern"] = "".join(kept)
        if not compiled.search(""):
            node.setdefault("minLength", 1)


def _restate_property_names(node: Schema, root: Schema) -> None:
    """A mapping's keys become its properties if they can be listed, and else a pattern."""
    names = _own_or_referred(node.pop("propertyNames", None), root)
    if not names or "properties" in node or "patternProperties" in node:
        return
    values = node.get("additionalProperties", True)
    keys = [names["const"]] if "const" in names else names.get("enum")
    if type(keys) is list:
        node["properties"] = {key if type(key) is str else json.dumps(key): copy.deepcopy(values) for key in keys}
    elif pattern := _key_pattern(names):
        node["patternProperties"] = {pattern: values}
    else:
        return
    node["additionalProperties"] = False


def _key_pattern(names: Schema) -> str | None:
    if type(names.get("pattern")) is str:
        restated = {"pattern": names["pattern"]}
        _restate_pattern(restated)
        return restated["pattern"]
    if "minLength" in names or "maxLength" in names:
        return f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return _KEY_PATTERNS.get(str(names.get("format")))


def _restate_property_counts(node: Schema) -> None:
    """Where properties are optional, the grammar can count only as far as one."""
    properties, required = node.get("properties"), node.get("required", [])
    if type(properties) is not dict or type(required) is not list or all(name in required for name in properties):
        return
    least = node.get("minProperties")
    if type(least) is int and least > len(properties):
        node.setdefault("additionalProperties", True)
    for keyword in ("minProperties", "maxProperties"):
        if type(node.get(keyword)) is int and node[keyword] > 1:
            del node[keyword]


def _bound_set(node: Schema, root: Schema) -> None:
    """A set of listed values is no larger than the list, which keeps a model from repeating them without end."""
    values = _own_or_referred(node.get("items"), root).get("enum")
    if node.get("uniqueItems") is True and type(values) is list and "prefixItems" not in node:
        node.setdefault("maxItems", len(values))


def _declare_conditional_properties(node: Schema) -> None:
    """Keep the properties that only a condition names, which would be lost when the object is closed."""
    if type(node.get("properties")) is not dict or node.get("additionalProperties", True) is False:
        return
    conditional = [node.get("then"), node.get("else")]
    for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
        if type(node.get(keyword)) is dict:
            conditional += [{"required": rule} if type(rule) is list else rule for rule in node[keyword].values()]
    for rule in conditional:
        if type(rule) is dict:
            for name in [*rule.get("properties", ()), *rule.get("required", ())]:
                node["properties"].setdefault(name, node.get("additionalProperties", True))


def _own_or_referred(schema: Any, root: Schema) -> Schema:
    if type(schema) is not dict:
        return {}
    referred = resolve(root, schema.get("$ref"))
    return referred | schema if type(referred) is dict else schema
