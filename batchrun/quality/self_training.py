"""Fits a linear probe on a model's own labels, with no gold values.

Rows with similar hidden states tend to have the same class, whereas the labels' errors are scattered. So a regression
that predicts each row from the others mends some of them. The probe then needs only the cheapest prompt.
"""

from typing import NamedTuple

import numpy as np

from batchrun.quality.bias import centred, matching, softmax

_ROUNDS = 5
_TEACHER_WEIGHT = 0.3  # In each round, the first labels keep this much of the say.
_PENALTY = 1.0  # The ridge penalty, for states that are scaled to a mean squared norm of 1.
_MIN_DEVIATION = 1e-6


class SelfTrained(NamedTuple):
    """A probe for raw hidden states."""

    weight: np.ndarray  # [options, hidden]
    bias: np.ndarray  # [options]

    def logits(self, states: np.ndarray) -> np.ndarray:
        return states @ self.weight.T + self.bias


def self_trained(states: np.ndarray, teacher_logits: np.ndarray) -> SelfTrained:
    """Fit a probe on states [rows, hidden]. It gives the classes the same shares as the teacher's logits do."""
    mean = states.mean(axis=0)
    scale = (states.std(axis=0) + _MIN_DEVIATION) * np.sqrt(states.shape[1])
    features = (states - mean) / scale
    # There are fewer rows than dimensions, so the regression is solved in terms of the rows.
    inverse = np.linalg.inv(features @ features.T + _PENALTY * np.eye(len(features)))

    logits = teacher_logits
    for _ in range(_ROUNDS):
        _, left_out_scores = _regression(inverse, logits)
        mixed = _TEACHER_WEIGHT * _unit(teacher_logits) + (1 - _TEACHER_WEIGHT) * _unit(left_out_scores)
        factor, bias = matching(mixed, teacher_logits)
        logits = factor * mixed + bias

    coefficients, left_out_scores = _regression(inverse, logits)
    # Most rows of the table are not in the sample, so the scale is set on predictions for rows that were left out.
    factor, bias = matching(left_out_scores, teacher_logits)
    weight = factor * coefficients.T @ features / scale
    return SelfTrained(weight, bias - weight @ mean)


def _regression(inverse: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress on the rows' probabilities. Return each row's coefficients, and its scores from all the other rows."""
    targets = softmax(logits)
    targets -= targets.mean(axis=0)
    coefficients = inverse @ targets
    left_out_scores = targets - coefficients / np.diag(inverse)[:, None]
    # Bring the options half way to equal variance, since a rare class's scores shrink the most.
    deviations = np.sqrt((left_out_scores.var(axis=0) + left_out_scores.var()) / 2) + _MIN_DEVIATION
    return coefficients / deviations, left_out_scores / deviations


def _unit(scores: np.ndarray) -> np.ndarray:
    """Return the scores with a mean of 0 for each option and each row, and a standard deviation of 1."""
    deviations = centred(scores - scores.mean(axis=0))
    return deviations / (deviations.std() + _MIN_DEVIATION)
