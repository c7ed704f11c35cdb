"""Walks a JSON schema, and finds what a grammar's compiler would get wrong about it."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MAX_CHAIN = 500  # References in one chain. The compiler recurses along it, and its stack holds a few thousand.
_LARGEST_EXACT = 2**53  # The compiler keeps numbers as floats.
_MAX_SHOWN_DIGITS = 40

_LITERAL_KEYWORDS = ("enum", "const")
_DATA_KEYWORDS = (*_LITERAL_KEYWORDS, "default", "examples")  # Their values are data, however like a schema.
DEFINITION_KEYWORDS = ("$defs", "definitions")
# Their values map names to schemas.
_MAPPING_KEYWORDS = ("properties", "patternProperties", *DEFINITION_KEYWORDS, "dependentSchemas")


def why_not_compiled(source: str) -> str | None:
    """Return why the schema in `source` must not be given to the compiler, or None if it may be."""
    root = json.loads(source)
    for value in _literal_values(root):
        if type(value) is int and abs(value) > _LARGEST_EXACT:
            shown = str(value)[:_MAX_SHOWN_DIGITS]
            return f"the number {shown} would be rounded, as any beyond 2^53 is; write it as a string"
    if source.count('"$ref"') > _MAX_CHAIN and _longest_chain(root) > _MAX_CHAIN:
        return f"its $refs lead from one to the next more often than the limit of {_MAX_CHAIN} times; flatten it"
    return None


def resolve(root: Any, reference: Any) -> Any:
    """Return what a $ref points to, or None unless it is a pointer into the schema itself."""
    if type(reference) is not str or not _is_pointer(reference):
        return None
    node = root
    for escaped_key in unquote(reference).split("/")[1:]:
        if type(node) is list:
            node = {str(index): item for index, item in enumerate(node)}
        if type(node) is not dict:
            return None
        key = escaped_key.replace("~1", "/").replace("~0", "~")  # The two escapes of a JSON pointer.
        node = node.get(key)
    return node


def python_pattern(pattern: str) -> re.Pattern[str] | None:
    """Return the compiled pattern, or None if it uses syntax that Python lacks or reads otherwise."""
    if "[:" in pattern or "&&" in pattern:
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None


def schemas_in(schema: Any, with_definitions: bool) -> Iterator[Schema]:
    """Yield the schema and all that are nested in it. The caller may change one before its children are visited."""
    skipped = _DATA_KEYWORDS if with_definitions else _DATA_KEYWORDS + DEFINITION_KEYWORDS
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        if type(node) is list:
            waiting += node
        elif type(node) is dict:
            yield node
            for keyword, value in node.items():
                if keyword in skipped:
                    continue
                if keyword in _MAPPING_KEYWORDS and type(value) is dict:
                    waiting += value.values()
                else:
                    waiting.append(value)


def _literal_values(root: Any) -> Iterator[Any]:
    """Yield every value that stands in an enum or a const of the schema, at any depth."""
    for schema in schemas_in(root, with_definitions=True):
        for keyword in _LITERAL_KEYWORDS:
            if keyword in schema:
                yield from _values_in(schema[keyword])


def _values_in(outermost: Any) -> Iterator[Any]:
    """Yield a JSON value and all that are nested in it."""
    waiting = [outermost]
    while waiting:
        value = waiting.pop()
        yield value
        if type(value) is dict:
            waiting += value.values()
        elif type(value) is list:
            waiting += value


def _is_pointer(reference: str) -> bool:
    """Return whether a $ref is a JSON pointer into the schema itself, rather than an anchor or a URL."""
    return reference == "#" or reference.startswith("#/")


def _references_in(schema: Any, with_definitions: bool) -> list[str]:
    return [str(node["$ref"]) for node in schemas_in(schema, with_definitions) if "$ref" in node]


def _longest_chain(root: Any) -> int:
    """Return the most references that lead from one to the next.

    A reference that is not a pointer could lead anywhere, so each of those counts as one more link.
    """
    references = set(_references_in(root, with_definitions=True))
    pointers = set(filter(_is_pointer, references))
    lengths: dict[str, int] = {}
    for start in ("#", *sorted(pointers)):
        if start not in lengths:
            _measure_chains(root, start, lengths)
    return max(lengths.values()) + len(references - pointers)


def _measure_chains(root: Any, start: str, lengths: dict[str, int]) -> None:
    """Enter into `lengths` the longest chain from `start`, and from each pointer that it leads to.

    This is a depth-first search with a stack of its own, since a chain may be longer than Python's stack allows.
    """
    path: list[tuple[str, list[str]]] = []  # Each pointer, with the targets that it has yet to visit.

    def enter(pointer: str) -> None:
        lengths[pointer] = 0
        references = _references_in(resolve(root, pointer), with_definitions=False)
        path.append((pointer, list(filter(_is_pointer, references))))

    enter(start)
    while path:
        pointer, targets = path[-1]
        if targets:
            target = targets.pop()
            if target in lengths:
                lengths[pointer] = max(lengths[pointer], lengths[target] + 1)
            else:
                enter(target)
        else:
            path.pop()
            if path:
                parent, _ = path[-1]
                lengths[parent] = max(lengths[parent], lengths[pointer] + 1)
