"""Fits a linear probe on hidden states by ridge regression, choosing its layer and strength by cross-validation.

`batchrun tune` tries such a probe as one way to answer a question. The targets are the gold options, one-hot.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

FOLDS = 5
_STRENGTHS = np.geomspace(0.01, 10, 7)  # The penalty for each dimension of the states, which are standardised.
_LOGIT_SCALES = np.geomspace(1, 30, 40)
_ERROR_TOLERANCE = 1.02  # A lower layer is cheaper, and is taken if its error is within this factor of the best.
_MIN_STD = 1e-6  # It keeps a constant dimension from dividing by zero.


class LinearProbe(NamedTuple):
    """A fitted probe, which turns one layer's hidden state into the options' logits."""

    layer: int  # An index into the layers of the states that it was fitted on.
    strength: float
    weight: np.ndarray  # [options, hidden]
    bias: np.ndarray  # [options]

    def logits(self, states: np.ndarray) -> np.ndarray:
        """Return [rows, options] for states of [rows, layers, hidden]."""
        return states[:, self.layer] @ self.weight.T + self.bias


class _RidgePath:
    """One layer's regressions at every strength, from one singular value decomposition."""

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
        """Return what each row would score had its fold been left out, as [rows, options].

        The hat matrix H, which maps targets to fitted scores, gives this without a refit: a fold's held-out residuals
        are its ordinary residuals, multiplied by the inverse of the fold's own block of I - H.
        """
        num_rows = len(folds)
        squares = self._singular_values**2
        shrinkage = squares / (squares + strength * self._hidden_size)
        # H is shrunk_basis @ basis.T. The first column is the intercept, which is not penalised.
        intercept = np.full(num_rows, num_rows**-0.5)
        basis = np.column_stack([intercept, self._left_vectors])
        shrunk_basis = basis * np.append(1, shrinkage)
        residuals = self._targets - shrunk_basis @ (basis.T @ self._targets)
        for in_fold in _fold_masks(folds):
            hat_block = shrunk_basis[in_fold] @ basis[in_fold].T
            residuals[in_fold] = np.linalg.solve(np.eye(len(hat_block)) - hat_block, residuals[in_fold])
        return self._targets - residuals

    def solution(self, strength: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the bias of the regression on all rows, for states that are not standardised."""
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
    """Yield, for each fold that has rows, whether each row is in it."""
    for fold in np.unique(folds):
        yield folds == fold


def fit(states: np.ndarray, gold: np.ndarray, num_options: int, groups: np.ndarray) -> LinearProbe:
    """Fit a probe on states of [rows, layers, hidden]. `gold` has each row's option, and `groups` its document."""
    targets = np.eye(num_options)[gold]
    folds = _folds_of(groups)
    paths = [_RidgePath(states[:, layer], targets) for layer in range(states.shape[1])]
    scores_by_layer = []
    for path in paths:
        scores_by_layer.append([path.held_out_scores(strength, folds) for strength in _STRENGTHS])
    scores = np.array(scores_by_layer)  # [layers, strengths, rows, options]
    errors = ((scores - targets) ** 2).sum(axis=(2, 3))  # [layers, strengths]

    is_good_layer = errors.min(axis=1) <= _ERROR_TOLERANCE * errors.min()
    layer = int(np.argmax(is_good_layer))  # The first of them.
    strength_index = int(errors[layer].argmin())
    strength = _STRENGTHS[strength_index]
    weight, bias = paths[layer].solution(strength)
    scale = _best_logit_scale(scores[layer, strength_index], gold)
    return LinearProbe(layer=layer, strength=float(strength), weight=scale * weight, bias=scale * bias)


def _best_logit_scale(held_out_scores: np.ndarray, gold: np.ndarray) -> float:
    """Return the factor that turns scores of [rows, options] into the logits under which the gold is likeliest."""
    logits = _LOGIT_SCALES[:, None, None] * held_out_scores  # [scales, rows, options]
    gold_logits = logits[:, range(len(gold)), gold]
    log_likelihoods = (gold_logits - np.logaddexp.reduce(logits, axis=-1)).sum(axis=1)
    return _LOGIT_SCALES[log_likelihoods.argmax()]


def cross_validated(states: np.ndarray, gold: np.ndarray, num_options: int, groups: np.ndarray) -> np.ndarray:
    """Return each row's prediction, by a probe whose weights, layer and strength were all chosen without that row."""
    predictions = np.zeros(len(gold), int)
    for in_fold in _fold_masks(_folds_of(groups)):
        probe = fit(states[~in_fold], gold[~in_fold], num_options, groups[~in_fold])
        predictions[in_fold] = probe.logits(states[in_fold]).argmax(axis=1)
    return predictions
