"""Combines attention over separate sets of keys into attention over all of them.

A "partial" is the attention output of one row (one token) over one such set. It comes with the log-sum-exp of its
scores, which the code calls `log_sums`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_GRAPH_PARTIALS_PER_ROW = 16
_SPARE_GRAPH_PARTIALS = 2048

# (outputs [partials, heads, dim], their log-sum-exps [partials, heads], any sinks) -> [rows, heads, dim]
Merge = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def max_partials_in_graph(num_rows: int) -> int:
    """Return the number of partials, and of pieces, that a CUDA graph has room for. A step with more runs without."""
    return _GRAPH_PARTIALS_PER_ROW * num_rows + _SPARE_GRAPH_PARTIALS


def merge_partials(
    outputs: Tensor, log_sums: Tensor, rows: Tensor, num_rows: int, sinks: Tensor | None = None
) -> Tensor:
    """Return the mean of each row's partials, weighted by the softmax of their log-sum-exps.

    `rows` [partials] gives the row that each partial belongs to. Every row needs a partial with a finite log-sum-exp.
    `sinks` [heads] count as the log-sum-exps of one more partial for each row, whose output is zero.
    """
    row_maxima = log_sums.new_full((num_rows, log_sums.shape[1]), -torch.inf)
    row_maxima.scatter_reduce_(0, rows[:, None].expand_as(log_sums), log_sums, "amax")
    weights = (log_sums - row_maxima[rows]).exp()[..., None]
    # The weights are appended as an extra column, so that one sum gives both the numerator and the denominator.
    weighted = torch.cat([outputs * weights, weights], -1)
    sums = weighted.new_zeros((num_rows, *weighted.shape[1:]))
    # Both branches compute the same sums. `index_put_` is deterministic only on CUDA, and `index_add_` only on the CPU.
    if sums.is_cuda:
        sums.index_put_((rows,), weighted, accumulate=True)
    else:
        sums.index_add_(0, rows, weighted)
    totals = sums[..., -1:]
    if sinks is not None:
        totals = totals + (sinks - row_maxima).exp()[..., None]
    return sums[..., :-1] / totals
