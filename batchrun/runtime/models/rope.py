"""Rotary position embeddings (RoPE): the angles by which attention rotates queries and keys."""

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import Placement


class Rope:
    """Computes a step's cosines and sines on one device.

    Queries and keys are both multiplied by them, so they also carry the root of the model's own scale on scores.
    """

    def __init__(self, config: DecoderConfig, device: torch.device) -> None:
        frequency_sets = [config.rope_frequencies]
        if config.second_rope_layers:
            frequency_sets.append(config.second_rope_frequencies)
        # Pairs of dimensions that do not rotate get a frequency of zero.
        num_still_pairs = config.head_dim // 2 - len(config.rope_frequencies)
        padded = [frequencies + (0.0,) * num_still_pairs for frequencies in frequency_sets]
        self._frequencies = torch.tensor(padded, device=device)[:, None]  # [sets, 1, head_dim / 2]
        self._axes = torch.tensor(config.rope_axes + (0,) * num_still_pairs, device=device)
        self._amplitudes = torch.where(self._frequencies > 0, config.rope_amplitude, 1.0) * config.score_scale**0.5

    def placements(self, slots: Tensor, positions: Tensor) -> list[Placement]:
        """Return a Placement for each set of frequencies. `positions` is [rows], or [rows, 3] with pictures."""
        pair_positions = positions[:, None] if positions.dim() == 1 else positions[:, self._axes]
        angles = pair_positions * self._frequencies  # [sets, rows, head_dim / 2]
        cosines = angles.cos() * self._amplitudes
        sines = angles.sin() * self._amplitudes
        return [Placement(slots, cos.contiguous(), sin.contiguous()) for cos, sin in zip(cosines, sines, strict=True)]
