"""Rewrites or drops the keywords of a JSON schema that constrained decoding cannot enforce.

llguidance compiles the result into a grammar. The grammar may allow more than the original schema, so `validation.py`
checks the finished answer against the original afterwards.

`enforceable` is the entry point. Each of its steps changes one node (the schema, or one nested in it) in place.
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

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"  # A number from 0 to 255.
_IPV4_WITH_PREFIX = rf"^({_OCTET}\.){{3}}{_OCTET}/(3[0-2]|[12]?[0-9])$"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Patterns for formats that pydantic emits and llguidance lacks. Other unknown formats, such as "path", are dropped.
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID.replace("VERSION", version) for version in "1345678"},
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$",
    "fraction": r"^-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?$",
    "ipv4interface": _IPV4_WITH_PREFIX,
    "ipv4network": _IPV4_WITH_PREFIX,
}
# The grammar cannot apply a format to an object's keys, so there "uuid" and "date" need patterns too.
_KEY_PATTERNS = _FORMAT_PATTERNS | {
    "uuid": _UUID.replace("VERSION", "[1-8]"),
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
}
# Matches one token of a regex: an escape, a character class, the opening of a look-around, or a single character.
_REGEX_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9]")
_WORD_BOUNDARIES = (r"\b", r"\B")


def enforceable(schema: Schema) -> Schema:
    """Return a copy without the keywords that llguidance lacks. It may still fail to compile for other reasons."""
    root = copy.deepcopy(schema)
    for node in schemas_in(root, with_definitions=True):
        _restate_one_of(node)
        _restate_format(node)
        _restate_pattern(node)
        _restate_property_names(node, schema)
        _restate_property_counts(node)
        _limit_unique_enum_array(node, schema)
        _declare_conditional_properties(node)
        _restate_unevaluated_properties(node)
        for keyword in _CHECKED_AFTERWARDS:
            node.pop(keyword, None)
    return root


def _restate_one_of(node: Schema) -> None:
    """Turn oneOf into anyOf. Validation checks afterwards that exactly one alternative matches."""
    if "oneOf" in node:
        _add_alternatives(node, node.pop("oneOf"))


def _add_alternatives(node: Schema, alternatives: Any) -> None:
    """Add an anyOf to the node. If it already has one, put the new one under allOf, so that both apply."""
    if "anyOf" in node:
        node["allOf"] = [{"anyOf": alternatives}, *node.get("allOf", [])]
    else:
        node["anyOf"] = alternatives


def _restate_format(node: Schema) -> None:
    """Replace a format that the grammar lacks by a pattern, or drop it if no pattern is known."""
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
    if compiled is None:  # Only loosen a pattern that Python can check afterwards.
        return
    loosened = _loosened(compiled.pattern)
    if loosened != pattern:
        node["pattern"] = loosened
        if not compiled.search(""):  # The original rejects the empty string, but the looser pattern might accept it.
            node.setdefault("minLength", 1)


def _loosened(pattern: str) -> str:
    """Remove the pattern's look-arounds and word boundaries, and replace its back-references by `.*`.

    The result matches everything that the original did, and possibly more.
    """
    kept = []
    depth = 0  # The number of open parentheses in the look-around that is being skipped, or 0 outside one.
    for token in _REGEX_TOKEN.findall(pattern):
        if token.startswith("(?"):  # Only the opening of a look-around is a token that starts like this.
            depth += 1
        elif depth:
            if token == "(":
                depth += 1
            elif token == ")":
                depth -= 1
        elif _BACK_REFERENCE.fullmatch(token):
            kept.append("(?:.*)")
        elif token not in _WORD_BOUNDARIES:
            kept.append(token)
    return "".join(kept)


def _restate_property_names(node: Schema, root: Schema) -> None:
    """Turn propertyNames into `properties` if it lists the allowed keys, and otherwise into `patternProperties`."""
    key_schema = _with_ref_resolved(node.pop("propertyNames", None), root)
    if not key_schema or "properties" in node or "patternProperties" in node:
        return
    value_schema = node.get("additionalProperties", True)
    keys = [key_schema["const"]] if "const" in key_schema else key_schema.get("enum")
    if type(keys) is list:
        key_texts = [key if type(key) is str else json.dumps(key) for key in keys]
        node["properties"] = {key: copy.deepcopy(value_schema) for key in key_texts}
    else:
        pattern = _key_pattern(key_schema)
        if not pattern:
            return
        node["patternProperties"] = {pattern: value_schema}
    node["additionalProperties"] = False


def _key_pattern(key_schema: Schema) -> str | None:
    """Return a pattern for the keys that a propertyNames schema allows, or None if no pattern is known."""
    if type(key_schema.get("pattern")) is str:
        restated = {"pattern": key_schema["pattern"]}
        _restate_pattern(restated)
        return restated["pattern"]
    if "minLength" in key_schema or "maxLength" in key_schema:
        min_length = key_schema.get("minLength", 0)
        max_length = key_schema.get("maxLength", "")  # In a regex, {2,} has no upper bound.
        bounds = f"{min_length},{max_length}"
        return "^.{" + bounds + "}$"
    return _KEY_PATTERNS.get(str(key_schema.get("format")))


def _restate_property_counts(node: Schema) -> None:
    """Drop minProperties and maxProperties above 1, which the grammar cannot enforce if any property is optional."""
    properties = node.get("properties")
    required = node.get("required", [])
    if type(properties) is not dict or type(required) is not list:
        return
    if all(name in required for name in properties):
        return
    min_properties = node.get("minProperties")
    if type(min_properties) is int and min_properties > len(properties):
        node.setdefault("additionalProperties", True)  # The minimum can only be reached with undeclared properties.
    for keyword in ("minProperties", "maxProperties"):
        if type(node.get(keyword)) is int and node[keyword] > 1:
            del node[keyword]


def _limit_unique_enum_array(node: Schema, root: Schema) -> None:
    """Limit an array of unique enum values to the size of the enum.

    The grammar cannot enforce uniqueItems, so without maxItems a model could repeat the values for ever.
    """
    values = _with_ref_resolved(node.get("items"), root).get("enum")
    if node.get("uniqueItems") is True and type(values) is list and "prefixItems" not in node:
        node.setdefault("maxItems", len(values))


def _declare_conditional_properties(node: Schema) -> None:
    """Declare the properties that appear only under then, else or a dependency keyword.

    Those keywords are about to be dropped, and `closing.py` then forbids every undeclared property.
    """
    if type(node.get("properties")) is not dict or node.get("additionalProperties", True) is False:
        return
    rules = [node.get("then"), node.get("else")]
    for keyword in _DEPENDENCY_KEYWORDS:
        if type(node.get(keyword)) is dict:
            # A dependency is either a schema or a list of required property names.
            rules += [{"required": rule} if type(rule) is list else rule for rule in node[keyword].values()]
    for rule in rules:
        if type(rule) is dict:
            for name in [*rule.get("properties", ()), *rule.get("required", ())]:
                node["properties"].setdefault(name, node.get("additionalProperties", True))


def _restate_unevaluated_properties(node: Schema) -> None:
    """Turn unevaluatedProperties into additionalProperties. Drop `false`, which `closing.py` adds anyway."""
    schema = node.pop("unevaluatedProperties", False)
    if schema is not False:
        node.setdefault("additionalProperties", schema)


def _with_ref_resolved(schema: Any, root: Schema) -> Schema:
    """Return a schema's keywords together with those of the schema that its $ref points to."""
    if type(schema) is not dict:
        return {}
    referred = resolve(root, schema.get("$ref"))
    return referred | schema if type(referred) is dict else schema
