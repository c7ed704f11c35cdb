"""Sampling's filters in plain PyTorch: temperature, min-p, top-k and top-p."""

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.table import Settings
from batchrun.runtime.transfers import take_rows, upload

_DIGIT_BITS = 10


def filters_of(settings: list[Settings]) -> np.ndarray:
    """[rows, 4], as every set of kernels takes them."""
    return np.array([[x.temperature, x.min_p, min(x.top_k, 1 << 30), x.top_p] for x in settings], np.float32)


def filtered_weights(logits: Tensor, filters: np.ndarray) -> Tensor:
    """Probabilities up to a factor per row, with zeros for the tokens that the filters drop."""
    temperature, min_p, _, top_p = upload(filters, logits.device, np.float32).T[..., None]
    scaled = logits.float() - logits.amax(-1, keepdim=True)
    scaled /= temperature.clamp(min=1e-6)
    if (counts := np.where(filters[:, 2] < logits.shape[1], filters[:, 2], 0)).any():
        top_k = upload(counts, logits.device)[:, None]
        kth = scaled.topk(int(counts.max())).values.gather(1, (top_k - 1).clamp(min=0))
        scaled.masked_fill_((scaled < kth) & (top_k > 0), -torch.inf)
    weights = scaled.exp_()
    if filters[:, 1].any():  # The largest weight is 1, and this filter commutes with top-k.
        weights.masked_fill_(weights < min_p, 0)
    if len(rows := np.flatnonzero(filters[:, 3] < 1)):
        kept = _keep_top_p(take_rows(weights, rows), take_rows(top_p, rows))
        weights = kept if len(rows) == len(weights) else weights.index_copy_(0, upload(rows, kept.device), kept)
    return weights


def _keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keeps a token when the probability ranked before it is at most top_p. Lower ids rank first among equals.

    Weights from 0 to 1 are ordered as their 30 bits are. So the last one that is kept is found a digit at a time, from
    a histogram of the mass, and nothing is sorted.
    """
    mass, bits, base = weights.double(), weights.view(torch.int32), 1 << _DIGIT_BITS
    allowed, found = top_p * mass.sum(-1, keepdim=True), torch.zeros_like(bits[:, :1])
    for shift in range(30 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        # From the top. The first bin also takes all that is above these digits, and an extra one all that is below.
        bins = ((found >> shift) + base - 1 - (bits >> shift)).clamp_(0, base).long()
        reaching = mass.new_zeros((len(mass), base + 1)).scatter_add_(1, bins, mass).cumsum(-1)
        found += (reaching[:, : base - 1] > allowed).sum(-1, keepdim=True, dtype=torch.int32) << shift
    cutoff = found.view(torch.float32)
    is_above, is_tied = weights > cutoff, weights == cutoff
    left = allowed - (mass * is_above).sum(-1, keepdim=True)
    return weights * (is_above | (is_tied & (is_tied.cumsum(-1, dtype=torch.int32) <= 1 + left.clamp(min=0) / cutoff)))
