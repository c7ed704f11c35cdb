"""The batch prior: each option's probability, divided by its mean over all of a question's rows."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from batchrun.io.schema import Row
from batchrun.quality import beliefs

_BITS = 256  # The sums are of integers, so that the rows' order cannot change their last bits.

_Group = tuple[str | None, tuple[int, ...]]  # Rows with options of their own share a prior by the options' places.


class Priors:
    def __init__(self, rows: Iterable[Row] = ()) -> None:
        sums, counts = dict[_Group, list[int]](), Counter[_Group]()
        for row in (each for each in rows if each["probabilities"] is not None):
            parts = beliefs.belief(row)
            group, terms = (row["question_id"], parts.shape), np.ldexp(parts, _BITS).ravel().tolist()
            sums[group] = [x + int(y) for x, y in zip(sums.get(group) or [1] * len(terms), terms, strict=True)]
            counts[group] += 1
        self.question_ids = {question_id for question_id, _ in sums}
        self._means = {
            group: np.reshape([math.ldexp(each / counts[group], -_BITS) for each in totals], group[1])
            for group, totals in sums.items()
            if counts[group] >= group[1][1]  # Fewer rows than options would only be told to differ.
        }
        self.num_left = sum(count for group, count in counts.items() if group not in self._means)

    def applied(self, row: Row) -> Row:
        if row["question_id"] not in self.question_ids or row["probabilities"] is None:
            return row
        parts = beliefs.belief(row)
        if (means := self._means.get((row["question_id"], parts.shape))) is None:
            return row
        parts = parts / means
        return beliefs.with_belief(row, parts / parts.sum(1, keepdims=True))
