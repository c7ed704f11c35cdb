"""Fits a linear probe on hidden states by ridge regression, choosing the layer and L2 penalty by cross-validation.

`batchrun tune` tries such a probe as one way to answer a multiple-choice question. The regression targets are the gold
(correct) options, one-hot encoded, and a "score" is the regression's output for one option.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchrun.quality.tuning import macro_f1

FOLDS = 5
NEVER_HELD_OUT = -1  # The fold of a case that is always trained on, and never judged.
_STRENGTHS = np.geomspace(0.01, 10, 7)  # The L2 penalty is one of these candidates times the hidden size.
_LOGIT_SCALES = np.geomspace(1, 30, 40)  # These are the candidate factors for turning scores into logits.
_ERROR_TOLERANCE = 1.02  # An earlier layer is cheaper to run, so it wins if its error is within 2% of the best.
# With unequal classes, these fractions of each class's share of the cases are tried as a handicap on its score.
_HANDICAPS = (0, 0.25, 0.5, 0.75, 1)
_MIN_STD = 1e-6  # This avoids dividing by zero when a dimension is constant.


class Cases(NamedTuple):
    """What a probe is fitted on."""

    states: np.ndarray  # [cases, layers, hidden]
    gold: np.ndarray  # The index of each case's correct option.
    num_options: int
    folds: np.ndarray  # Each case's fold, from `folds_of`.
    balances: bool = False  # Whether to aim for macro F1, in which a rare class counts as much as a common one.
    # The widths of the states' parts, if they come from several models. Each part then has the same say.
    block_sizes: tuple[int, ...] = ()

    def without(self, is_left_out: np.ndarray) -> "Cases":
        kept = ~is_left_out
        return self._replace(states=self.states[kept], gold=self.gold[kept], folds=self.folds[kept])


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

    def __init__(self, states: np.ndarray, targets: np.ndarray, block_sizes: tuple[int, ...] = ()) -> None:
        """`states` is [rows, hidden], and `targets` is [rows, options]. `Cases` describes `block_sizes`."""
        states = states.astype(float)
        self._targets = targets
        self._hidden_size = states.shape[1]
        self._mean = states.mean(axis=0)
        self._std = states.std(axis=0) + _MIN_STD
        if block_sizes:
            self._std *= np.sqrt(np.repeat(block_sizes, block_sizes) / np.mean(block_sizes))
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


def folds_of(groups: np.ndarray) -> np.ndarray:
    """Return each row's fold. Rows of one group, such as a document, stay together."""
    _, group_numbers = np.unique(groups, return_inverse=True)
    return group_numbers % FOLDS


def _fold_masks(folds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a boolean mask over the rows for each non-empty fold that can be held out."""
    for fold in np.unique(folds[folds != NEVER_HELD_OUT]):
        yield folds == fold


def fit(cases: Cases) -> LinearProbe:
    """Fit a probe on all the cases, at the layer and the penalty that do best on held-out folds."""
    targets = np.eye(cases.num_options)[cases.gold]
    is_judged = cases.folds != NEVER_HELD_OUT
    paths = [_RidgePath(cases.states[:, layer], targets, cases.block_sizes) for layer in range(cases.states.shape[1])]
    scores_by_layer = []
    for path in paths:
        scores_by_layer.append([path.held_out_scores(strength, cases.folds)[is_judged] for strength in _STRENGTHS])
    scores = np.array(scores_by_layer)  # [layers, strengths, rows, options]
    errors = ((scores - targets[is_judged]) ** 2).sum(axis=(2, 3))  # [layers, strengths]

    is_good_layer = errors.min(axis=1) <= _ERROR_TOLERANCE * errors.min()
    layer = int(np.argmax(is_good_layer))  # argmax finds the first True, which is the earliest good layer.
    strength_index = int(errors[layer].argmin())
    strength = _STRENGTHS[strength_index]
    weight, bias = paths[layer].solution(strength)

    held_out_scores = scores[layer, strength_index]
    gold = cases.gold[is_judged]
    if cases.balances:
        handicaps = [fraction * targets.mean(axis=0) for fraction in _HANDICAPS]
        handicap = max(handicaps, key=lambda tried: macro_f1(gold, (held_out_scores - tried).argmax(axis=1)))
        held_out_scores = held_out_scores - handicap
        bias = bias - handicap
    scale = _best_logit_scale(held_out_scores, gold)
    return LinearProbe(layer=layer, strength=float(strength), weight=scale * weight, bias=scale * bias)


def _best_logit_scale(held_out_scores: np.ndarray, gold: np.ndarray) -> float:
    """Return the scale for which softmax(scale * held_out_scores) gives the gold options the highest likelihood."""
    logits = _LOGIT_SCALES[:, None, None] * held_out_scores  # [scales, rows, options]
    gold_logits = logits[:, range(len(gold)), gold]
    log_likelihoods = (gold_logits - np.logaddexp.reduce(logits, axis=-1)).sum(axis=1)
    return _LOGIT_SCALES[log_likelihoods.argmax()]


def cross_validated(cases: Cases) -> np.ndarray:
    """Return each case's logits from a probe whose weights and settings were all chosen without that case's fold."""
    logits = np.zeros((len(cases.gold), cases.num_options))
    for in_fold in _fold_masks(cases.folds):
        logits[in_fold] = fit(cases.without(in_fold)).logits(cases.states[in_fold])
    return logits
