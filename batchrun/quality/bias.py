"""Separates a model's bias towards some options from a table's true mix of classes, without gold values.

The mean of an option's scores over the rows is its bias plus an amount that grows with its share of the rows. So
subtracting the mean is right only if the classes are equally common. The scores of content-free inputs, such as "N/A",
are a second and rough estimate of the bias, which does not depend on the mix. A mixture model weighs the two:

    a row's scores = bias + separation * (one-hot class - 1 / options) + Gaussian noise

The classes' shares have a Dirichlet prior. The bias has a Student's t prior around the content-free scores, whose heavy
tails let the rows overrule an estimate that no mix of classes could explain.

A view is one wording of the question. Scores are [rows, options], and only differences within a row mean anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_BIAS_DEVIATION = 0.35  # How far the content-free scores are taken to be from the bias, in standard deviations.
_BIAS_FREEDOM = 4  # The degrees of freedom of that prior.
# The model is only roughly true, so no number of rows may count for more than this many against the priors.
_MAX_EFFECTIVE_ROWS = 30
_MIN_SEPARATION = 2.5  # In deviations of the noise. Without it, the mixture could explain everything as one class.
_MIN_VARIANCE = 0.05
_POOLING_ROWS = 8  # An option's own variance outweighs that of all options from this many rows on.
_ITERATIONS = 60
_TINY = 1e-12


class ViewScores(NamedTuple):
    """What one view gave on a sample."""

    rows: np.ndarray  # [rows, options], centred within each row.
    content_free: np.ndarray  # [options]: the estimate of the bias from inputs that say nothing.

    @classmethod
    def of(cls, rows: np.ndarray, content_free: np.ndarray) -> "ViewScores":
        return cls(centred(rows), centred(content_free))

    def take(self, rows: np.ndarray) -> "ViewScores":
        return self._replace(rows=self.rows[rows])

    @property
    def deviations(self) -> np.ndarray:
        """Each option's standard deviation. Dividing by it lets a muted option compete with a lively one."""
        num_rows = len(self.rows)
        variances = self.rows.var(axis=0)
        # The content-free scores count as one more row, so that even a single row has a scale.
        offset = np.mean((self.rows.mean(axis=0) - self.content_free) ** 2)
        pooled = (num_rows * variances.mean() + offset) / (num_rows + 1)
        return np.sqrt((num_rows * variances + _POOLING_ROWS * pooled) / (num_rows + _POOLING_ROWS) + _TINY)


class LinearMap(NamedTuple):
    """Turns the scores of some views into logits."""

    weights: np.ndarray  # [views, options]
    bias: np.ndarray  # [options]

    def logits(self, views: Sequence[ViewScores]) -> np.ndarray:
        return sum(view.rows * weights for view, weights in zip(views, self.weights, strict=True)) + self.bias

    def scaled(self, factor: float) -> "LinearMap":
        return LinearMap(self.weights * factor, self.bias * factor)


class _Mixture(NamedTuple):
    bias: np.ndarray
    shares: np.ndarray
    separation: float
    variance: float

    @property
    def slope(self) -> float:
        """The logits that a unit of score is worth."""
        return self.separation / self.variance


def centred(scores: np.ndarray) -> np.ndarray:
    """Subtract from each row its mean over the options."""
    return scores - scores.mean(axis=-1, keepdims=True)


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def shares_of(logits: np.ndarray) -> np.ndarray:
    """Return each class's expected share of the rows."""
    return softmax(logits).mean(axis=0)


def standardised(views: Sequence[ViewScores]) -> LinearMap:
    """Return the map that adds the views with equal weight, to scores with a mean of 0 for each option."""
    weights = np.array([1 / view.deviations for view in views])
    sums = LinearMap(weights, np.zeros(weights.shape[1])).logits(views)
    return LinearMap(weights, -sums.mean(axis=0))


def corrected(views: Sequence[ViewScores], trust: float = 1.0) -> LinearMap:
    """Return the map from the views' scores to the logits of the classes, under the mixture that fits them best.

    A `trust` below 1 weakens what a row's scores say against the classes' shares.
    """
    summed = standardised(views)
    scores = centred(summed.logits(views))
    content_free = centred(summed.logits([view._replace(rows=view.content_free) for view in views]))
    num_rows, num_options = scores.shape
    # As in `deviations`, the content-free scores count as a row. Centring takes one degree of freedom from each row.
    sum_of_squares = np.sum(scores**2) + np.sum(content_free**2) / (num_rows + 1)
    scale = np.sqrt(sum_of_squares / num_rows / (num_options - 1) + _TINY)
    scores /= scale
    content_free /= scale

    # There may be two explanations, equal classes and a large bias, or unequal classes and the content-free bias.
    mixtures = [_fit(scores, content_free, start, trust) for start in (np.zeros(num_options), content_free)]
    mixture = max(mixtures, key=lambda fitted: _log_posterior(fitted, scores, content_free))
    slope = trust * mixture.slope
    mapped = summed.scaled(slope / scale)
    return LinearMap(mapped.weights, mapped.bias - slope * mixture.bias + np.log(mixture.shares))


def _effective_rows(num_rows: int) -> float:
    return num_rows * _MAX_EFFECTIVE_ROWS / (num_rows + _MAX_EFFECTIVE_ROWS)


def _fit(scores: np.ndarray, content_free: np.ndarray, first_bias: np.ndarray, trust: float) -> _Mixture:
    """Fit the mixture by expectation maximisation. Each option's scores must have a mean of 0."""
    num_rows, num_options = scores.shape
    weight = _effective_rows(num_rows)
    mixture = _Mixture(first_bias, np.full(num_options, 1 / num_options), separation=2.0, variance=0.6)
    for _ in range(_ITERATIONS):
        memberships = softmax(trust * mixture.slope * (scores - mixture.bias) + np.log(mixture.shares))
        observed_shares = memberships.mean(axis=0)
        shares = (weight * observed_shares + 1) / (weight + num_options)

        bias_by_rows = -mixture.separation * centred(observed_shares)
        prior_precision = (_BIAS_FREEDOM + num_options - 1) / _prior_spread(mixture.bias, content_free)
        precisions = [weight / mixture.variance, prior_precision]
        bias = np.average([bias_by_rows, content_free], axis=0, weights=precisions)
        mixture = _Mixture(bias, shares, *_separation_and_variance(scores - bias, memberships))
    return mixture


def _separation_and_variance(unbiased: np.ndarray, memberships: np.ndarray) -> tuple[float, float]:
    """Return the likeliest separation and variance of the noise, given each row's probability of each class."""
    freedom = unbiased.shape[1] - 1
    own_score = float((unbiased * memberships).sum(axis=1).mean())  # A row's mean score for its own class.
    squared_norm = float((unbiased**2).sum(axis=1).mean()) + _TINY
    separation = own_score * (freedom + 1) / freedom
    variance = max((squared_norm - separation * own_score) / freedom, _MIN_VARIANCE)
    if separation >= _MIN_SEPARATION * variance**0.5:
        return separation, variance
    # On the boundary, the likelihood peaks where a quadratic in the noise's inverse deviation is 0.
    linear_term = _MIN_SEPARATION * own_score
    deviation = 2 * squared_norm / (linear_term + (linear_term**2 + 4 * squared_norm * freedom) ** 0.5)
    variance = max(deviation**2, _MIN_VARIANCE)
    return _MIN_SEPARATION * variance**0.5, variance


def _log_posterior(mixture: _Mixture, scores: np.ndarray, content_free: np.ndarray) -> float:
    num_rows, num_options = scores.shape
    class_means = mixture.bias + mixture.separation * centred(np.eye(num_options))
    # This is |score - mean|^2 for every row and class, without an array of [rows, options, options].
    distances = (scores**2).sum(axis=1, keepdims=True) - 2 * scores @ class_means.T + (class_means**2).sum(axis=1)
    log_joint = np.log(mixture.shares) - distances / (2 * mixture.variance)
    log_likelihood = np.logaddexp.reduce(log_joint, axis=1).mean() - (num_options - 1) / 2 * np.log(mixture.variance)
    bias_log_prior = -(_BIAS_FREEDOM + num_options - 1) / 2 * np.log(_prior_spread(mixture.bias, content_free))
    return float(_effective_rows(num_rows) * log_likelihood + np.log(mixture.shares).sum() + bias_log_prior)


def _prior_spread(bias: np.ndarray, content_free: np.ndarray) -> float:
    """Return the sum of squares on which the density of the bias's prior depends."""
    return _BIAS_FREEDOM * _BIAS_DEVIATION**2 + float(np.sum((bias - content_free) ** 2))


def matching(scores: np.ndarray, teacher_logits: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the factor and the bias that give these scores the teacher's spread, and its shares of the classes."""
    teacher_spread = centred(teacher_logits - teacher_logits.mean(axis=0)).std()
    factor = float(teacher_spread / (centred(scores - scores.mean(axis=0)).std() + _TINY))
    wanted_shares = shares_of(teacher_logits) + _TINY
    bias = teacher_logits.mean(axis=0) - factor * scores.mean(axis=0)
    for _ in range(_ITERATIONS):
        bias += np.log(wanted_shares / (shares_of(factor * scores + bias) + _TINY))
    return factor, bias


def imitating(views: Sequence[ViewScores], teacher_logits: np.ndarray) -> LinearMap:
    """Return a map for these views alone, which keeps the shares of the classes that more views have found."""
    summed = standardised(views)
    factor, bias = matching(summed.logits(views), teacher_logits)
    return LinearMap(summed.weights * factor, summed.bias * factor + bias)


def correlation(first: ViewScores, second: ViewScores) -> float:
    """Return how far two views move together from row to row. It is about 0 if either ignores the text."""
    deviations = []
    for view in (first, second):
        # With very few rows their mean is a poor origin, so the content-free scores count as one more.
        origin = (view.rows.sum(axis=0) + view.content_free) / (len(view.rows) + 1)
        deviations.append(((view.rows - origin) / view.deviations).ravel())
    norms = np.linalg.norm(deviations, axis=1)
    return float(deviations[0] @ deviations[1] / (norms.prod() + _TINY))


def top_agreement(first: ViewScores, second: ViewScores) -> float:
    """Return the share of the rows on which two views pick the same option, once each is corrected for its bias."""
    first_picks, second_picks = (corrected([view]).logits([view]).argmax(axis=1) for view in (first, second))
    return float(np.mean(first_picks == second_picks))


def softening(logits: np.ndarray, max_confidence: float) -> float:
    """Return the largest factor up to 1 at which the rows' mean confidence is at most `max_confidence`."""
    factors = np.geomspace(1, 1e-3, 200)
    for factor in factors:
        if softmax(factor * logits).max(axis=1).mean() <= max_confidence:
            return float(factor)
    return float(factors[-1])
