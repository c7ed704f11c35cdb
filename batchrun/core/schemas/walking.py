"""Traverses JSON schemas, and detects those that the compiler would mishandle.

The compiler is llguidance, which turns a schema into a grammar for constrained decoding.
"""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# A chain is a $ref whose target contains another $ref, and so on. The compiler follows it recursively, and overflows
# its stack after a few thousand links.
_MAX_CHAIN_LENGTH = 500
_MAX_EXACT_INTEGER = 2**53  # The compiler stores numbers as 64-bit floats, which round larger integers.
_MAX_SHOWN_DIGITS = 40

_LITERAL_KEYWORDS = ("enum", "const")
# The values of these keywords are plain data, even if they look like schemas.
_DATA_KEYWORDS = (*_LITERAL_KEYWORDS, "default", "examples")
DEFINITION_KEYWORDS = ("$defs", "definitions")
# The values of these keywords map names to schemas.
_MAPPING_KEYWORDS = ("properties", "patternProperties", *DEFINITION_KEYWORDS, "dependentSchemas")


def why_not_compiled(source: str) -> str | None:
    """Return the reason why the schema whose JSON is `source` is unsafe to compile, or None if it is safe."""
    root = json.loads(source)
    for value in _literal_values(root):
        if type(value) is int and abs(value) > _MAX_EXACT_INTEGER:
            shown = str(value)[:_MAX_SHOWN_DIGITS]
            return f"the number {shown} would be rounded, as any beyond 2^53 is; write it as a string"
    has_many_references = source.count('"$ref"') > _MAX_CHAIN_LENGTH  # This cheap test usually avoids the search.
    if has_many_references and _longest_chain(root) > _MAX_CHAIN_LENGTH:
        return f"its $refs lead from one to the next more often than the limit of {_MAX_CHAIN_LENGTH} times; flatten it"
    return None


def resolve(root: Any, reference: Any) -> Any:
    """Return the target of a $ref like "#/$defs/Name". Return None for a missing target or another kind of $ref."""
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
    """Compile a schema's regex, or return None if Python lacks its syntax or would interpret it differently."""
    # Python takes POSIX classes like [[:alpha:]] and intersections like [a-z&&[^x]] for literal characters.
    if "[:" in pattern or "&&" in pattern:
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None


def schemas_in(schema: Any, with_definitions: bool) -> Iterator[Schema]:
    """Yield the schema and every schema nested in it, including those under $defs if `with_definitions` is set.

    The caller may modify a yielded schema, since its children are only looked up afterwards.
    """
    skipped = _DATA_KEYWORDS if with_definitions else _DATA_KEYWORDS + DEFINITION_KEYWORDS
    pending = [schema]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict:
            yield node
            for keyword, value in node.items():
                if keyword in skipped:
                    continue
                if keyword in _MAPPING_KEYWORDS and type(value) is dict:
                    pending += value.values()
                else:
                    pending.append(value)


def _literal_values(root: Any) -> Iterator[Any]:
    """Yield every value inside an enum or a const of the schema, at any depth."""
    for schema in schemas_in(root, with_definitions=True):
        for keyword in _LITERAL_KEYWORDS:
            if keyword in schema:
                yield from _values_in(schema[keyword])


def _values_in(outermost: Any) -> Iterator[Any]:
    """Yield a JSON value and every value nested in it."""
    pending = [outermost]
    while pending:
        value = pending.pop()
        yield value
        if type(value) is dict:
            pending += value.values()
        elif type(value) is list:
            pending += value


def _is_pointer(reference: str) -> bool:
    """Return whether a $ref is a JSON pointer into the schema itself, rather than an anchor or a URL."""
    return reference == "#" or reference.startswith("#/")


def _references_in(schema: Any, with_definitions: bool) -> list[str]:
    return [str(node["$ref"]) for node in schemas_in(schema, with_definitions) if "$ref" in node]


def _longest_chain(root: Any) -> int:
    """Return the length of the longest chain of references.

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
    """Record in `lengths` the length of the longest chain from `start`, and from each pointer reachable from it.

    This depth-first search uses an explicit stack, since a chain may exceed Python's recursion limit.
    """
    path: list[tuple[str, list[str]]] = []  # Each item is a pointer and its targets that have not been visited yet.

    def enter(pointer: str) -> None:
        lengths[pointer] = 0  # This also marks the pointer as visited, so a cycle is followed only once.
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
