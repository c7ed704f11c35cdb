"""Predicts how many rows a test of some size would let a student take, if its own probabilities are right.

A larger test costs more of the model's answers, and proves more. No promise rests on a forecast.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from batchrun.quality.students.bounds import BASE_SHARE_OF_DELTA, USED_SHARE_OF_BASE
from batchrun.quality.students.promises import Promise, are_confident

_MIN_TEST_ROWS = 128  # A smaller test's result varies so much that it often has to be extended.
_NUM_SIZES_TRIED = 24


class Prospect(NamedTuple):
    """What is expected of a test."""

    test_rows: int
    is_taken: np.ndarray  # Which rows of the pool the student would take.
    rows_saved: float  # How many of all the open rows the model would not have to answer.


class Stake(NamedTuple):
    """What is known about one promise."""

    promise: Promise
    known_base: int  # The part of its base that is among the rows which are not open.
    base_rate: float  # The share of the open rows that are expected to be in its base.
    optimism: float = 1.0  # The student's errors, as a multiple of those that it expects.


class Forecast:
    """Forecasts from the pool, which is a random part of the open rows that the student has read."""

    def __init__(
        self, probabilities: np.ndarray, stakes: Sequence[Stake], choices: Sequence[str], num_open: int
    ) -> None:
        self._stakes = stakes
        self._num_open = num_open
        self._is_confident = are_confident(probabilities)
        # For each promise and row: the share of rows that are errors if the student takes those up to that row's risk.
        self._error_rates = []
        for stake in stakes:
            risks = np.where(self._is_confident, stake.promise.risks(probabilities, choices).clip(min=0), 0)
            order = np.argsort(risks, kind="stable")
            error_rates = np.empty(len(risks))
            error_rates[order] = stake.optimism * risks[order].cumsum() / len(risks)
            self._error_rates.append(error_rates)

    def best(self, delta: float, min_test_rows: int = _MIN_TEST_ROWS) -> Prospect:
        """Return the test that saves the most rows. `delta` is each promise's chance of failure."""
        sizes = np.geomspace(min(min_test_rows, self._num_open), self._num_open, _NUM_SIZES_TRIED).round().astype(int)
        prospects = (self._prospect(size, delta) for size in sizes.tolist())
        return max(prospects, key=lambda prospect: prospect.rows_saved)

    def _prospect(self, test_rows: int, delta: float) -> Prospect:
        is_taken = self._is_confident.copy()
        for stake, error_rates in zip(self._stakes, self._error_rates, strict=True):
            is_taken &= error_rates <= self._provable_error_rate(stake, test_rows, delta)
        return Prospect(test_rows, is_taken, float(is_taken.mean()) * (self._num_open - test_rows))

    def _provable_error_rate(self, stake: Stake, test_rows: int, delta: float) -> float:
        """Return the share of the open rows that can be errors, by a normal approximation of `bounds.py`."""
        base_rate = stake.base_rate
        if stake.promise.option is not None:
            base_rate = self._low_count(base_rate, test_rows, BASE_SHARE_OF_DELTA * delta) / test_rows
            delta *= 1 - BASE_SHARE_OF_DELTA
        base = stake.known_base + max(base_rate, 0) * self._num_open
        allowed_rate = stake.promise.max_errors(USED_SHARE_OF_BASE * base) / max(self._num_open - test_rows, 1)
        num_tolerated = math.floor(self._low_count(min(allowed_rate, 1), test_rows, delta))
        return max(num_tolerated + 1, 0) / (test_rows + 1)

    def _low_count(self, rate: float, test_rows: int, delta: float) -> float:
        """Return the count that a sample falls below with probability `delta`, if this share of the rows count."""
        variance = test_rows * rate * (1 - rate) * (1 - test_rows / self._num_open)
        return test_rows * rate + NormalDist().inv_cdf(delta) * math.sqrt(variance) - 0.25
