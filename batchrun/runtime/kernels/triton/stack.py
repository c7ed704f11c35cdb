"""One matrix, or one for each expert, as the product kernel takes them."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from batchrun.runtime.kernels.quantised import FP8, INT4, INT8, Quantised, are_alike, joined
from batchrun.runtime.kernels.triton import product

_CODES = {INT4: "int4", INT8: "int8", FP8: "fp8"}
_STEP, _LEAST_STEP = 64, 16  # Of inputs. A matrix instruction takes no fewer.
_OUTPUTS, _FEW_ROWS, _MANY_ROWS = 64, 16, 64


def can_stack(matrices: list[Any]) -> bool:
    first = matrices[0]
    return are_alike(matrices) and (
        isinstance(first, Tensor)
        or (first.columns is None and (first.scales.shape[1] == 1 or _step(first) >= _LEAST_STEP))
    )


def _step(matrix: Quantised) -> int:
    """It lies within one group."""
    return _STEP if matrix.scales.shape[1] == 1 else math.gcd(_STEP, matrix.group)


class Stack:
    def __init__(self, matrices: list[Any], dtype: torch.dtype) -> None:
        (self._width, depth), whole, self._count = matrices[0].shape, joined(matrices), len(matrices)
        if isinstance(whole, Tensor):
            self._tensors, self._step = [whole.to(dtype).contiguous()] * 3, _STEP  # Only the first is read.
            self._form = depth, "dense", 0, False
        else:
            codes = whole.codes.view(torch.uint8) if whole.codes.dtype == FP8 else whole.codes
            offsets = whole.scales if whole.offsets is None else whole.offsets
            self._tensors, self._step = [each.contiguous() for each in (codes, whole.scales, offsets)], _step(whole)
            self._form = (
                depth,
                _CODES[whole.codes.dtype],
                whole.group * (not whole.is_by_output),
                offsets is whole.offsets,
            )

    def multiply(self, inputs: Tensor, routes: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`routes` is the kernel's `order` and `bounds`. The inputs are of each pair, or else of each row."""
        pairs, experts = (len(routes[0]), self._count) if routes else (len(inputs), 0)
        output, rows = inputs.new_empty((pairs, self._width)), _FEW_ROWS if pairs <= 32 * self._count else _MANY_ROWS
        if pairs:
            product.multiply[cdiv(pairs, rows) + min(experts, pairs), cdiv(self._width, _OUTPUTS)](
                *(inputs.contiguous(), *self._tensors, output, *(routes or [output] * 2), pairs),
                *(experts, next_power_of_2(self._count), pairs // len(inputs), self._width, *self._form),
                *(rows, _OUTPUTS, self._step),
                num_stages=2,
            )
        return output
