"""Rotary position embeddings (RoPE): the angles by which attention rotates queries and keys."""

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import Placement


class Rope:
    """Computes the cosines and sines of one kind of layer, on one device.

    They are scaled by sqrt(score_scale). Both queries and keys are multiplied by them, so this scales the attention
    scores by the model's `score_scale`.
    """

    def __init__(self, config: DecoderConfig, device: torch.device) -> None:
        # Pairs of dimensions that do not rotate get a frequency of zero.
        num_unrotated_pairs = config.head_dim // 2 - len(config.rope_frequencies)
        padding = (0.0,) * num_unrotated_pairs
        self._frequencies = torch.tensor(config.rope_frequencies + padding, device=device)
        self._long_frequencies = None
        if config.long_rope_after:
            self._long_frequencies = torch.tensor(config.long_rope_frequencies + padding, device=device)
        # With pictures, a position has three axes: time, row and column. Each pair of dimensions follows one of them.
        self._axes = torch.tensor(config.rope_axes + (0,) * num_unrotated_pairs, device=device)
        # `rope_amplitude` applies only to the pairs that rotate.
        amplitudes = torch.where(self._frequencies > 0, config.rope_amplitude, 1.0)
        self._amplitudes = amplitudes * config.score_scale**0.5

    def placement(self, slots: Tensor, positions: Tensor, is_long: Tensor | None = None) -> Placement:
        """Return the rows' cache slots, cosines and sines.

        `positions` is [rows], or [rows, 3] in a model that reads pictures. With LongRoPE, `is_long` [rows] marks the
        rows of long sequences.
        """
        frequencies = self._frequencies
        if is_long is not None and self._long_frequencies is not None:
            frequencies = torch.where(is_long[:, None], self._long_frequencies, frequencies)
        pair_positions = positions[:, None] if positions.dim() == 1 else positions[:, self._axes]
        angles = pair_positions * frequencies  # [rows, head_dim / 2]
        cosines = angles.cos() * self._amplitudes
        sines = angles.sin() * self._amplitudes
        return Placement(slots, cosines.contiguous(), sines.contiguous())
