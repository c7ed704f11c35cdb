"""The defaults and rules of releases up to 0.3. An output that one of them began goes on with these."""

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Example, Query
from batchrun.manifests.record import Fields

EARLIER_MAX_TOKENS = 256


def with_earlier_defaults(query: Query, only_reads: bool = False) -> Query:
    """Return the query as those releases asked it, so that its stored row still answers it.

    A row that was wrong is left to be computed again, unless the command `only_reads` the output.
    """
    if not query.generates and (only_reads or not _has_option_that_starts_another(query)):
        query = _without_scored_ending(query)
    if query.generates and query.settings.max_tokens is None:
        return query.with_settings(max_tokens=EARLIER_MAX_TOKENS)
    return query


def with_todays_spellings(fields: Fields) -> Fields:
    """Return a record's fields with the values that only those releases took spelt as they are now."""
    respelt: Fields = {}
    if type(fields.get("rotations")) is bool:
        respelt["rotations"] = "all" if fields["rotations"] else 1
    if fields.get("reason") is False:
        respelt["reason"] = 0
    if fields.get("ignore_eos") == 0:
        respelt["ignore_eos"] = False
    return fields | respelt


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
    """Return the query with text scoring that stops at an option's last token, in its few-shot examples too."""
    examples = []
    for example in query.examples:
        example_query = replace(example.query, scores_ending=False)
        examples.append(Example(example_query, example.answer))
    return replace(query, scores_ending=False, examples=tuple(examples))


class EarlierCell(str):
    """A text in a task's `where`, which those releases read by value only beside a number or a truth value."""

    __hash__ = str.__hash__  # Defining __eq__ would remove it.

    def __eq__(self, other: Any) -> bool:
        return self._compare(operator.eq, other)

    def __ne__(self, other: Any) -> bool:
        return self._compare(operator.ne, other)

    def __lt__(self, other: Any) -> bool:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> bool:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> bool:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> bool:
        return self._compare(operator.ge, other)

    def __bool__(self) -> bool:
        return self.lower() not in ("", "0", "0.0", "false")

    def _compare(self, compare: Callable[[Any, Any], bool], other: Any) -> bool:
        """Compare it as a truth value or a number if `other` is one and it reads as one, and else as text."""
        if type(other) is bool and self.lower() in ("true", "false"):
            return compare(self.lower() == "true", other)
        if type(other) not in (int, float, bool):
            return compare(str(self), other)
        try:
            number = int(self) if self.isdecimal() else float(self)
        except ValueError:
            return compare(str(self), other)
        return compare(number, other)
