"""The angles by which queries and keys turn."""

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import Placement


class Rope:
    """Queries and keys both pass through it, so it also carries the root of the model's own scale on their product."""

    def __init__(self, config: DecoderConfig, device: torch.device) -> None:
        still = config.head_dim // 2 - len(config.rope_frequencies)
        kinds = [config.rope_frequencies, *[config.second_rope_frequencies] * bool(config.second_rope_layers)]
        self._frequencies = torch.tensor([each + (0.0,) * still for each in kinds], device=device)[:, None]
        self._axes = torch.tensor(config.rope_axes + (0,) * still, device=device)
        self._amplitudes = torch.where(self._frequencies > 0, config.rope_amplitude, 1.0) * config.score_scale**0.5

    def placements(self, slots: Tensor, positions: Tensor) -> list[Placement]:
        """For the first frequencies, and any second. Positions are [rows], or [rows, 3] where there are pictures."""
        angles = (positions[:, None] if positions.dim() == 1 else positions[:, self._axes]) * self._frequencies
        pairs = zip(angles.cos() * self._amplitudes, angles.sin() * self._amplitudes, strict=True)
        return [Placement(slots, cos.contiguous(), sin.contiguous()) for cos, sin in pairs]
