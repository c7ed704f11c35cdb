"""Fits a linear probe on hidden states by ridge regression, choosing the layer and L2 penalty by cross-validation.

`batchrun tune` tries such a probe as one way to answer a multiple-choice question. The regression targets are the gold
(correct) options, one-hot encoded, and a "score" is the regression's output for one option.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

FOLDS = 5
_STRENGTHS = np.geomspace(0.01, 10, 7)  # The L2 penalty is one of these candidates times the hidden size.
_LOGIT_SCALES = np.geomspace(1, 30, 40)  # These are the candidate factors for turning scores into logits.
_ERROR_TOLERANCE = 1.02  # An earlier layer is cheaper to run, so it wins if its error is within 2% of the best.
_MIN_STD = 1e-6  # This avoids dividing by zero when a dimension is constant.


class LinearProbe(NamedTuple):
    """A fitted probe, which turns one layer's hidden state into the options' logits."""

    layer: int  # An index into the layers of the states that it was fitted on.
    strength: float
    weight: np.ndarray  # [options, hidden]
    bias: np.ndarray  # [options]

    def logits(self, states: np.ndarray) -> np.ndarray:
        """Return logits of shape [rows, options] for states of shape [rows, layers, hidden]."""
        return states[:, self.layer] @ self.weight.T + self.bias


class _RidgePath:
    """Solves one layer's ridge regression for any penalty strength, reusing a single singular value decomposition."""

    def __init__(self, states: np.ndarray, targets: np.ndarray) -> None:
        """`states` is [rows, hidden], and `targets` is [rows, options]."""
        states = states.astype(float)
        self._targets = targets
        self._hidden_size = states.shape[1]
        self._mean = states.mean(axis=0)
        self._std = states.std(axis=0) + _MIN_STD
        standardized = (states - self._mean) / self._std
        left_vectors, singular_values, right_vectors = np.linalg.svd(standardized, full_matrices=False)
        self._left_vectors = left_vectors  # [rows, rank]
        self._singular_values = singular_values  # [rank]
        self._right_vectors = right_vectors  # [rank, hidden]

    def held_out_scores(self, strength: float, folds: np.ndarray) -> np.ndarray:
        """Return each row's scores under a regression fitted without that row's fold, as [rows, options].

        The hat matrix H, which maps targets to fitted scores, gives this without a refit: a fold's held-out residuals
        are its ordinary residuals, multiplied by the inverse of the fold's own block of I - H.
        """
        num_rows = len(folds)
        squares = self._singular_values**2
        shrinkage = squares / (squares + strength * self._hidden_size)
        # H = shrunk_basis @ basis.T. The first column of `basis` is the intercept, scaled to unit length. It is not
        # penalised, so its shrinkage factor is 1.
        intercept = np.full(num_rows, num_rows**-0.5)
        basis = np.column_stack([intercept, self._left_vectors])
        shrunk_basis = basis * np.append(1, shrinkage)
        residuals = self._targets - shrunk_basis @ (basis.T @ self._targets)
        for in_fold in _fold_masks(folds):
            hat_block = shrunk_basis[in_fold] @ basis[in_fold].T
            residuals[in_fold] = np.linalg.solve(np.eye(len(hat_block)) - hat_block, residuals[in_fold])
        return self._targets - residuals

    def solution(self, strength: float) -> tuple[np.ndarray, np.ndarray]:
        """Fit on all rows. Return a weight and a bias that apply to raw states, with the standardisation folded in."""
        gains = self._singular_values / (self._singular_values**2 + strength * self._hidden_size)
        projected_targets = self._targets.T @ self._left_vectors
        weight = (projected_targets * gains) @ self._right_vectors / self._std
        bias = self._targets.mean(axis=0) - weight @ self._mean
        return weight, bias


def _folds_of(groups: np.ndarray) -> np.ndarray:
    """Return each row's fold. Rows of one group, such as a document, stay together."""
    _, group_numbers = np.unique(groups, return_inverse=True)
    return group_numbers % FOLDS


def _fold_masks(folds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a boolean mask over the rows for each non-empty fold."""
    for fold in np.unique(folds):
        yield folds == fold


def fit(states: np.ndarray, gold: np.ndarray, num_options: int, groups: np.ndarray) -> LinearProbe:
    """Fit a probe on states of shape [rows, layers, hidden].

    `gold` holds the index of each row's correct option. `groups` identifies each row's document, so that rows about the
    same document fall in the same fold.
    """
    targets = np.eye(num_options)[gold]
    folds = _folds_of(groups)
    paths = [_RidgePath(states[:, layer], targets) for layer in range(states.shape[1])]
    scores_by_layer = []
    for path in paths:
        scores_by_layer.append([path.held_out_scores(strength, folds) for strength in _STRENGTHS])
    scores = np.array(scores_by_layer)  # [layers, strengths, rows, options]
    errors = ((scores - targets) ** 2).sum(axis=(2, 3))  # [layers, strengths]

    is_good_layer = errors.min(axis=1) <= _ERROR_TOLERANCE * errors.min()
    layer = int(np.argmax(is_good_layer))  # argmax finds the first True, which is the earliest good layer.
    strength_index = int(errors[layer].argmin())
    strength = _STRENGTHS[strength_index]
    weight, bias = paths[layer].solution(strength)
    scale = _best_logit_scale(scores[layer, strength_index], gold)
    return LinearProbe(layer=layer, strength=float(strength), weight=scale * weight, bias=scale * bias)


def _best_logit_scale(held_out_scores: np.ndarray, gold: np.ndarray) -> float:
    """Return the scale for which softmax(scale * held_out_scores) gives the gold options the highest likelihood."""
    logits = _LOGIT_SCALES[:, None, None] * held_out_scores  # [scales, rows, options]
    gold_logits = logits[:, range(len(gold)), gold]
    log_likelihoods = (gold_logits - np.logaddexp.reduce(logits, axis=-1)).sum(axis=1)
    return _LOGIT_SCALES[log_likelihoods.argmax()]


def cross_validated(states: np.ndarray, gold: np.ndarray, num_options: int, groups: np.ndarray) -> np.ndarray:
    """Predict each row's option with a probe whose weights, layer and strength were chosen without that row's fold."""
    predictions = np.zeros(len(gold), int)
    for in_fold in _fold_masks(_folds_of(groups)):
        probe = fit(states[~in_fold], gold[~in_fold], num_options, groups[~in_fold])
        predictions[in_fold] = probe.logits(states[in_fold]).argmax(axis=1)
    return predictions
