"""Sampling's filters in plain PyTorch: temperature, min-p, top-k and top-p."""

import numpy as np
import torch
from torch import Tensor

from batchrun.requests import Settings
from batchrun.runtime.transfers import take_rows, upload

_TOP_P_CANDIDATES = 512


def filtered_weights(logits: Tensor, settings: list[Settings]) -> Tensor:
    """Probabilities up to a factor per row, with zeros for the tokens that the filters drop."""
    vocab_size = logits.shape[1]

    def column(values: list[float] | list[int]) -> Tensor:
        return upload(values, logits.device, np.float32 if isinstance(values[0], float) else np.int64)[:, None]

    scaled = logits.float() - logits.amax(-1, keepdim=True)
    scaled /= column([float(max(each.temperature, 1e-6)) for each in settings])
    top_k = [each.top_k if each.top_k < vocab_size else 0 for each in settings]
    if any(top_k):
        kth = scaled.topk(max(top_k)).values.gather(1, (column(top_k) - 1).clamp(min=0))
        scaled.masked_fill_((scaled < kth) & (column(top_k) > 0), -torch.inf)
    weights = scaled.exp_()
    if any(each.min_p for each in settings):  # The largest weight is 1, and this filter commutes with top-k.
        weights.masked_fill_(weights < column([float(each.min_p) for each in settings]), 0)
    if rows := [row for row, each in enumerate(settings) if each.top_p < 1]:
        kept = _keep_top_p(take_rows(weights, rows), column([settings[row].top_p for row in rows]))
        weights = kept if len(rows) == len(weights) else weights.index_copy_(0, column(rows)[:, 0], kept)
    return weights


def _keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keeps a token when the probability ranked before it is at most top_p. Lower ids rank first among equals."""
    allowed = top_p * weights.sum(-1, keepdim=True)
    # Seeing whether a few candidates are enough would make the host wait for a GPU.
    ranked = weights.topk(min(_TOP_P_CANDIDATES, weights.shape[1])).values if weights.is_cpu else None
    if ranked is None or (ranked.sum(-1, keepdim=True) <= allowed).any():
        ranked = weights.sort(descending=True).values
    num_kept = 1 + (ranked.cumsum(-1)[:, :-1] <= allowed).sum(-1, keepdim=True)
    cutoff = ranked.gather(1, num_kept - 1)
    num_tied_kept = num_kept - (ranked > cutoff).sum(-1, keepdim=True)
    tied = weights == cutoff
    return weights * ((weights > cutoff) | (tied & (tied.cumsum(-1, dtype=torch.int32) <= num_tied_kept)))
