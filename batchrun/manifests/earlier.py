"""The defaults of releases up to 0.3, which an output that one of them began goes on with."""

from batchrun.requests import Query

EARLIER_MAX_TOKENS = 256


def with_earlier_defaults(query: Query) -> Query:
    """Return the query as those releases asked it, so that its stored row still answers it."""
    if not query.choices and query.settings.max_tokens is None:
        return query.with_settings(max_tokens=EARLIER_MAX_TOKENS)
    return query
