"""Finds a review threshold whose precision holds at a stated confidence, by the method Learn then Test.

Calibration stores the threshold. Rows with a lower confidence are marked for review, and the others are accepted.
"""

import math

import numpy as np

from batchrun.quality.graded import Outcomes
from batchrun.quality.metrics import coverage_curve

_MAX_CANDIDATES = 200


def binomial_tail(num_correct: int, num_rows: int, precision: float) -> float:
    """Return the chance that at least so many rows are correct, if each is with a probability of `precision`."""
    if not num_rows or precision == 1:
        return 1.0
    num_wrong = np.arange(num_rows - num_correct + 1)
    ratios_of_binomials = (num_rows - num_wrong[:-1]) / num_wrong[1:]
    log_binomials = np.append(0, np.log(ratios_of_binomials).cumsum())
    log_chances = log_binomials + num_wrong * math.log1p(-precision) + (num_rows - num_wrong) * math.log(precision)
    return float(np.exp(log_chances).sum())


def rows_needed(precision: float, risk: float) -> int | None:
    """Return how many rows pass the test if all are correct, or None for a precision of 1, which no number shows."""
    if precision >= 1:
        return None
    return math.ceil(math.log(risk) / math.log(precision))


def lowest_threshold(planning: Outcomes, testing: Outcomes, precision: float, risk: float) -> float | None:
    """Return the lowest threshold that passes the test, or None if none does.

    The chance is at most `risk` that rows above the result are correct less often than `precision`. The planning rows
    give the candidates. Each is then tested on the other rows, downwards, until one fails. A fixed sequence of tests
    needs no correction for their number.
    """
    candidates = _candidates(planning, precision)
    all_sorted = np.sort(testing.confidences)
    correct_sorted = np.sort(testing.confidences[testing.is_correct])
    lowest_passed = None
    for threshold in candidates:
        num_accepted = len(all_sorted) - int(all_sorted.searchsorted(threshold))
        num_correct = len(correct_sorted) - int(correct_sorted.searchsorted(threshold))
        if binomial_tail(num_correct, num_accepted, precision) > risk:
            break
        lowest_passed = threshold
    return lowest_passed


def _candidates(planning: Outcomes, precision: float) -> list[float]:
    """Return the thresholds to test: from the one that is likeliest to pass, down to 0."""
    curve = coverage_curve(planning, _MAX_CANDIDATES, from_top=True)
    curve[-1] = curve[-1]._replace(threshold=0.0)  # The last candidate accepts every row, also one not yet seen.
    p_values = []
    for point in curve:
        num_correct = round(point.num_rows * point.accuracy)
        p_values.append(binomial_tail(num_correct, point.num_rows, precision))
    start = int(np.argmin(p_values))
    return [point.threshold for point in curve[start:]]
