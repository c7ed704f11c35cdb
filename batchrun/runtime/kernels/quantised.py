"""Weights that stay in 4 or 8 bits, whatever format they came in. Products widen them as they go."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

INT4, INT8, FP8 = torch.uint8, torch.int8, torch.float8_e4m3fn  # The types of `codes`.


@dataclass(frozen=True, eq=False)
class Quantised:
    """A weight is its code's value, times the scale of its group of inputs, plus that group's offset."""

    codes: Tensor  # [outputs, inputs]. A byte of INT4 holds two signed values, the first in its low half.
    scales: Tensor  # [outputs, groups], in fp32.
    offsets: Tensor | None
    group: int  # The last may be shorter.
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
        """From one signed value, or one FP8 value, for each weight."""
        if bits <= 4 and values.shape[1] % 2 == 0:
            halves = values.to(torch.int8).view(torch.uint8) & 15
            values = halves[:, ::2] | halves[:, 1::2] << 4
        offsets = offsets.float().contiguous() if offsets is not None and offsets.any() else None
        return cls(values.contiguous(), scales.float().contiguous(), offsets, group, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.codes.dtype == INT4 else 1)

    @property
    def is_by_output(self) -> bool:
        """Whether the scales can wait until after the sum."""
        return self.scales.shape[1] == 1 and self.offsets is None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: Any) -> "Quantised":
        codes = self.codes.view(torch.uint8)[outputs].view(self.codes.dtype)  # FP8 lacks many operations.
        offsets = None if self.offsets is None else self.offsets[outputs]
        return replace(self, codes=codes, scales=self.scales[outputs], offsets=offsets)

    def to(self, device: torch.device) -> "Quantised":
        moved: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)

    def values(self) -> Tensor:
        if self.codes.dtype != INT4:
            return self.codes
        return torch.stack([self.codes << 4, self.codes], -1).flatten(1).view(torch.int8) >> 4

    def float(self) -> Tensor:
        def spread(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, 1)[:, : self.shape[1]]

        wide = self.values().float().mul_(spread(self.scales))
        wide = wide if self.offsets is None else wide.add_(spread(self.offsets))
        return wide if self.columns is None else wide[:, self.columns.argsort()]


def are_alike(matrices: list[Any]) -> bool:
    """Whether they are all dense, or all quantised in one way."""

    def way(each: Quantised) -> tuple[Any, ...]:
        return each.codes.dtype, each.group, None if each.columns is None else each.columns.tolist()

    if all(isinstance(each, Quantised) for each in matrices):
        return all(way(each) == way(matrices[0]) for each in matrices)
    return all(isinstance(each, Tensor) for each in matrices)


def joined(matrices: list[Any]) -> Tensor | Quantised:
    """Matrices that are alike, with their outputs end to end."""
    first = matrices[0]
    if len(matrices) == 1 or isinstance(first, Tensor):
        return torch.cat(matrices) if matrices[1:] else first
    codes = torch.cat([each.codes.view(torch.uint8) for each in matrices]).view(first.codes.dtype)
    offsets = None
    if any(each.offsets is not None for each in matrices):
        offsets = torch.cat([torch.zeros_like(x.scales) if x.offsets is None else x.offsets for x in matrices])
    return replace(first, codes=codes, scales=torch.cat([each.scales for each in matrices]), offsets=offsets)


def in_int8(weight: Tensor) -> Quantised:
    """With torchao's symmetric scale for each output."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_  # It is slow to import.

    module = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight.bfloat16(), requires_grad=False)  # So every device gets the same.
    quantize_(module, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    result: Any = module.weight
    del module.weight  # torchao leaves the module in a cycle, which would keep the integers beside their packed copy.
    return Quantised.of(result.qdata, 8, result.scale.view(-1, 1), None, weight.shape[1])
