"""Finds the risk up to which a student may answer, from the model's labels for a random sample of the open rows.

The open rows are those that the model had not been asked when the student was fitted. Rank the student's errors on them
by risk, and suppose that the promise allows s. If the threshold is set at the sample's error number k + 1, the promise
fails only if the first s + 1 + k errors of the table include at most k of the sample's. That chance is hypergeometric,
whatever the student and the table's order. So the test is exact, and needs no grid of thresholds.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchrun.quality.students.promises import MAX_THRESHOLD, Bound, Promise, are_confident

# The errors are limited as if the base were this much smaller. A few rows can then be edited or removed without a test.
USED_SHARE_OF_BASE = 0.98
BASE_SHARE_OF_DELTA = 0.25  # Where the base is unknown, this part of the chance of failure goes to its lower bound.
_TIE_MARGIN = 1e-9  # Rounding must not decide about a row whose risk equals the threshold.


class TestSample(NamedTuple):
    """A uniform sample of the open rows, drawn without replacement."""

    probabilities: np.ndarray  # The student's, as [rows, options].
    labels: np.ndarray  # The model's. A row on which it failed has a negative label, so any answer to it is an error.
    num_open: int  # The number of rows that it was drawn from.


def bound_from(sample: TestSample, promise: Promise, choices: Sequence[str], known_base: int, delta: float) -> Bound:
    """Return a bound that is wrong with probability `delta` at most. `known_base` counts the rows that are not open."""
    is_confident = are_confident(sample.probabilities)
    given = np.where(is_confident, sample.probabilities.argmax(axis=1), sample.labels)
    num_sampled = len(given)

    base = known_base + sample.num_open
    if promise.option is not None:
        num_in_base = int(promise.are_in_base(given, sample.labels, choices).sum())
        base = known_base + fewest_in_population(sample.num_open, num_sampled, num_in_base, BASE_SHARE_OF_DELTA * delta)
        delta *= 1 - BASE_SHARE_OF_DELTA

    max_errors = promise.max_errors(USED_SHARE_OF_BASE * base)
    is_error = promise.are_errors(given, sample.labels, choices)
    error_risks = np.sort(promise.risks(sample.probabilities, choices)[is_error])
    num_tolerated = tolerated_errors(sample.num_open, num_sampled, max_errors, delta)
    if num_tolerated is None:
        return Bound(promise, threshold=0.0, max_errors=0, base=base)
    if num_tolerated >= len(error_risks):
        return Bound(promise, MAX_THRESHOLD, max_errors, base)
    return Bound(promise, float(error_risks[num_tolerated]) - _TIE_MARGIN, max_errors, base)


def tolerated_errors(num_open: int, num_sampled: int, max_errors: int, delta: float) -> int | None:
    """Return how many errors the sample may have below the threshold, or None if even none would prove too little."""
    if max_errors >= num_open - num_sampled:  # The rest of the rows could all be wrong.
        return num_sampled

    def is_too_many(num_errors: int) -> bool:
        return _hypergeometric().cdf(num_errors, num_open, max_errors + 1 + num_errors, num_sampled) > delta

    first_too_many = bisect_left(range(num_sampled), True, key=is_too_many)
    return first_too_many - 1 if first_too_many else None


def fewest_in_population(num_rows: int, num_sampled: int, num_found: int, delta: float) -> int:
    """Return a lower confidence bound on how many rows have a property, which `num_found` sampled ones have."""

    def is_plausible(count: int) -> bool:
        return _hypergeometric().sf(num_found - 1, num_rows, count, num_sampled) > delta

    counts = range(num_found, num_rows - num_sampled + num_found + 1)
    return counts[bisect_left(counts, True, key=is_plausible)]


def _hypergeometric() -> Any:
    """Import SciPy's distribution on first use, since the import is slow and most runs have no student."""
    from scipy.stats import hypergeom

    return hypergeom
