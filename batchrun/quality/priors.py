"""Applies the batch prior: each option's probability is divided by its mean over all of a question's rows.

This removes a model's overall bias towards some options. It needs no labelled data.

Probabilities are handled as [rows, parts, options]. A multi-label question has one yes/no part for each label, and any
other question has a single part.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, grouped
from batchrun.quality.decisions import probabilities_in, with_probabilities

# Probabilities are summed in fixed point, with 8 base-2**32 digits (256 bits) after the point.
_NUM_DIGITS = 8
_DIGIT_BITS = 32


class _Group(NamedTuple):
    """The key of the rows that share a prior. The prior is per option position, even if the options' texts differ."""

    question_id: str | None
    num_parts: int
    num_options: int


class Priors:
    """The mean probabilities of each question, from one pass over its rows."""

    def __init__(self, tables: Iterable[pa.Table] = ()) -> None:
        sums: dict[_Group, np.ndarray] = {}
        row_counts = Counter[_Group]()
        for table in tables:
            for rows, probabilities in probabilities_in(table):
                parts = probabilities.parts()
                for group, positions in _groups(table, rows, parts):
                    # Start each sum at 1 (2**-256 in fixed point), so that `apply` never divides by zero.
                    sums[group] = sums.get(group, 1) + _fixed_point_sums(parts[positions])
                    row_counts[group] += len(positions)

        self.question_ids = {group.question_id for group in sums}
        self.num_left = 0  # The number of rows that get no prior, because their group is too small.
        self._means: dict[_Group, np.ndarray] = {}  # Each is [parts, options].
        for group, num_rows in row_counts.items():
            if num_rows >= group.num_options:
                self._means[group] = _means_of(sums[group], num_rows)
            else:  # With fewer rows than options, a prior would only force the rows towards different answers.
                self.num_left += num_rows

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the table with its probabilities divided by their priors, and normalised again."""
        if not self._means:
            return table
        for rows, probabilities in list(probabilities_in(table)):
            parts = probabilities.parts().copy()
            has_prior = np.zeros(len(rows), bool)
            for group, positions in _groups(table, rows, parts):
                if group in self._means:
                    parts[positions] /= self._means[group]
                    has_prior[positions] = True
            corrected = probabilities.with_parts(parts / parts.sum(axis=2, keepdims=True))
            table = with_probabilities(table, rows[has_prior], corrected.take(has_prior))
        return table


def _groups(table: pa.Table, rows: np.ndarray, parts: np.ndarray) -> Iterator[tuple[_Group, np.ndarray]]:
    """Yield each group among these rows of the table, with the positions of its members in `rows`."""
    question_ids = column_of(table, "question_id").take(rows)
    _, num_parts, num_options = parts.shape
    for positions in grouped(codes_of(question_ids)):
        question_id = question_ids[positions[0]].as_py()
        yield _Group(question_id, num_parts, num_options), positions


def _fixed_point_sums(parts: np.ndarray) -> np.ndarray:
    """Sum [rows, parts, options] over the rows, in fixed point, and return Python integers.

    Unlike floating-point addition, integer addition gives the same bits in any row order.
    """
    sums = np.zeros(parts.shape[1:], object)
    remainders = parts
    for _ in range(_NUM_DIGITS):
        # Shift the next digit in front of the point, and split it from the remaining fraction.
        remainders, digits = np.modf(np.ldexp(remainders, _DIGIT_BITS))
        digit_sums = digits.astype(np.int64).sum(axis=0)
        sums = (sums << _DIGIT_BITS) + digit_sums.astype(object)
    return sums


def _means_of(fixed_point_sums: np.ndarray, num_rows: int) -> np.ndarray:
    means = [math.ldexp(total / num_rows, -_NUM_DIGITS * _DIGIT_BITS) for total in fixed_point_sums.flat]
    return np.reshape(means, fixed_point_sums.shape)
