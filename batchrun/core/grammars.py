"""Compiles a JSON schema or a regular expression into a grammar for llguidance, which constrains decoding.

It imports no torch, so a request can be checked before any model is loaded.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.schemas.closing import SchemaTooComplex, closed
from batchrun.core.schemas.restating import enforceable
from batchrun.core.schemas.walking import why_not_compiled

# Options for llguidance. Forbid white space between JSON tokens, so that the model cannot waste its budget on it. One
# space may follow a separator, though: a model that is denied it may write nonsense, such as ", " for a name. Also fail
# on a schema keyword that cannot be enforced, rather than ignore or approximate it.
_COMPACT_AND_STRICT: Any = {
    "item_separator": ", ?",
    "key_separator": ": ?",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "lenient": False,
    "coerce_one_of": False,
}


@lru_cache(maxsize=1024)
def grammar_for(field: str, source: str) -> str:
    """Compile `source`, the text of a JSON schema or a regex. `field` says which: "json_schema" or "regex".

    Raises RowError unless every constraint can be enforced while decoding, or checked afterwards.
    """
    if field == "json_schema":
        problem = why_not_compiled(source)
        if problem:
            raise RowError(ErrorCode.BAD_FIELD, field, problem)
    versions = [source] if field == "regex" else _versions_of_schema(source)
    for version in versions:
        grammar, problems = _compiled(field, version)
        if not problems:
            return grammar
    problem = one_line(Exception(problems[0]))  # Report the first problem of the last version tried.
    raise RowError(ErrorCode.BAD_FIELD, field, f"it cannot be enforced ({problem}); fix or simplify it")


def _versions_of_schema(source: str) -> Iterator[str]:
    """Yield versions of a schema to try compiling, best first.

    `enforceable` rewrites or drops the keywords that llguidance cannot enforce, and `closed` forbids properties that
    the schema does not declare. The versions that allow them are fallbacks for the few schemas that cannot be closed,
    or that llguidance cannot merge once they are.
    """
    try:
        restated = enforceable(json.loads(source))
    except (TypeError, RecursionError):  # It is malformed, and the compiler will say how.
        yield source
        return
    with suppress(SchemaTooComplex, RecursionError):
        yield json.dumps(closed(restated))
    yield source  # Try the original too, because a $ref may point inside a keyword that `enforceable` rewrote.
    yield json.dumps(restated)


def _compiled(field: str, source: str) -> tuple[str, list[str]]:
    """Return the grammar and llguidance's errors and warnings about it. The list is empty if it is usable."""
    from llguidance import LLMatcher

    try:
        if field == "regex":
            grammar = LLMatcher.grammar_from_regex(source)
        else:
            grammar = LLMatcher.grammar_from_json_schema(source, overrides=_COMPACT_AND_STRICT)
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
        return grammar, problems
    except ValueError as error:
        return "", [str(error)]
