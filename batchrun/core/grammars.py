"""Compiles a JSON schema or a regular expression into a grammar for llguidance, which constrains decoding.

It imports no torch, so a request can be checked before any model is loaded.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.schemas.closing import TooInvolved, closed
from batchrun.core.schemas.restating import enforceable
from batchrun.core.schemas.walking import why_not_compiled

# With no white space to write, a model cannot spend its tokens on it. No keyword may be passed over either.
_COMPACT_AND_STRICT: Any = {
    "item_separator": ",",
    "key_separator": ":",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "lenient": False,
    "coerce_one_of": False,
}


@lru_cache(maxsize=1024)
def grammar_for(field: str, source: str) -> str:
    """Return the grammar for the value `source` of a request's `field`, which is "json_schema" or "regex".

    Raises RowError unless all of the source can be enforced while decoding, or checked afterwards.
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
    problem = one_line(Exception(problems[0]))
    raise RowError(ErrorCode.BAD_FIELD, field, f"it cannot be enforced ({problem}); fix or simplify it")


def _versions_of_schema(source: str) -> Iterator[str]:
    """Yield the schema with closed objects, and then with open ones, for the few that llguidance cannot merge."""
    try:
        restated = enforceable(json.loads(source))
    except (TypeError, RecursionError):  # It is malformed, and the compiler will say how.
        yield source
        return
    with suppress(TooInvolved, RecursionError):
        yield json.dumps(closed(restated))
    yield source  # A reference may lead into a keyword that has been restated.
    yield json.dumps(restated)


def _compiled(field: str, source: str) -> tuple[str, list[str]]:
    """Return the grammar, and what is wrong with it."""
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
