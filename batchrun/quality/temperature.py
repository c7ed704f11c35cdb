"""Fits temperature scaling: finds the softmax temperature that makes the gold (known correct) options likeliest.

`calibration.py` stores and applies the result. The rows come in batches called blocks. Each row has one or more parts,
with a softmax for each: a multi-label question has a yes/no part per label, and any other question has one part.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from batchrun.quality.decisions import relative_logs
from batchrun.quality.graded import Decisions

_TEMPERATURE_RANGE = (0.05, 50.0)
_LOG_TOLERANCE = 1e-4  # The search stops when it has narrowed log(temperature) to this width.
# With fewer rows than this, the blocks' logits are concatenated, which saves NumPy calls. With more, the blocks stay
# separate, so that each array fits in the processor's cache.
_MAX_ROWS_JOINED = 1 << 18


class _Logits(NamedTuple):
    """The logits of some rows that have the same number of options."""

    values: np.ndarray  # [options, rows * parts]
    weights: np.ndarray | None = None  # [rows * parts], unless all count the same.


def best_temperature(blocks: list[Decisions], is_used: np.ndarray) -> float:
    """Return the maximum-likelihood temperature. `is_used` is a boolean mask over the rows of all the blocks.

    The likelihood has one peak, so a ternary search over the temperature's logarithm finds it.
    """
    gold_logit_sum, logit_groups = _logits_of(blocks, is_used)

    def log_likelihood(log_temperature: float) -> float:
        inverse_temperature = math.exp(-log_temperature)
        log_normalizers = sum(_sum_of_logsumexps(group, inverse_temperature) for group in logit_groups)
        return gold_logit_sum * inverse_temperature - log_normalizers

    low, high = np.log(_TEMPERATURE_RANGE)
    while high - low > _LOG_TOLERANCE:
        left = (2 * low + high) / 3
        right = (low + 2 * high) / 3
        if log_likelihood(left) < log_likelihood(right):
            low = left
        else:
            high = right
    return float(np.exp((low + high) / 2))


def _logits_of(blocks: list[Decisions], is_used: np.ndarray) -> tuple[float, list[_Logits]]:
    """Return the weighted sum of the used rows' gold logits, and all their logits."""
    gold_logit_sum = 0.0
    by_num_options = defaultdict(list)
    logit_groups = []
    start = 0
    for block in blocks:
        used_in_block = is_used[start : start + len(block)]
        start += len(block)
        logits = relative_logs(block.probabilities.take(used_in_block).parts())  # [rows, parts, options]
        gold = block.gold[used_in_block, :, None].astype(int)
        gold_logits = np.take_along_axis(logits, gold, axis=2).ravel()
        weights = None if block.weights is None else block.weights[used_in_block].repeat(logits.shape[1])
        gold_logit_sum += gold_logits.sum() if weights is None else gold_logits @ weights
        num_options = logits.shape[2]
        # Transpose to [options, rows * parts]. Summing over options then adds contiguous vectors, which is much faster.
        columns = logits.reshape(-1, num_options).T.copy()
        if weights is None:
            by_num_options[num_options].append(columns)
        else:
            logit_groups.append(_Logits(columns, weights))

    for arrays in by_num_options.values():
        if len(is_used) < _MAX_ROWS_JOINED:
            logit_groups.append(_Logits(np.hstack(arrays)))
        else:
            logit_groups += map(_Logits, arrays)
    return gold_logit_sum, logit_groups


def _sum_of_logsumexps(logits: _Logits, inverse_temperature: float) -> float:
    """Return the weighted sum of each column's logsumexp.

    The logits are already shifted so that each column's maximum is 0, so `exp` cannot overflow.
    """
    denominators = np.exp(logits.values * inverse_temperature).sum(axis=0)
    logsumexps = np.log(denominators)
    return logsumexps.sum() if logits.weights is None else logsumexps @ logits.weights
