"""The sampling filters in plain PyTorch: temperature, min-p, top-k and top-p.

A token's "weight" is its probability, scaled so that the largest in its row is 1. "Mass" means a sum of weights.
"""

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.table import Settings
from batchrun.runtime.transfers import take_rows, upload

_MAX_TOP_K = 1 << 30  # Top-k is stored as a float32, so it is capped. This cap still exceeds any vocabulary.
_MIN_TEMPERATURE = 1e-6
_WEIGHT_BITS = 30  # The top two bits of a float32 from 0 to 1 are always zero, which leaves 30.
_DIGIT_BITS = 10  # The number of bits of the top-p cut-off that one pass of the radix search finds.


def filters_of(settings: list[Settings]) -> np.ndarray:
    """Return the rows' temperature, min-p, top-k and top-p as the [rows, 4] array that the kernels expect."""
    filters = [[row.temperature, row.min_p, min(row.top_k, _MAX_TOP_K), row.top_p] for row in settings]
    return np.array(filters, np.float32)


def filtered_weights(logits: Tensor, filters: np.ndarray) -> Tensor:
    """Return unnormalised probabilities [rows, vocabulary], with zeros for the tokens that the filters drop."""
    # Which filters are needed is decided from the host's copy, so that nothing waits for the device.
    _, host_min_p, host_top_k, host_top_p = filters.T
    device_filters = upload(filters, logits.device, np.float32)
    temperature, min_p, _, top_p = device_filters.T[..., None]  # Each is [rows, 1].

    scaled_logits = logits.float() - logits.amax(-1, keepdim=True)
    scaled_logits /= temperature.clamp(min=_MIN_TEMPERATURE)
    # A top-k that covers the whole vocabulary drops nothing, so it becomes 0, which means "off".
    effective_top_k = np.where(host_top_k < logits.shape[1], host_top_k, 0)
    if effective_top_k.any():
        _mask_below_top_k(scaled_logits, effective_top_k)

    weights = scaled_logits.exp_()
    # Min-p is relative to the largest weight, which is 1. Applying it before or after top-k gives the same result.
    if host_min_p.any():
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
    """Zero the weights of the tokens outside the top p.

    A token is kept if the tokens ranked before it have a total probability of at most `top_p`. Among tokens of equal
    weight, lower ids rank first.
    """
    mass = weights.double()
    allowed_mass = top_p * mass.sum(-1, keepdim=True)
    cutoff = _smallest_kept_weight(weights, mass, allowed_mass)
    is_above = weights > cutoff
    is_tied = weights == cutoff
    mass_left = allowed_mass - (mass * is_above).sum(-1, keepdim=True)
    # The first token at the cut-off is always kept, and one more for each whole `cutoff` that fits in `mass_left`.
    max_tied = 1 + mass_left.clamp(min=0) / cutoff
    is_kept_tie = is_tied & (is_tied.cumsum(-1, dtype=torch.int32) <= max_tied)
    return weights * (is_above | is_kept_tie)


def _smallest_kept_weight(weights: Tensor, mass: Tensor, allowed_mass: Tensor) -> Tensor:
    """Return each row's cut-off [rows, 1]: the largest w such that the weights >= w sum to more than `allowed_mass`.

    Non-negative floats sort in the same order as their bit patterns. So a radix search can replace sorting: each pass
    finds the next 10-bit digit of the cut-off, from a histogram of the mass by that digit.
    """
    weight_bits = weights.view(torch.int32)
    base = 1 << _DIGIT_BITS
    cutoff_bits = torch.zeros_like(weight_bits[:, :1])
    for shift in range(_WEIGHT_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        # Bin 0 is for digit 1023, and bin 1023 for digit 0. Weights that do not start with the digits found so far go
        # in bin 0 if they are larger, and in the extra bin 1024 if they are smaller.
        highest = (cutoff_bits >> shift) + base - 1
        bins = (highest - (weight_bits >> shift)).clamp_(0, base).long()
        histogram = mass.new_zeros((len(mass), base + 1)).scatter_add_(1, bins, mass)
        mass_at_or_above = histogram.cumsum(-1)
        # The largest digit with too much mass at or above it equals the number of such digits from 1 to 1023.
        digit = (mass_at_or_above[:, : base - 1] > allowed_mass).sum(-1, keepdim=True, dtype=torch.int32)
        cutoff_bits += digit << shift
    return cutoff_bits.view(torch.float32)
