"""Estimates a mean from a model's values for all rows and the true values of a few: prediction-powered inference.

The method is PPI++ (Angelopoulos, Duchi and Zrnic, 2023). The gold rows' mean is corrected by how far the model's
values on them are from its values on all rows, times a factor that is fitted to give the narrowest interval. So a
useless model costs nothing, and a biased one does no harm.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

# Rare mistakes may be missing from the gold rows, which would give an interval of no width. So the variance counts this
# many more of them, as Agresti and Coull's interval for a proportion does.
_UNSEEN_MISTAKES = 1.5


class Moments(NamedTuple):
    """The model's values over all the rows."""

    num_rows: int
    mean: float
    variance: float
    third_moment: float = 0.0  # The mean cube of their distances from the mean.


class Estimate(NamedTuple):
    """A mean with its 95% interval."""

    value: float
    low: float
    high: float


def gold_only(true_values: np.ndarray, weights: np.ndarray, step: float = 1.0) -> Estimate:
    """Return the estimate from the gold rows alone. `step` is the size of the smallest possible mistake."""
    mean = float(np.average(true_values, weights=weights))
    return _with_interval(mean, _variance_of_mean(true_values, weights, step), weights)


def prediction_powered(
    true_values: np.ndarray, model_values: np.ndarray, weights: np.ndarray, all_rows: Moments, step: float = 1.0
) -> Estimate:
    """Return the estimate from the gold rows, which are among `all_rows`, and the model's values for them."""
    num_gold = len(true_values)
    if all_rows.num_rows <= num_gold:
        return gold_only(true_values, weights, step)
    (_, covariance), (_, model_variance) = np.cov(true_values, model_values, aweights=weights, bias=True)
    factor = covariance / model_variance if model_variance > 1e-12 else 0.0
    # PPI++ keeps its factor within 0 and 1. It applies that to the mean of the other rows, and we to that of all rows.
    factor = min(max(factor, 0.0), all_rows.num_rows / (all_rows.num_rows - num_gold))

    residuals = true_values - factor * model_values
    mean = factor * all_rows.mean + float(np.average(residuals, weights=weights))
    variance = _variance_of_mean(residuals, weights, step) + factor**2 * all_rows.variance / all_rows.num_rows
    return _with_interval(mean, variance, weights)


def _variance_of_mean(values: np.ndarray, weights: np.ndarray, step: float) -> float:
    shares = weights / weights.sum()
    deviations = values - shares @ values
    observed = np.sum((shares * deviations) ** 2) * len(values) / (len(values) - 1)
    return float(observed + _UNSEEN_MISTAKES * np.mean(shares**2) * step**2)


def _with_interval(mean: float, variance: float, weights: np.ndarray) -> Estimate:
    spread = stdtrit(len(weights) - 1, 0.975) * math.sqrt(variance)  # This is the quantile of Student's t.
    return Estimate(mean, float(mean - spread), float(mean + spread))


def could_be_random(model_values: np.ndarray, weights: np.ndarray, all_rows: Moments, risk: float) -> bool:
    """Return whether the model's values on the gold rows are as close to those on all rows as a random sample's are.

    A random sample fails with a chance of about `risk`.
    """
    shares = weights / weights.sum()
    deviations = model_values - all_rows.mean
    variance = all_rows.variance * np.sum(shares**2)
    if variance < 1e-12:
        return True
    # The mean for a rare label is far from normal. Cornish and Fisher's term widens the bound by its skewness.
    skewness = abs(all_rows.third_moment) * np.sum(shares**3) / variance**1.5
    quantile = ndtri(1 - risk / 2)
    quantile += (quantile**2 - 1) * skewness / 6
    if np.ptp(weights) == 0:  # A sample that is much of the table varies less.
        variance *= max(1 - len(weights) / all_rows.num_rows, 0)
    return bool(abs(shares @ deviations) <= quantile * math.sqrt(variance) + 1e-9)


def could_be_equal(first: Estimate, second: Estimate, risk: float) -> bool:
    """Return whether two independent estimates may be of the same mean. `risk` is the chance of a false alarm."""
    spread = math.hypot(first.high - first.value, second.high - second.value)
    return bool(abs(first.value - second.value) <= spread * ndtri(1 - risk / 2) / ndtri(0.975))
