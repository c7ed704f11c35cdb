"""The defaults of releases up to 0.3, which an output that one of them began goes on with."""

import contextlib
import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Example, Query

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


def _by_value(compare: Callable[[Any, Any], bool]) -> Any:
    def compared(cell: str, other: Any) -> bool:
        if type(other) is bool and cell.lower() in ("true", "false"):
            return compare(cell.lower() == "true", other)
        with contextlib.suppress(ValueError):
            if type(other) in (int, float, bool):
                return compare(int(cell) if cell.isdecimal() else float(cell), other)
        return compare(str(cell), other)

    return compared


class EarlierCell(str):
    """A text in a task's `where`, which those releases read by value only beside a number or a truth value."""

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _by_value, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return self.lower() not in ("", "0", "0.0", "false")
