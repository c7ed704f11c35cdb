"""Restates or leaves out what a grammar cannot enforce of a JSON schema. The answer is checked for that afterwards.

The grammar is llguidance's, which constrains decoding. `enforceable` is the entry point, and each of its steps changes
one node of the schema in place.
"""

import copy
import json
import re
from typing import Any

from batchrun.core.schemas.walking import Schema, python_pattern, resolve, schemas_in

_DEPENDENCY_KEYWORDS = ("dependentRequired", "dependentSchemas", "dependencies")
_CONDITION_KEYWORDS = ("not", "if", "then", "else")
_ARRAY_KEYWORDS = ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems")
_CHECKED_AFTERWARDS = _ARRAY_KEYWORDS + _CONDITION_KEYWORDS + _DEPENDENCY_KEYWORDS
# The formats that llguidance enforces by itself.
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
# A key has no format in a grammar, so these need patterns too.
_KEY_PATTERNS = _FORMAT_PATTERNS | {
    "uuid": _UUID.replace("VERSION", "[1-8]"),
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}
# One piece of a pattern: an escape, a character class, the opening of a look-around, or a single character.
_PATTERN_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9]")
_WORD_BOUNDARIES = (r"\b", r"\B")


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
        _restate_unevaluated_properties(node)
        for keyword in _CHECKED_AFTERWARDS:
            node.pop(keyword, None)
    return root


def _restate_one_of(node: Schema) -> None:
    """Turn oneOf into anyOf. That only one alternative fits is checked afterwards."""
    if "oneOf" in node:
        _add_alternatives(node, node.pop("oneOf"))


def _add_alternatives(node: Schema, alternatives: Any) -> None:
    """Require one of the alternatives, besides one of any that the node already has."""
    if "anyOf" in node:
        node["allOf"] = [{"anyOf": alternatives}, *node.get("allOf", [])]
    else:
        node["anyOf"] = alternatives


def _restate_format(node: Schema) -> None:
    """Replace a format that the grammar lacks by a pattern, or drop it if we have none."""
    name = node.get("format")
    if type(name) is not str or name in _GRAMMAR_FORMATS:
        return
    del node["format"]
    if name in _FORMAT_PATTERNS:
        node.setdefault("pattern", _FORMAT_PATTERNS[name])
    elif name == "ipvanyaddress":
        _add_alternatives(node, [{"format": "ipv4"}, {"format": "ipv6"}])


def _restate_pattern(node: Schema) -> None:
    """Replace a pattern by a looser one that a grammar can follow."""
    pattern = node.get("pattern")
    compiled = python_pattern(pattern) if type(pattern) is str else None
    if compiled is None:  # It could not be checked afterwards.
        return
    loosened = _loosened(compiled.pattern)
    if loosened != pattern:
        node["pattern"] = loosened
        if not compiled.search(""):
            node.setdefault("minLength", 1)


def _loosened(pattern: str) -> str:
    """Return the pattern without its look-arounds, word boundaries and back-references.

    It matches all that it did, and somewhat more.
    """
    kept = []
    depth = 0  # Of the brackets within a look-around.
    for piece in _PATTERN_PIECE.findall(pattern):
        if piece.startswith("(?"):
            depth += 1
        elif depth:
            if piece == "(":
                depth += 1
            elif piece == ")":
                depth -= 1
        elif _BACK_REFERENCE.fullmatch(piece):
            kept.append("(?:.*)")
        elif piece not in _WORD_BOUNDARIES:
            kept.append(piece)
    return "".join(kept)


def _restate_property_names(node: Schema, root: Schema) -> None:
    """Turn the rule for a mapping's keys into properties if the keys can be listed, and else into a pattern."""
    names = _own_or_referred(node.pop("propertyNames", None), root)
    if not names or "properties" in node or "patternProperties" in node:
        return
    value_schema = node.get("additionalProperties", True)
    keys = [names["const"]] if "const" in names else names.get("enum")
    if type(keys) is list:
        key_texts = [key if type(key) is str else json.dumps(key) for key in keys]
        node["properties"] = {key: copy.deepcopy(value_schema) for key in key_texts}
    else:
        pattern = _key_pattern(names)
        if not pattern:
            return
        node["patternProperties"] = {pattern: value_schema}
    node["additionalProperties"] = False


def _key_pattern(names: Schema) -> str | None:
    """Return a pattern for the keys that a propertyNames schema allows, or None if we have none."""
    if type(names.get("pattern")) is str:
        restated = {"pattern": names["pattern"]}
        _restate_pattern(restated)
        return restated["pattern"]
    if "minLength" in names or "maxLength" in names:
        min_length = names.get("minLength", 0)
        max_length = names.get("maxLength", "")
        bounds = f"{min_length},{max_length}"
        return "^.{" + bounds + "}$"
    return _KEY_PATTERNS.get(str(names.get("format")))


def _restate_property_counts(node: Schema) -> None:
    """Drop bounds above one on the number of properties, which the grammar cannot count where some are optional."""
    properties = node.get("properties")
    required = node.get("required", [])
    if type(properties) is not dict or type(required) is not list:
        return
    if all(name in required for name in properties):
        return
    min_properties = node.get("minProperties")
    if type(min_properties) is int and min_properties > len(properties):
        node.setdefault("additionalProperties", True)
    for keyword in ("minProperties", "maxProperties"):
        if type(node.get(keyword)) is int and node[keyword] > 1:
            del node[keyword]


def _bound_set(node: Schema, root: Schema) -> None:
    """Limit a set of listed values to the length of the list, so that a model cannot repeat them without end."""
    values = _own_or_referred(node.get("items"), root).get("enum")
    if node.get("uniqueItems") is True and type(values) is list and "prefixItems" not in node:
        node.setdefault("maxItems", len(values))


def _declare_conditional_properties(node: Schema) -> None:
    """Keep the properties that only a condition names, which would be lost when the object is closed."""
    if type(node.get("properties")) is not dict or node.get("additionalProperties", True) is False:
        return
    rules = [node.get("then"), node.get("else")]
    for keyword in _DEPENDENCY_KEYWORDS:
        if type(node.get(keyword)) is dict:
            rules += [{"required": rule} if type(rule) is list else rule for rule in node[keyword].values()]
    for rule in rules:
        if type(rule) is dict:
            for name in [*rule.get("properties", ()), *rule.get("required", ())]:
                node["properties"].setdefault(name, node.get("additionalProperties", True))


def _restate_unevaluated_properties(node: Schema) -> None:
    """Turn unevaluatedProperties into additionalProperties. False is dropped, since objects are closed anyway."""
    schema = node.pop("unevaluatedProperties", False)
    if schema is not False:
        node.setdefault("additionalProperties", schema)


def _own_or_referred(schema: Any, root: Schema) -> Schema:
    """Return a schema's keywords together with those of the schema that its $ref points to."""
    if type(schema) is not dict:
        return {}
    referred = resolve(root, schema.get("$ref"))
    return referred | schema if type(referred) is dict else schema
