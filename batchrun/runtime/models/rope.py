"""The angles by which queries and keys turn."""

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig


class Rope:
    def __init__(self, config: DecoderConfig, device: torch.device) -> None:
        still = config.head_dim // 2 - len(config.rope_frequencies)
        self._frequencies = torch.tensor(config.rope_frequencies + (0.0,) * still, device=device)
        self._axes = torch.tensor(config.rope_axes + (0,) * still, device=device)
        self._amplitudes = torch.where(self._frequencies > 0, config.rope_amplitude, 1.0)

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Of positions [rows], or [rows, 3] where there are pictures."""
        angles = (positions[:, None] if positions.dim() == 1 else positions[:, self._axes]) * self._frequencies
        return angles.cos() * self._amplitudes, angles.sin() * self._amplitudes
