"""A review threshold whose precision holds at a stated confidence, by Learn then Test."""

import math

import numpy as np

from batchrun.quality.metrics import coverage_curve

Outcomes = tuple[np.ndarray, np.ndarray]  # Rows' confidences, and whether they are right.

_MOST_CANDIDATES = 200


def chance_of(right: int, count: int, precision: float) -> float:
    """That so many rows or more are right, if each is with a probability of `precision`."""
    if not count or precision == 1:
        return 1.0
    wrong = np.arange(count - right + 1)
    log_ways = np.append(0, np.log((count - wrong[:-1]) / wrong[1:]).cumsum())
    return float(np.exp(log_ways + wrong * math.log1p(-precision) + (count - wrong) * math.log(precision)).sum())


def rows_needed(precision: float, risk: float) -> int | None:
    """To pass the test if all of them are right. No number of rows shows a precision of 1."""
    return math.ceil(math.log(risk) / math.log(precision)) if precision < 1 else None


def lowest_threshold(planning: Outcomes, testing: Outcomes, precision: float, risk: float) -> float | None:
    """The chance is at most `risk` that it gives one above which rows are right less often than `precision`.

    The planning rows give the candidates, and the one to start with. Each is then tested on the other rows, downwards,
    until one fails. A fixed sequence of tests needs no correction for their number.
    """
    *curve, (_, count, accuracy) = coverage_curve(*planning, _MOST_CANDIDATES, from_top=True)
    curve = [*curve, (0.0, count, accuracy)]
    chances = [chance_of(round(rows * right), rows, precision) for _, rows, right in curve]
    ranked, of_right = np.sort(testing[0]), np.sort(testing[0][testing[1]])
    found = None
    for threshold, _, _ in curve[int(np.argmin(chances)) :]:
        right, accepted = (len(each) - int(each.searchsorted(threshold)) for each in (of_right, ranked))
        if chance_of(right, accepted, precision) > risk:
            break
        found = threshold
    return found
