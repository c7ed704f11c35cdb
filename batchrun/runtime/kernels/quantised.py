"""One in-memory form for 4-bit and 8-bit weights, whatever checkpoint format they came from.

A "code" is the stored 4-bit or 8-bit form of one weight. Matrix products dequantise the codes on the fly.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# The dtype of a matrix's `codes` says how to read them. uint8 stands for pairs of signed 4-bit values.
INT4 = torch.uint8
INT8 = torch.int8
FP8 = torch.float8_e4m3fn
FP4 = torch.float4_e2m1fn_x2
MAX_WIDENED_BYTES = 256 << 20  # A GPU widens a larger matrix, and multiplies by it, in parts.


@dataclass(frozen=True, eq=False)
class Quantised:
    """A quantised matrix. A weight is its code's value, times the scale of its group of inputs, plus an offset."""

    codes: Tensor  # [outputs, inputs]. A byte of INT4 or FP4 holds two values, the first in its low half.
    scales: Tensor  # [outputs, groups], in fp32.
    offsets: Tensor | None  # The same shape as `scales`, or None if all are zero.
    group: int  # The number of inputs in a group. The last group may be shorter.
    columns: Tensor | None = None  # The input that each column of codes multiplies, if they are out of order.

    @classmethod
    def of(
        cls,
        values: Tensor,
        bits: int,
        scales: Tensor,
        offsets: Tensor | None,
        group: int,
        columns: Tensor | None = None,
    ) -> "Quantised":
        """Build a matrix from `values` [outputs, inputs], which has a signed integer or an FP8 value for each weight.

        Values of up to 4 bits are packed two to a byte, unless the number of inputs is odd.
        """
        codes = values
        if bits <= 4 and values.shape[1] % 2 == 0:
            nibbles = values.to(torch.int8).view(torch.uint8) & 0xF
            codes = nibbles[:, ::2] | (nibbles[:, 1::2] << 4)
        offsets = offsets.float().contiguous() if offsets is not None and offsets.any() else None
        return cls(codes.contiguous(), scales.float().contiguous(), offsets, group, columns)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs."""
        return len(self.codes), self.codes.shape[1] * self.codes_per_byte

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.codes.dtype in (INT4, FP4) else 1

    @property
    def has_per_output_scale(self) -> bool:
        """Whether each output has one scale and no offset, so that scaling can wait until after the sum."""
        return self.scales.shape[1] == 1 and self.offsets is None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: Any) -> "Quantised":
        """Select outputs (rows), as indexing a dense weight would."""
        # The codes are indexed as bytes, because PyTorch lacks many operations on FP8 tensors.
        codes = self.codes.view(torch.uint8)[outputs].view(self.codes.dtype)
        offsets = None if self.offsets is None else self.offsets[outputs]
        return replace(self, codes=codes, scales=self.scales[outputs], offsets=offsets)

    def to(self, device: torch.device) -> "Quantised":
        return replace(
            self,
            codes=self.codes.view(torch.uint8).to(device).view(self.codes.dtype),
            scales=self.scales.to(device),
            offsets=None if self.offsets is None else self.offsets.to(device),
            columns=None if self.columns is None else self.columns.to(device),
        )

    def values(self) -> Tensor:
        """Return the unscaled value [outputs, inputs] of each code."""
        if self.codes.dtype == FP4:
            return _fp4_values(self.codes.view(torch.uint8))
        if self.codes.dtype != INT4:
            return self.codes
        # Each value is put in the high half of a byte, from where a signed shift extends its sign.
        in_high_halves = torch.stack([self.codes << 4, self.codes], -1).flatten(1)
        return in_high_halves.view(torch.int8) >> 4

    def float(self) -> Tensor:
        """Return the dense weights [outputs, inputs] in fp32, with the inputs in their natural order."""
        weights = self.values().float().mul_(self._for_each_input(self.scales))
        if self.offsets is not None:
            weights.add_(self._for_each_input(self.offsets))
        if self.columns is not None:
            weights = weights[:, self.columns.argsort()]
        return weights

    def _for_each_input(self, by_group: Tensor) -> Tensor:
        """Expand per-group values [outputs, groups] to [outputs, inputs]."""
        return by_group.repeat_interleave(self.group, 1)[:, : self.shape[1]]


def _fp4_values(packed: Tensor) -> Tensor:
    """Decode pairs of 4-bit floats, which have a sign, two bits of exponent and one of mantissa."""
    nibbles = torch.stack([packed & 0xF, packed >> 4], -1).flatten(1).to(torch.int16)
    # With its bits put in the same places of an fp16, a value is too small by the difference of the exponents' biases.
    as_fp16 = (((nibbles & 0b1000) << 12) | ((nibbles & 0b0111) << 9)).view(torch.float16)
    return as_fp16 * 2.0 ** (15 - 1)


def are_alike(matrices: list[Any]) -> bool:
    """Return whether the matrices are all dense, or all share a code type, group size and column order."""
    if all(isinstance(matrix, Quantised) for matrix in matrices):
        return all(_scheme(matrix) == _scheme(matrices[0]) for matrix in matrices)
    return all(isinstance(matrix, Tensor) for matrix in matrices)


def _scheme(matrix: Quantised) -> tuple[torch.dtype, int, list[int] | None]:
    column_order = None if matrix.columns is None else matrix.columns.tolist()
    return matrix.codes.dtype, matrix.group, column_order


def joined(matrices: list[Any]) -> Tensor | Quantised:
    """Concatenate the matrices along their outputs. They must satisfy `are_alike`."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(matrices)
    codes = torch.cat([matrix.codes.view(torch.uint8) for matrix in matrices]).view(first.codes.dtype)
    scales = torch.cat([matrix.scales for matrix in matrices])
    offsets = None
    if any(matrix.offsets is not None for matrix in matrices):
        offsets = torch.cat([_offsets_or_zeros(matrix) for matrix in matrices])
    return replace(first, codes=codes, scales=scales, offsets=offsets)


def _offsets_or_zeros(matrix: Quantised) -> Tensor:
    return torch.zeros_like(matrix.scales) if matrix.offsets is None else matrix.offsets


def in_int8(weight: Tensor) -> Quantised:
    """Quantise a dense weight [outputs, inputs] to 8 bits, with torchao's symmetric scale for each output."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_  # It is slow to import.

    num_outputs, num_inputs = weight.shape
    module = torch.nn.Linear(num_inputs, num_outputs, bias=False, device="meta")
    # Rounding to bfloat16 first makes the integers the same on every device.
    module.weight = torch.nn.Parameter(weight.bfloat16(), requires_grad=False)
    quantize_(module, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    quantised: Any = module.weight
    # torchao leaves the module in a reference cycle. Without this, the integers would stay in memory even after the
    # kernels had made their own packed copy.
    del module.weight
    return Quantised.of(quantised.qdata, bits=8, scales=quantised.scale.view(-1, 1), offsets=None, group=num_inputs)
