"""Walks a JSON schema, and finds what a grammar's compiler would get wrong about it."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MOST_REFERENCES = 500  # In one chain. The compiler recurses along it, and its stack holds a few thousand.
_LARGEST_EXACT = 2**53  # The compiler keeps numbers as floats.
_LITERALS = ("enum", "const")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


def why_not_compiled(source: str) -> str | None:
    root = json.loads(source)
    for value in (each[name] for each in schemas_in(root, True) for name in _LITERALS if name in each):
        for number in (each for each in _values_in(value) if type(each) is int and abs(each) > _LARGEST_EXACT):
            return f"the number {str(number)[:40]} would be rounded, as any beyond 2^53 is; write it as a string"
    if source.count('"$ref"') > MOST_REFERENCES and _longest_chain(root) > MOST_REFERENCES:
        return f"its $refs lead from one to the next more often than the limit of {MOST_REFERENCES} times; flatten it"
    return None


def resolve(root: Any, reference: Any) -> Any:
    """Return what a $ref points to, or None unless it is a pointer into the schema itself."""
    if type(reference) is not str or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for escaped in unquote(reference).split("/")[1:]:
        members = {str(index): item for index, item in enumerate(node)} if type(node) is list else node
        node = members.get(escaped.replace("~1", "/").replace("~0", "~")) if type(members) is dict else None
    return node


def python_pattern(pattern: str) -> re.Pattern[str] | None:
    """Return the compiled pattern, or None if it uses syntax that Python lacks or reads otherwise."""
    if "[:" in pattern or "&&" in pattern:
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None


def _values_in(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        waiting += value.values() if type(value) is dict else value if type(value) is list else ()


def schemas_in(schema: Any, with_definitions: bool) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        if type(node := waiting.pop()) is list:
            waiting += node
        elif type(node) is dict:
            yield node
            for name, value in node.items():
                if name not in (*_LITERALS, "default", "examples") and (with_definitions or name not in _BY_NAME[2:4]):
                    waiting += value.values() if name in _BY_NAME and type(value) is dict else [value]


def _longest_chain(root: Any) -> int:
    """A reference that is not a pointer could lead anywhere, so each of those counts as one more link."""

    def references_at(pointer: str) -> list[str]:
        node = resolve(root, pointer)
        return [x for each in schemas_in(node, False) if (x := str(each.get("$ref"))) == "#" or x.startswith("#/")]

    every = {str(each["$ref"]) for each in schemas_in(root, True) if "$ref" in each}
    lengths: dict[str, int] = {}
    for start in ("#", *sorted(each for each in every if each.startswith("#/"))):
        path = [] if start in lengths else [(start, references_at(start))]
        lengths.setdefault(start, 0)
        while path:
            pointer, onward = path[-1]
            if not onward:
                path.pop()
                if path:
                    lengths[path[-1][0]] = max(lengths[path[-1][0]], lengths[pointer] + 1)
            elif (target := onward.pop()) in lengths:
                lengths[pointer] = max(lengths[pointer], lengths[target] + 1)
            else:
                lengths[target] = 0
                path.append((target, references_at(target)))
    return max(lengths.values()) + sum(not each.startswith("#/") for each in every - {"#"})
