"""Rotary position embeddings (RoPE): the angles by which attention rotates queries and keys."""

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import Placement


class Rope:
    """Computes the cosines and sines for one forward pass, on one device.

    They are scaled by sqrt(score_scale). Both queries and keys are multiplied by them, so this scales the attention
    scores by the model's `score_scale`.
    """

    def __init__(self, config: DecoderConfig, device: torch.device) -> None:
        frequency_sets = [config.rope_frequencies]
        if config.second_rope_layers:
            # Some models use other frequencies in some of their layers.
            frequency_sets.append(config.second_rope_frequencies)
        # Pairs of dimensions that do not rotate get a frequency of zero.
        num_unrotated_pairs = config.head_dim // 2 - len(config.rope_frequencies)
        padded = [frequencies + (0.0,) * num_unrotated_pairs for frequencies in frequency_sets]
        self._frequencies = torch.tensor(padded, device=device)[:, None]  # [sets, 1, head_dim / 2]
        # With pictures, a position has three axes: time, row and column. Each pair of dimensions follows one of them.
        self._axes = torch.tensor(config.rope_axes + (0,) * num_unrotated_pairs, device=device)
        # `rope_amplitude` applies only to the pairs that rotate.
        amplitudes = torch.where(self._frequencies > 0, config.rope_amplitude, 1.0)
        self._amplitudes = amplitudes * config.score_scale**0.5

    def placements(self, slots: Tensor, positions: Tensor) -> list[Placement]:
        """Return the rows' cache slots, cosines and sines, as one Placement for each set of frequencies.

        `positions` is [rows], or [rows, 3] in a model that reads pictures.
        """
        pair_positions = positions[:, None] if positions.dim() == 1 else positions[:, self._axes]
        angles = pair_positions * self._frequencies  # [sets, rows, head_dim / 2]
        cosines = angles.cos() * self._amplitudes
        sines = angles.sin() * self._amplitudes
        return [Placement(slots, cos.contiguous(), sin.contiguous()) for cos, sin in zip(cosines, sines, strict=True)]
