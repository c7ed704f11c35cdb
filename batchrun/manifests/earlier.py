"""Reproduces the defaults and rules of batchrun 0.3 and earlier, for output folders that those releases started.

A stored result is matched to its request by a hash of the query, so the query must be built as it was then.
"""

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Example, Query
from batchrun.manifests.record import Fields

EARLIER_MAX_TOKENS = 256  # The default of max_tokens in those releases.


def with_earlier_defaults(query: Query, only_reads: bool = False) -> Query:
    """Return the query as releases up to 0.3 built it, so that its stored result still matches.

    Those releases scored an option's text without the end of the reply, which is wrong if one option is a prefix of
    another. Such a query keeps today's scoring and so is computed again, unless the command `only_reads` the output.
    """
    if not query.generates:
        needs_recomputing = not only_reads and _has_option_that_starts_another(query)
        if not needs_recomputing:
            query = _without_scored_ending(query)
    if query.generates and query.settings.max_tokens is None:
        return query.with_settings(max_tokens=EARLIER_MAX_TOKENS)
    return query


def with_todays_spellings(fields: Fields) -> Fields:
    """Convert values that only releases up to 0.3 accepted, such as `rotations: true`, to their current form."""
    respelt: Fields = {}
    if type(fields.get("rotations")) is bool:
        respelt["rotations"] = "all" if fields["rotations"] else 1
    if fields.get("reason") is False:
        respelt["reason"] = 0
    if fields.get("ignore_eos") == 0:
        respelt["ignore_eos"] = False
    return fields | respelt


def refuse_as_earlier(query: Query) -> None:
    """Raise the error that releases up to 0.3 stored for `json_schema` with `stop`, which is now allowed."""
    if query.settings.json_schema and query.settings.stop:
        problem = "it cannot be honoured together with stop; keep only one of them"
        raise RowError(ErrorCode.BAD_FIELD, "json_schema", problem)


def _has_option_that_starts_another(query: Query) -> bool:
    """Return whether the query scores the end of the reply and has an option that is a prefix of another.

    Without the end of the reply in the score, `good enough` could never beat `good`.
    """
    if not query.scores_ending:
        return False
    options = sorted(set(query.described_options))  # Sorting puts a prefix directly before an option that extends it.
    return any(longer.startswith(shorter) for shorter, longer in pairwise(options))


def _without_scored_ending(query: Query) -> Query:
    """Return the query with text scoring that stops at an option's last token, in its few-shot examples too."""
    examples = []
    for example in query.examples:
        example_query = replace(example.query, scores_ending=False)
        examples.append(Example(example_query, example.answer))
    return replace(query, scores_ending=False, examples=tuple(examples))


class EarlierCell(str):
    """A string cell that behaves as it did in a task's `where` filter in releases up to 0.3.

    It is converted only when compared with a number or a boolean. So "10" > 9 is true, but "10" > "9" is false.
    """

    __hash__ = str.__hash__  # Defining __eq__ would otherwise make the class unhashable.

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
        """Compare as a boolean or a number if `other` is one and this text parses as one, and otherwise as text."""
        if type(other) is bool and self.lower() in ("true", "false"):
            return compare(self.lower() == "true", other)
        if type(other) not in (int, float, bool):
            return compare(str(self), other)
        try:
            number = int(self) if self.isdecimal() else float(self)
        except ValueError:
            return compare(str(self), other)
        return compare(number, other)
