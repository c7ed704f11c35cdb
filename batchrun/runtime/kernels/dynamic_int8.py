"""Matrix products of 8-bit weights and 8-bit activations, in plain PyTorch.

Activations have outliers, which would use up the whole 8-bit range. Two steps reduce the outliers without changing the
product:

1. Balancing: each input channel is multiplied by the RMS of its weights, and those weights are divided by it.
2. Mixing: a Hadamard transform spreads each activation over a block of channels, and the weights get its inverse.

The weights are then quantised with one scale per output, and the activations with one scale per `GROUP` values of a
row. Stored results depend on this exact arithmetic, and csrc/quantise.h reproduces the quantised inputs bit for bit.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 128  # The number of activations that share a scale.
_HADAMARD_SIZE = 64  # The number of channels in a block that the transform mixes.
_MIN_SCALE = 1e-30  # This avoids dividing by zero when all values are zero.
_MAX_BOOST = 1024  # Balancing scales up a channel's weights by at most this factor, relative to the median channel.
_ROWS_AT_ONCE = 256  # Weights are quantised in chunks of this many rows, which fit in the processor's cache.


class DynamicInt8(NamedTuple):
    """A matrix of 8-bit weights, whose inputs are quantised to 8 bits in each call."""

    integers: Tensor  # [outputs, inputs padded to whole Hadamard blocks]
    scales: Tensor  # [outputs]
    balance: Tensor  # [inputs]: the factor by which each input channel is multiplied before the transform.

    @classmethod
    def of(cls, weight: Tensor) -> "DynamicInt8":
        """Quantise a dense weight [outputs, inputs]."""
        chunks = weight.split(_ROWS_AT_ONCE)
        sums_of_squares = torch.stack([chunk.float().square().sum(0) for chunk in chunks]).sum(0)
        channel_rms = (sums_of_squares / len(weight)).sqrt()
        balance = channel_rms.clamp(min=_MIN_SCALE).maximum(channel_rms.median() / _MAX_BOOST)
        inverse_hadamard = _hadamard(torch.eye(_HADAMARD_SIZE, device=weight.device)) / _HADAMARD_SIZE

        integers = []
        scales = []
        for chunk in chunks:
            blocks = _pad_columns(chunk / balance, _HADAMARD_SIZE).unflatten(1, (-1, _HADAMARD_SIZE))
            chunk_integers, chunk_scales = _round_to_int8((blocks @ inverse_hadamard).flatten(1))
            integers.append(chunk_integers)
            scales.append(chunk_scales)
        return cls(torch.cat(integers), torch.cat(scales)[:, 0], balance)

    def multiply(self, inputs: Tensor) -> Tensor:
        """Return the product [rows, outputs] in fp32, after rounding the inputs [rows, inputs] to 8 bits."""
        mixed = _hadamard(_pad_columns(inputs * self.balance, GROUP))
        integers, scales = _round_to_int8(mixed.unflatten(1, (-1, GROUP)))
        dequantised = (integers * scales).flatten(1)
        # The inputs were padded to whole groups, but the weights only to whole Hadamard blocks. Drop the extra zeros.
        rounded_inputs = dequantised[:, : self.integers.shape[1]]
        return F.linear(rounded_inputs, self.integers.float()) * self.scales


def _pad_columns(rows: Tensor, multiple: int) -> Tensor:
    """Append zeros to each row until its length is a multiple of `multiple`."""
    num_missing = -rows.shape[1] % multiple
    return F.pad(rows, (0, num_missing)) if num_missing else rows


def _hadamard(rows: Tensor) -> Tensor:
    """Return the unscaled Hadamard transform of each block of a row.

    This uses butterfly steps (pairwise sums and differences) rather than a matrix product, so that the C++ kernel can
    do the same additions in the same order.
    """
    num_stages = _HADAMARD_SIZE.bit_length() - 1
    for stage in range(num_stages):
        first, second = rows.unflatten(1, (-1, 2, 1 << stage)).unbind(2)
        rows = torch.stack([first + second, first - second], 2).flatten(1)
    return rows


def _round_to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return integers from -127 to 127, and the scale [..., 1] that turns them back into the values."""
    # Multiply by reciprocals, as csrc/quantise.h does. Dividing could round differently.
    scales = values.abs().amax(-1, keepdim=True).clamp(min=_MIN_SCALE) * (1 / 127)
    integers = (values * scales.reciprocal()).round_().to(torch.int8)
    return integers, scales
