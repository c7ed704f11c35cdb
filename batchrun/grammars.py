"""From a JSON schema or a regular expression to llguidance's grammar. No torch."""

from functools import lru_cache
from typing import Any

from batchrun.errors import ErrorCode, RowError, one_line
from batchrun.schemas import why_not_compiled

# With no white space to write, a model cannot spend its tokens on it. No keyword may be passed over either.
_COMPACT_AND_STRICT: Any = {
    **{"item_separator": ",", "key_separator": ":", "whitespace_flexible": False, "whitespace_pattern": None},
    **{"lenient": False, "coerce_one_of": False},
}


@lru_cache(maxsize=1024)
def grammar_for(field: str, source: str) -> str:
    """`field` is json_schema or regex. Raises RowError unless all of the source can be enforced."""
    from llguidance import LLMatcher

    if field == "json_schema" and (problem := why_not_compiled(source)):
        raise RowError(ErrorCode.BAD_FIELD, field, problem)
    try:
        if field == "regex":
            grammar = LLMatcher.grammar_from_regex(source)
        else:
            grammar = LLMatcher.grammar_from_json_schema(source, overrides=_COMPACT_AND_STRICT)
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        problems = [str(error)]
    if problems:
        problem = one_line(Exception(problems[0]))
        raise RowError(ErrorCode.BAD_FIELD, field, f"it cannot be enforced ({problem}); mend or simplify it")
    return grammar
