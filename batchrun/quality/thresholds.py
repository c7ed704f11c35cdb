"""Finds a confidence threshold above which answers reach a target precision, by the Learn then Test method.

Calibration stores the threshold. Rows with a lower confidence are marked for human review, and the others are accepted.
`precision` is the fraction of accepted rows that must be correct. `risk` is the significance level of the binomial test
that a threshold must pass: the allowed chance that it passes although its true precision is lower.
"""

import math

import numpy as np

from batchrun.quality.graded import Outcomes
from batchrun.quality.metrics import coverage_curve

_MAX_CANDIDATES = 200


def binomial_tail(num_correct: int, num_rows: int, precision: float) -> float:
    """Return the test's p-value: P(X >= num_correct), where X ~ Binomial(num_rows, precision)."""
    if not num_rows or precision == 1:
        return 1.0
    num_wrong = np.arange(num_rows - num_correct + 1)
    # Build log C(n, k) for each number k of wrong rows, from C(n, k + 1) / C(n, k) = (n - k) / (k + 1).
    ratios_of_binomials = (num_rows - num_wrong[:-1]) / num_wrong[1:]
    log_binomials = np.append(0, np.log(ratios_of_binomials).cumsum())
    log_chances = log_binomials + num_wrong * math.log1p(-precision) + (num_rows - num_wrong) * math.log(precision)
    return float(np.exp(log_chances).sum())


def rows_needed(precision: float, risk: float) -> int | None:
    """Return the fewest rows that can pass the test, which is when all are correct: precision ** rows <= risk.

    Return None for a precision of 1, which no number of rows can prove.
    """
    if precision >= 1:
        return None
    return math.ceil(math.log(risk) / math.log(precision))


def lowest_threshold(planning: Outcomes, testing: Outcomes, precision: float, risk: float) -> float | None:
    """Return the lowest threshold that passes the test, or None if none does.

    The candidate thresholds come from the `planning` rows. They are tested on the separate `testing` rows, from high to
    low, until one fails. Because the order is fixed in advance, no correction for multiple testing is needed: the
    chance that the result's true precision is below `precision` is at most `risk`.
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
    curve[-1] = curve[-1]._replace(threshold=0.0)  # Accept every row, even one less confident than any seen here.
    p_values = []
    for point in curve:
        num_rows = round(point.num_rows)
        p_values.append(binomial_tail(round(num_rows * point.accuracy), num_rows, precision))
    start = int(np.argmin(p_values))
    return [point.threshold for point in curve[start:]]
