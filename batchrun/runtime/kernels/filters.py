"""Sampling's filters in plain PyTorch: temperature, min-p, top-k and top-p."""

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.table import Settings
from batchrun.runtime.transfers import take_rows, upload

_MAX_TOP_K = 1 << 30  # Any larger number also keeps every token, and might not fit in a float.
_MIN_TEMPERATURE = 1e-6
_WEIGHT_BITS = 30  # A float from 0 to 1 has its top two bits clear.
_DIGIT_BITS = 10


def filters_of(settings: list[Settings]) -> np.ndarray:
    """Return the rows' temperature, min-p, top-k and top-p as [rows, 4], as every set of kernels takes them."""
    filters = [[row.temperature, row.min_p, min(row.top_k, _MAX_TOP_K), row.top_p] for row in settings]
    return np.array(filters, np.float32)


def filtered_weights(logits: Tensor, filters: np.ndarray) -> Tensor:
    """Return probabilities [rows, vocabulary] up to a factor per row, with zeros for the tokens that are dropped."""
    # Which filters are needed is decided from the host's copy, so that nothing waits for the device.
    _, host_min_p, host_top_k, host_top_p = filters.T
    device_filters = upload(filters, logits.device, np.float32)
    temperature, min_p, _, top_p = device_filters.T[..., None]  # Each is [rows, 1].

    scaled_logits = logits.float() - logits.amax(-1, keepdim=True)
    scaled_logits /= temperature.clamp(min=_MIN_TEMPERATURE)
    binding_top_k = np.where(host_top_k < logits.shape[1], host_top_k, 0)
    if binding_top_k.any():
        _mask_below_top_k(scaled_logits, binding_top_k)

    weights = scaled_logits.exp_()
    if host_min_p.any():  # The largest weight is 1, and this filter commutes with top-k.
        weights.masked_fill_(weights < min_p, 0)

    top_p_rows = np.flatnonzero(host_top_p < 1)
    if len(top_p_rows) == 0:
        return weights
    kept = _keep_top_p(take_rows(weights, top_p_rows), take_rows(top_p, top_p_rows))
    if len(top_p_rows) == len(weights):
        return kept
    return weights.index_copy_(0, upload(top_p_rows, kept.device), kept)


def _mask_below_top_k(logits: Tensor, host_top_k: np.ndarray) -> None:
    """Set the logits below each row's k-th largest to -inf, in place. A row whose k is 0 is left alone."""
    top_k = upload(host_top_k, logits.device)[:, None]
    largest = logits.topk(int(host_top_k.max())).values
    kth_largest = largest.gather(1, (top_k - 1).clamp(min=0))
    logits.masked_fill_((logits < kth_largest) & (top_k > 0), -torch.inf)


def _keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keep a token when the probability ranked before it is at most top_p. Lower ids rank first among equals."""
    mass = weights.double()
    allowed_mass = top_p * mass.sum(-1, keepdim=True)
    cutoff = _smallest_kept_weight(weights, mass, allowed_mass)
    is_above = weights > cutoff
    is_tied = weights == cutoff
    mass_left = allowed_mass - (mass * is_above).sum(-1, keepdim=True)
    max_tied = 1 + mass_left.clamp(min=0) / cutoff
    is_kept_tie = is_tied & (is_tied.cumsum(-1, dtype=torch.int32) <= max_tied)
    return weights * (is_above | is_kept_tie)


def _smallest_kept_weight(weights: Tensor, mass: Tensor, allowed_mass: Tensor) -> Tensor:
    """Return [rows, 1]: the largest weight such that the tokens that reach it hold more than the allowed mass.

    Weights from 0 to 1 are ordered as their 30 bits are. So it is found a digit at a time, from a histogram of the
    mass, and nothing is sorted.
    """
    weight_bits = weights.view(torch.int32)
    base = 1 << _DIGIT_BITS
    cutoff_bits = torch.zeros_like(weight_bits[:, :1])
    for shift in range(_WEIGHT_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        # Bins count down from the highest digit. The first also takes all that is above these digits, and an extra one
        # takes all that is below.
        highest = (cutoff_bits >> shift) + base - 1
        bins = (highest - (weight_bits >> shift)).clamp_(0, base).long()
        histogram = mass.new_zeros((len(mass), base + 1)).scatter_add_(1, bins, mass)
        mass_reaching = histogram.cumsum(-1)
        digit = (mass_reaching[:, : base - 1] > allowed_mass).sum(-1, keepdim=True, dtype=torch.int32)
        cutoff_bits += digit << shift
    return cutoff_bits.view(torch.float32)
