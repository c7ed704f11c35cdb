"""Finds the temperature at which decisions' gold options are likeliest. Calibration stores and applies it."""

import math
from collections import defaultdict

import numpy as np

from batchrun.quality.decisions import relative_logs
from batchrun.quality.graded import Decisions

_TEMPERATURE_RANGE = (0.05, 50.0)
_LOG_TOLERANCE = 1e-4
# Below this many rows, the blocks are joined, to save calls. Above it, each stays within the processor's cache.
_MAX_ROWS_JOINED = 1 << 18


def best_temperature(blocks: list[Decisions], is_used: np.ndarray) -> float:
    """Return the maximum-likelihood temperature. `is_used` has an item for each row of all the blocks.

    The likelihood has one peak, so a ternary search over the temperature's logarithm finds it.
    """
    gold_logit_sum, logit_groups = _logits_of(blocks, is_used)

    def log_likelihood(log_temperature: float) -> float:
        inverse_temperature = math.exp(-log_temperature)
        log_normalizers = sum(_sum_of_logsumexps(logits, inverse_temperature) for logits in logit_groups)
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


def _logits_of(blocks: list[Decisions], is_used: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """Return the sum of the used rows' gold logits, and all their logits as arrays of [options, rows * parts]."""
    gold_logit_sum = 0.0
    by_num_options = defaultdict(list)
    start = 0
    for block in blocks:
        used_in_block = is_used[start : start + len(block)]
        start += len(block)
        logits = relative_logs(block.probabilities.take(used_in_block).parts())  # [rows, parts, options]
        gold = block.gold[used_in_block, :, None].astype(int)
        gold_logit_sum += np.take_along_axis(logits, gold, axis=2).sum()
        num_options = logits.shape[2]
        # With the options first, a sum over them adds whole contiguous rows, which is much faster.
        by_num_options[num_options].append(logits.reshape(-1, num_options).T.copy())

    logit_groups = []
    for arrays in by_num_options.values():
        if len(is_used) < _MAX_ROWS_JOINED:
            logit_groups.append(np.hstack(arrays))
        else:
            logit_groups += arrays
    return gold_logit_sum, logit_groups


def _sum_of_logsumexps(logits: np.ndarray, inverse_temperature: float) -> float:
    """Sum the log of the softmax's denominator over the columns of [options, columns]. No logit is above 0."""
    denominators = np.exp(logits * inverse_temperature).sum(axis=0)
    return np.log(denominators).sum()
