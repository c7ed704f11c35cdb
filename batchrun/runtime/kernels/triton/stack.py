"""Holds one matrix, or one for each expert, as the kernel in product.py takes them, and launches that kernel."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from batchrun.runtime.kernels.quantised import FP8, INT4, INT8, Quantised, are_alike, joined
from batchrun.runtime.kernels.triton import product

_CODE_NAMES = {INT4: "int4", INT8: "int8", FP8: "fp8"}
# A step is the number of inputs in one turn of the kernel's loop. A matrix instruction takes no fewer than the minimum.
_MAX_STEP = 64
_MIN_STEP = 16
_TILE_OUTPUTS = 64
_SMALL_TILE_ROWS = 16
_LARGE_TILE_ROWS = 64
_MAX_PAIRS_FOR_SMALL_TILES = 32  # For each matrix, on average.


class Routes(NamedTuple):
    """Says which expert takes which pairs of a row and a choice. Expert e takes `order[bounds[e] : bounds[e + 1]]`."""

    order: Tensor
    bounds: Tensor


def can_stack(matrices: list[Any]) -> bool:
    """Return whether the kernel can take these matrices as one stack."""
    if not are_alike(matrices):
        return False
    first = matrices[0]
    if isinstance(first, Tensor):
        return True
    return first.columns is None and _step_for(first) >= _MIN_STEP


def _step_for(matrix: Quantised) -> int:
    """Return the largest step that always lies within one group of inputs."""
    if matrix.scales.shape[1] == 1:
        return _MAX_STEP
    return math.gcd(_MAX_STEP, matrix.group)


class Stack:
    """Some matrices of one shape and kind, end to end on the device."""

    def __init__(self, matrices: list[Any], dtype: torch.dtype) -> None:
        self._width, self._depth = matrices[0].shape
        self._num_matrices = len(matrices)
        stacked = joined(matrices)
        # The kernel needs a pointer for every tensor. Another tensor stands in for each that it will not read.
        if isinstance(stacked, Tensor):
            self._codes = stacked.to(dtype).contiguous()
            self._scales = self._codes
            self._offsets = self._codes
            self._code_name = "dense"
            self._group = 0
            self._has_offsets = False
            self._step = _MAX_STEP
        else:
            codes = stacked.codes.view(torch.uint8) if stacked.codes.dtype == FP8 else stacked.codes
            self._codes = codes.contiguous()
            self._scales = stacked.scales.contiguous()
            self._offsets = self._scales if stacked.offsets is None else stacked.offsets.contiguous()
            self._code_name = _CODE_NAMES[stacked.codes.dtype]
            self._group = 0 if stacked.is_by_output else stacked.group
            self._has_offsets = stacked.offsets is not None
            self._step = _step_for(stacked)

    def multiply(self, inputs: Tensor, routes: Routes | None = None) -> Tensor:
        """Return the products [pairs, width]. There is an input for each pair, or one for all the pairs of a row.

        Without routes, there is one matrix, and a pair is a row.
        """
        num_pairs = len(routes.order) if routes else len(inputs)
        output = inputs.new_empty((num_pairs, self._width))
        if num_pairs == 0:
            return output
        num_experts = self._num_matrices if routes else 0
        has_few_pairs = num_pairs <= _MAX_PAIRS_FOR_SMALL_TILES * self._num_matrices
        tile_rows = _SMALL_TILE_ROWS if has_few_pairs else _LARGE_TILE_ROWS
        max_tiles = cdiv(num_pairs, tile_rows) + min(num_experts, num_pairs)  # Each expert may end in a partial tile.
        product.multiply[max_tiles, cdiv(self._width, _TILE_OUTPUTS)](
            inputs=inputs.contiguous(),
            all_codes=self._codes,
            scales=self._scales,
            offsets=self._offsets,
            output=output,
            order=routes.order if routes else output,
            bounds=routes.bounds if routes else output,
            num_pairs=num_pairs,
            EXPERTS=num_experts,
            EXPERT_BLOCK=next_power_of_2(self._num_matrices),
            PAIRS_PER_INPUT=num_pairs // len(inputs),
            WIDTH=self._width,
            DEPTH=self._depth,
            CODE=self._code_name,
            GROUP=self._group,
            HAS_OFFSETS=self._has_offsets,
            ROWS=tile_rows,
            OUTPUTS=_TILE_OUTPUTS,
            STEP=self._step,
            num_stages=2,
        )
        return output
