"""The defaults of releases up to 0.3, which an output that one of them began goes on with."""

from itertools import pairwise

from msgspec.structs import replace

from batchrun.errors import ErrorCode, RowError
from batchrun.requests import Example, Query

EARLIER_MAX_TOKENS = 256


def with_earlier_defaults(query: Query, only_reads: bool = False) -> Query:
    """Return the query as those releases asked it, so that its stored row still answers it.

    A row that was wrong is left to be computed again, unless the command `only_reads` the output.
    """
    if query.choices and (only_reads or not _has_option_that_starts_another(query)):
        query = _without_scored_ending(query)
    if not query.choices and query.settings.max_tokens is None:
        return query.with_settings(max_tokens=EARLIER_MAX_TOKENS)
    return query


def refuse_as_earlier(query: Query) -> None:
    """Raise the error that those releases stored for a request which now runs."""
    if query.settings.json_schema and query.settings.stop:
        problem = "it cannot be honoured together with stop; keep only one of them"
        raise RowError(ErrorCode.BAD_FIELD, "json_schema", problem)


def _has_option_that_starts_another(query: Query) -> bool:
    """Return whether text scoring needs the end of the reply, without which `good enough` never beats `good`."""
    if not query.scores_ending:
        return False
    options = sorted(set(query.described_options))
    return any(longer.startswith(shorter) for shorter, longer in pairwise(options))


def _without_scored_ending(query: Query) -> Query:
    examples = tuple(Example(replace(example.query, scores_ending=False), example.answer) for example in query.examples)
    return replace(query, scores_ending=False, examples=examples)
