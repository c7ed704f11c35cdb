"""The student: kernel ridge regression from a row's features, such as an embedding, to the model's probabilities.

A Gaussian kernel acts like a linear probe where examples are few, and like nearest neighbours where they are dense. The
fit has a closed form, which also gives each example's prediction from all the others. Those calibrate it.
"""

from typing import NamedTuple

import numpy as np

from batchrun.core.gaussian import gaussian_kernel, squared_distances
from batchrun.quality.bias import softmax

_SHARPNESS = 1.5  # At the examples' mean squared distance, the kernel has fallen to exp(-_SHARPNESS).
_PENALTIES = (0.1, 0.3, 1.0)  # The noisier the model's labels, the larger the ridge penalty that wins.
_LOGIT_SCALES = np.geomspace(1, 1000, 60)  # The model's probabilities may be nearly flat.
_MIN_SQUARED_DISTANCE = 1e-6  # All the examples may have the same features.
_MAX_ROWS_FOR_PENALTY = 1024
_ROWS_AT_ONCE = 1024


class Examples(NamedTuple):
    """Rows that the model has labelled."""

    features: np.ndarray  # [rows, dimensions]
    labels: np.ndarray  # The index of each row's option.
    # [rows, options]. They show how close a row is to a border, so fewer rows are needed than with labels alone.
    probabilities: np.ndarray

    @classmethod
    def without_doubt(cls, features: np.ndarray, labels: np.ndarray, num_options: int) -> "Examples":
        return cls(features, labels, np.eye(num_options)[labels])

    def joined(self, other: "Examples") -> "Examples":
        if not len(self.labels):
            return other
        if not len(other.labels):
            return self
        return Examples(*map(np.concatenate, zip(self, other, strict=True)))

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(self.features[rows], self.labels[rows], self.probabilities[rows])


NO_EXAMPLES = Examples(np.zeros((0, 0), np.float32), np.zeros(0, int), np.zeros((0, 0)))


class Student(NamedTuple):
    """A fitted student. Its logits are a linear function of a row's kernel values with its examples."""

    examples: Examples
    gamma: float
    weight: np.ndarray  # [options, examples]

    def logits(self, features: np.ndarray) -> np.ndarray:
        logits = np.zeros((len(features), len(self.weight)))
        for start in range(0, len(features), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            logits[rows] = gaussian_kernel(features[rows], self.examples.features, self.gamma) @ self.weight.T
        return logits

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return, for each row, how likely the model is to pick each option."""
        return softmax(self.logits(features))


class _Regression(NamedTuple):
    coefficients: np.ndarray  # [examples, options]
    logit_scale: float  # The factor that turns its scores into calibrated logits.
    loss: float  # The mean negative log-likelihood of the labels, each predicted from the other examples.


def fit_student(examples: Examples) -> Student:
    """Fit a student on at least one example."""
    distances = squared_distances(examples.features, examples.features)
    gamma = _SHARPNESS / max(float(distances.mean()), _MIN_SQUARED_DISTANCE)
    kernel = np.exp(-gamma * distances)

    # A fit's cost is cubic in the examples, so the penalty is chosen on some of them.
    some = slice(None, None, 1 + len(kernel) // _MAX_ROWS_FOR_PENALTY)
    penalty = min(_PENALTIES, key=lambda penalty: _regression(kernel[some, some], examples.take(some), penalty).loss)
    regression = _regression(kernel, examples, penalty)
    return Student(examples, gamma, regression.logit_scale * regression.coefficients.T)


def _regression(kernel: np.ndarray, examples: Examples, penalty: float) -> _Regression:
    targets = examples.probabilities
    inverse = np.linalg.inv(kernel + penalty * np.eye(len(kernel)))
    coefficients = inverse @ targets
    left_out_scores = targets - coefficients / np.diag(inverse)[:, None]
    margins = left_out_scores - left_out_scores.max(axis=1, keepdims=True)
    mean_label_margin = margins[np.arange(len(margins)), examples.labels].mean()
    losses = [np.log(np.exp(scale * margins).sum(axis=1)).mean() - scale * mean_label_margin for scale in _LOGIT_SCALES]
    best = int(np.argmin(losses))
    return _Regression(coefficients, float(_LOGIT_SCALES[best]), float(losses[best]))
