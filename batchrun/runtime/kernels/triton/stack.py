"""Stores weight matrices in the layout of the Triton matmul kernel in `product.py`, and launches that kernel.

A stack holds either one linear layer's matrix, or one matrix for each expert of a mixture of experts. A "pair" is an
input row together with one expert that it is routed to. A quantised matrix stores 4-bit or 8-bit "codes", and each
group of adjacent input features shares one scale (see `kernels/quantised.py`).
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from batchrun.runtime.kernels.quantised import FP8, INT4, INT8, Quantised, are_alike, joined
from batchrun.runtime.kernels.triton import product

_CODE_NAMES = {INT4: "int4", INT8: "int8", FP8: "fp8"}
# The step is the number of input features per iteration of the kernel's inner loop. `tl.dot` needs at least 16.
_MAX_STEP = 64
_MIN_STEP = 16
# Each kernel program computes one tile of the output. These are the tile's width and its two possible heights.
_TILE_OUTPUTS = 64
_SMALL_TILE_ROWS = 16
_LARGE_TILE_ROWS = 64
_MAX_PAIRS_FOR_SMALL_TILES = 32  # Small tiles are used up to this average number of pairs per matrix.


class Routes(NamedTuple):
    """The pairs, grouped by expert. The indices of expert e's pairs are `order[bounds[e] : bounds[e + 1]]`."""

    order: Tensor
    bounds: Tensor


def can_stack(matrices: list[Any]) -> bool:
    """Return whether the kernel can take these matrices as one stack."""
    if not are_alike(matrices):
        return False
    first = matrices[0]
    if isinstance(first, Tensor):
        return True
    has_inputs_in_order = first.columns is None  # The kernel cannot permute the input features.
    return has_inputs_in_order and _step_for(first) >= _MIN_STEP


def _step_for(matrix: Quantised) -> int:
    """Return the largest step that never crosses a quantisation group, since the kernel loads one scale per step."""
    has_one_group = matrix.scales.shape[1] == 1
    if has_one_group:
        return _MAX_STEP
    return math.gcd(_MAX_STEP, matrix.group)


class Stack:
    """Matrices with the same shape and quantisation, concatenated along their output dimension on the GPU."""

    def __init__(self, matrices: list[Any], dtype: torch.dtype) -> None:
        self._out_features, self._in_features = matrices[0].shape
        self._num_matrices = len(matrices)
        stacked = joined(matrices)
        # The kernel needs a pointer for every argument, so absent scales or offsets get another tensor as a dummy.
        if isinstance(stacked, Tensor):
            self._codes = stacked.to(dtype).contiguous()
            self._scales = self._codes
            self._offsets = self._codes
            self._code_name = "dense"
            self._group = 0
            self._has_offsets = False
            self._step = _MAX_STEP
        else:
            # FP8 is passed as bytes and decoded in the kernel, because GPUs before Ada lack the type.
            codes = stacked.codes.view(torch.uint8) if stacked.codes.dtype == FP8 else stacked.codes
            self._codes = codes.contiguous()
            self._scales = stacked.scales.contiguous()
            self._offsets = self._scales if stacked.offsets is None else stacked.offsets.contiguous()
            self._code_name = _CODE_NAMES[stacked.codes.dtype]
            # A group size of 0 tells the kernel to apply one scale per output, after the sum.
            self._group = 0 if stacked.has_per_output_scale else stacked.group
            self._has_offsets = stacked.offsets is not None
            self._step = _step_for(stacked)

    def multiply(self, inputs: Tensor, routes: Routes | None = None) -> Tensor:
        """Multiply each pair's input by its expert's matrix, and return [pairs, output features].

        `inputs` has either one row per pair, or one row per token that all of the token's pairs share. Without
        `routes`, the stack must hold a single matrix, and each input row is one pair.
        """
        num_pairs = len(routes.order) if routes else len(inputs)
        output = inputs.new_empty((num_pairs, self._out_features))
        if num_pairs == 0:
            return output
        num_experts = self._num_matrices if routes else 0
        has_few_pairs = num_pairs <= _MAX_PAIRS_FOR_SMALL_TILES * self._num_matrices
        tile_rows = _SMALL_TILE_ROWS if has_few_pairs else _LARGE_TILE_ROWS
        max_tiles = cdiv(num_pairs, tile_rows) + min(num_experts, num_pairs)  # Each expert may end in a partial tile.
        product.multiply[max_tiles, cdiv(self._out_features, _TILE_OUTPUTS)](
            inputs=inputs.contiguous(),
            all_codes=self._codes,
            scales=self._scales,
            offsets=self._offsets,
            output=output,
            # Without routes the kernel reads neither of these two, and `output` is only a dummy pointer.
            order=routes.order if routes else output,
            bounds=routes.bounds if routes else output,
            num_pairs=num_pairs,
            EXPERTS=num_experts,
            EXPERT_BLOCK=next_power_of_2(self._num_matrices),
            PAIRS_PER_INPUT=num_pairs // len(inputs),
            WIDTH=self._out_features,
            DEPTH=self._in_features,
            CODE=self._code_name,
            GROUP=self._group,
            HAS_OFFSETS=self._has_offsets,
            ROWS=tile_rows,
            OUTPUTS=_TILE_OUTPUTS,
            STEP=self._step,
            num_stages=2,
        )
        return output
