"""Fits a linear head on hidden states by ridge regression, choosing its layer and strength by cross-validation."""

from typing import NamedTuple

import numpy as np

FOLDS = 5
_STRENGTHS = np.geomspace(0.01, 10, 7)  # For each dimension of the states, which are standardised.
_SCALES = np.geomspace(1, 30, 40)
_NEARLY = 1.02  # A lower layer is cheaper, and is taken if its error is within this factor.


class Fitted(NamedTuple):
    layer: int  # Its place among the states.
    strength: float
    weight: np.ndarray
    bias: np.ndarray

    def logits(self, states: np.ndarray) -> np.ndarray:
        return states[:, self.layer] @ self.weight.T + self.bias


class _Path:
    """One layer's regressions at every strength, from one decomposition."""

    def __init__(self, states: np.ndarray, targets: np.ndarray) -> None:
        states = states.astype(float)
        self._mean, self._spread, self._targets = states.mean(0), states.std(0) + 1e-6, targets
        self._left, self._values, self._right = np.linalg.svd((states - self._mean) / self._spread, full_matrices=False)

    def held_out(self, strength: float, folds: np.ndarray) -> np.ndarray:
        """What each fold's rows would score had they been left out, which the hat matrix gives without a refit."""
        count, squares = len(folds), self._values**2
        basis = np.column_stack([np.full(count, count**-0.5), self._left])
        weighted = basis * np.append(1, squares / (squares + strength * len(self._mean)))
        errors = self._targets - weighted @ (basis.T @ self._targets)
        for own in (folds == fold for fold in set(folds.tolist())):
            errors[own] = np.linalg.solve(np.eye(own.sum()) - weighted[own] @ basis[own].T, errors[own])
        return self._targets - errors

    def solution(self, strength: float) -> tuple[np.ndarray, np.ndarray]:
        gains = self._values / (self._values**2 + strength * len(self._mean))
        weight = (self._targets.T @ self._left * gains) @ self._right / self._spread
        return weight, self._targets.mean(0) - weight @ self._mean


def folds_of(groups: np.ndarray) -> np.ndarray:
    """Rows of one group, such as a document, stay together."""
    return np.unique(groups, return_inverse=True)[1] % FOLDS


def fit(states: np.ndarray, gold: np.ndarray, num_options: int, groups: np.ndarray) -> Fitted:
    """`states` is [rows, layers, hidden]. The logits are scaled to make the held-out gold likeliest."""
    targets, folds = np.eye(num_options)[gold], folds_of(groups)
    paths = [_Path(states[:, layer], targets) for layer in range(states.shape[1])]
    scores = np.array([[path.held_out(strength, folds) for strength in _STRENGTHS] for path in paths])
    errors = ((scores - targets) ** 2).sum((2, 3))
    layer = int(np.argmax(errors.min(1) <= _NEARLY * errors.min()))
    strength = int(errors[layer].argmin())
    scaled = _SCALES[:, None, None] * scores[layer, strength]
    scale = _SCALES[(scaled[:, range(len(gold)), gold] - np.logaddexp.reduce(scaled, -1)).sum(1).argmax()]
    weight, bias = paths[layer].solution(_STRENGTHS[strength])
    return Fitted(layer, float(_STRENGTHS[strength]), scale * weight, scale * bias)


def cross_validated(states: np.ndarray, gold: np.ndarray, num_options: int, groups: np.ndarray) -> np.ndarray:
    """Each row's pick, by a head whose weights, layer and strength were all chosen without it."""
    folds, picks = folds_of(groups), np.zeros(len(gold), int)
    for own in (folds == fold for fold in set(folds.tolist())):
        picks[own] = fit(states[~own], gold[~own], num_options, groups[~own]).logits(states[own]).argmax(1)
    return picks
