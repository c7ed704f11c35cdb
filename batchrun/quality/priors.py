"""The batch prior: each option's probability, divided by its mean over all of a question's rows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, grouped
from batchrun.quality.beliefs import Beliefs, beliefs_in, with_beliefs

_DIGITS, _DIGIT_BITS = 8, 32  # The sums are of integers, so that the rows' order cannot change their last bits.

_Group = tuple[str | None, tuple[int, ...]]  # Rows with options of their own share a prior by the options' places.


class Priors:
    def __init__(self, tables: Iterable[pa.Table] = ()) -> None:
        sums, counts = dict[_Group, np.ndarray](), Counter[_Group]()
        for table in tables:
            for rows, beliefs in beliefs_in(table):
                parts = beliefs.parts()
                for group, own in _groups(table, rows, parts):
                    sums[group], counts[group] = sums.get(group, 1) + _exact_sums(parts[own]), counts[group] + len(own)
        self.question_ids = {question_id for question_id, _ in sums}
        self._means = {
            group: np.reshape([math.ldexp(x / counts[group], -_DIGITS * _DIGIT_BITS) for x in totals.flat], group[1])
            for group, totals in sums.items()
            if counts[group] >= group[1][1]  # Fewer rows than options would only be told to differ.
        }
        self.num_left = sum(count for group, count in counts.items() if group not in self._means)

    def applied(self, table: pa.Table) -> pa.Table:
        for rows, beliefs in list(beliefs_in(table)) if self._means else ():
            parts, has_prior = beliefs.parts().copy(), np.zeros(len(rows), bool)
            for group, own in _groups(table, rows, parts):
                if group in self._means:
                    parts[own], has_prior[own] = parts[own] / self._means[group], True
            corrected: Beliefs = beliefs.with_parts(parts / parts.sum(2, keepdims=True))
            table = with_beliefs(table, rows[has_prior], corrected.take(has_prior))
        return table


def _groups(table: pa.Table, rows: np.ndarray, parts: np.ndarray) -> Iterator[tuple[_Group, np.ndarray]]:
    """With their places among the rows."""
    names = column_of(table, "question_id").take(rows)
    return (((names[own[0]].as_py(), parts.shape[1:]), own) for own in grouped(codes_of(names)))


def _exact_sums(parts: np.ndarray) -> np.ndarray:
    """Of Python's integers."""
    sums = np.zeros(parts.shape[1:], object)
    for _ in range(_DIGITS):
        parts, digits = np.modf(np.ldexp(parts, _DIGIT_BITS))
        sums = (sums << _DIGIT_BITS) + digits.astype(np.int64).sum(0).astype(object)
    return sums
