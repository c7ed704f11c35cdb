"""Products of 8-bit weights and 8-bit activations, in plain PyTorch. Stored results depend on this recipe.

Activations have outliers, which would take up the whole range. Two steps that leave the product as it was tame them.
Each input channel is scaled by the size of its weights, which are scaled back. Then both sides are mixed by a Hadamard
transform. Weights get a scale for each output, and activations one for each group of a row.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 128  # So many activations share a scale.
_HADAMARD_SIZE = 64
_TINY = 1e-30  # The least scale, which keeps zeros from being divided by zero.
_MAX_BOOST = 1024  # A channel's weights count as no more than this many times smaller than the median channel's.
_ROWS_AT_ONCE = 256  # So many rows of weights stay in the processor's cache.


class DynamicInt8(NamedTuple):
    """A matrix of 8-bit weights, whose inputs are quantised to 8 bits as they come."""

    integers: Tensor  # [outputs, inputs padded to whole Hadamard blocks]
    scales: Tensor  # [outputs]
    balance: Tensor  # [inputs]: the factor of each input channel.

    @classmethod
    def of(cls, weight: Tensor) -> "DynamicInt8":
        """Quantise a dense weight [outputs, inputs]."""
        pieces = weight.split(_ROWS_AT_ONCE)
        sums_of_squares = torch.stack([piece.float().square().sum(0) for piece in pieces]).sum(0)
        channel_rms = (sums_of_squares / len(weight)).sqrt()
        balance = channel_rms.clamp(min=_TINY).maximum(channel_rms.median() / _MAX_BOOST)
        inverse_hadamard = _hadamard(torch.eye(_HADAMARD_SIZE, device=weight.device)) / _HADAMARD_SIZE

        integers = []
        scales = []
        for piece in pieces:
            blocks = _pad_columns(piece / balance, _HADAMARD_SIZE).unflatten(1, (-1, _HADAMARD_SIZE))
            piece_integers, piece_scales = _round_to_int8((blocks @ inverse_hadamard).flatten(1))
            integers.append(piece_integers)
            scales.append(piece_scales)
        return cls(torch.cat(integers), torch.cat(scales)[:, 0], balance)

    def multiply(self, inputs: Tensor) -> Tensor:
        """Return the product [rows, outputs] in fp32, after rounding the inputs [rows, inputs] to 8 bits."""
        mixed = _hadamard(_pad_columns(inputs * self.balance, GROUP))
        integers, scales = _round_to_int8(mixed.unflatten(1, (-1, GROUP)))
        rounded_inputs = (integers * scales).flatten(1)[:, : self.integers.shape[1]]
        return F.linear(rounded_inputs, self.integers.float()) * self.scales


def _pad_columns(rows: Tensor, multiple: int) -> Tensor:
    """Append zeros to each row until its length is a multiple of `multiple`."""
    num_missing = -rows.shape[1] % multiple
    return F.pad(rows, (0, num_missing)) if num_missing else rows


def _hadamard(rows: Tensor) -> Tensor:
    """Return the unscaled Hadamard transform of each block of a row, by butterflies that a kernel repeats exactly."""
    num_stages = _HADAMARD_SIZE.bit_length() - 1
    for stage in range(num_stages):
        first, second = rows.unflatten(1, (-1, 2, 1 << stage)).unbind(2)
        rows = torch.stack([first + second, first - second], 2).flatten(1)
    return rows


def _round_to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return integers from -127 to 127, and the scale [..., 1] that turns them back into the values."""
    scales = values.abs().amax(-1, keepdim=True).clamp(min=_TINY) * (1 / 127)
    integers = (values * scales.reciprocal()).round_().to(torch.int8)
    return integers, scales
