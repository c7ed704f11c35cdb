"""Products of 8-bit weights and 8-bit activations, in plain PyTorch. Stored results depend on this recipe.

Activations have outliers, which would take up the whole range. Two steps that leave the product as it was tame them.
Each input channel is scaled by the size of its weights, which are scaled back. Then both sides are mixed by a Hadamard
transform. Weights get a scale for each output, and activations one for each group of a row.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 128
_MIXED = 64
_TINY = 1e-30
_ROWS_AT_ONCE = 256


class DynamicInt8(NamedTuple):
    integers: Tensor  # [outputs, inputs padded to whole blocks of mixing]
    scales: Tensor  # [outputs]
    balance: Tensor  # [inputs]

    @classmethod
    def of(cls, weight: Tensor) -> "DynamicInt8":
        pieces = weight.split(_ROWS_AT_ONCE)  # Each stays in the processor's cache.
        balance = (torch.stack([each.float().square().sum(0) for each in pieces]).sum(0) / len(weight)).sqrt()
        balance = balance.clamp(min=_TINY).maximum(balance.median() / 1024)
        mixing = _mixed(torch.eye(_MIXED, device=weight.device)) / _MIXED
        blocks = (_padded(each / balance, _MIXED).unflatten(1, (-1, _MIXED)) for each in pieces)
        integers, scales = zip(*(_rounded((each @ mixing).flatten(1)) for each in blocks), strict=True)
        return cls(torch.cat(integers), torch.cat(scales)[:, 0], balance)

    def multiply(self, inputs: Tensor) -> Tensor:
        """In fp32."""
        groups = _mixed(_padded(inputs * self.balance, GROUP)).unflatten(1, (-1, GROUP))
        integers, scales = _rounded(groups)
        restored = (integers * scales).flatten(1)[:, : self.integers.shape[1]]
        return F.linear(restored, self.integers.float()) * self.scales


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return F.pad(rows, (0, missing)) if (missing := -rows.shape[1] % multiple) else rows


def _mixed(rows: Tensor) -> Tensor:
    """By butterflies, whose rounding a kernel can repeat exactly."""
    for stage in range(_MIXED.bit_length() - 1):
        first, second = rows.unflatten(1, (-1, 2, 1 << stage)).unbind(2)
        rows = torch.stack([first + second, first - second], 2).flatten(1)
    return rows


def _rounded(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(-1, keepdim=True).clamp(min=_TINY) * (1 / 127)
    return (values * scales.reciprocal()).round_().to(torch.int8), scales
