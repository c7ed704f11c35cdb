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

from batchrun.runtime.kernels.quantised import FP4, FP8, INT4, INT8, MAX_WIDENED_BYTES, Quantised, are_alike, joined
from batchrun.runtime.kernels.triton import product
from batchrun.runtime.kernels.triton.card import MAX_REGISTERS

_CODE_NAMES = {INT4: "int4", INT8: "int8", FP4: "fp4", FP8: "fp8"}
# The step is the number of input features per iteration of the kernel's inner loop. `tl.dot` needs at least 16.
_MAX_STEP = 64
_MIN_STEP = 16
_WIDENED_OUTPUTS = 64  # The number of outputs that one program widens.


class Tiling(NamedTuple):
    """The part of the output that one program computes, and the resources that it gets."""

    rows: int
    outputs: int
    warps: int
    stages: int


class Routes(NamedTuple):
    """The pairs, grouped by expert. The indices of expert e's pairs are `order[bounds[e] : bounds[e + 1]]`."""

    order: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, experts: Tensor, num_experts: int) -> "Routes":
        """Group the pairs, given each one's expert. This does not wait for the device."""
        sorted_experts, order = experts.sort(stable=True)
        # The extra number also finds where the last expert's pairs end.
        numbers = torch.arange(num_experts + 1, device=experts.device)
        return cls(order, bounds=torch.searchsorted(sorted_experts, numbers, out_int32=True))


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

    def __init__(self, matrices: list[Any], dtype: torch.dtype, has_fp8: bool, biases: Tensor | None = None) -> None:
        """`has_fp8` says whether the GPU converts FP8 itself. `biases` has a row for each matrix."""
        self._out_features, self._in_features = matrices[0].shape
        self.num_matrices = len(matrices)
        self._biases = None if biases is None else biases.contiguous()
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
            # Small floats are passed as bytes, because not every GPU has their types.
            codes = stacked.codes if stacked.codes.dtype == INT8 else stacked.codes.view(torch.uint8)
            self._codes = codes.contiguous()
            self._scales = stacked.scales.contiguous()
            self._offsets = self._scales if stacked.offsets is None else stacked.offsets.contiguous()
            self._code_name = _CODE_NAMES[stacked.codes.dtype]
            if stacked.codes.dtype == FP8 and not has_fp8:
                self._code_name = "fp8 bits"
            # A group size of 0 tells the kernel to apply one scale per output, after the sum.
            self._group = 0 if stacked.has_per_output_scale else stacked.group
            self._has_offsets = stacked.offsets is not None
            self._step = _step_for(stacked)

    @property
    def form(self) -> str:
        """A name that two stacks share if they compile to the same kernels."""
        shape = f"{self.num_matrices}x{self._out_features}x{self._in_features}"
        offsets = " offsets" if self._has_offsets else ""
        biases = "" if self._biases is None else " biases"
        return f"{shape} {self._code_name} group {self._group}{offsets}{biases}"

    def multiply(self, inputs: Tensor, tiling: Tiling, routes: Routes | None = None) -> Tensor:
        """Multiply each pair's input by its expert's matrix, and return [pairs, output features].

        `inputs` has either one row per pair, or one row per token that all of the token's pairs share. Without
        `routes`, the stack must hold a single matrix, and each input row is one pair.
        """
        num_pairs = len(routes.order) if routes else len(inputs)
        output = inputs.new_empty((num_pairs, self._out_features))
        if num_pairs == 0:
            return output
        num_experts = self.num_matrices if routes else 0
        num_tiles = cdiv(num_pairs, tiling.rows) + min(num_experts, num_pairs)  # Each expert may end in a partial tile.
        product.multiply[num_tiles * cdiv(self._out_features, tiling.outputs),](
            inputs=inputs.contiguous(),
            all_codes=self._codes,
            scales=self._scales,
            offsets=self._offsets,
            biases=output if self._biases is None else self._biases,
            output=output,
            # Without routes the kernel reads neither of these two, and `output` is only a dummy pointer.
            order=routes.order if routes else output,
            bounds=routes.bounds if routes else output,
            num_pairs=num_pairs,
            num_tiles=num_tiles,
            EXPERTS=num_experts,
            EXPERT_BLOCK=next_power_of_2(self.num_matrices),
            pairs_per_input=num_pairs // len(inputs),
            WIDTH=self._out_features,
            DEPTH=self._in_features,
            CODE=self._code_name,
            GROUP=self._group,
            HAS_OFFSETS=self._has_offsets,
            HAS_BIASES=self._biases is not None,
            ROWS=tiling.rows,
            OUTPUTS=tiling.outputs,
            STEP=self._step,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=MAX_REGISTERS,
        )
        return output

    def multiply_widened(self, inputs: Tensor) -> Tensor:
        """Widen the stack's one quantised matrix into temporary memory, and have cuBLAS multiply by that.

        The product kernel widens the weights again for each tile of rows, so this is faster for many rows.
        """
        output = inputs.new_empty((len(inputs), self._out_features))
        row_bytes = self._in_features * inputs.itemsize
        outputs_per_part = max(MAX_WIDENED_BYTES // row_bytes // _WIDENED_OUTPUTS, 1) * _WIDENED_OUTPUTS
        scratch = inputs.new_empty((min(outputs_per_part, self._out_features), self._in_features))
        for first in range(0, self._out_features, outputs_per_part):
            end = min(first + outputs_per_part, self._out_features)
            product.widen[cdiv(self._in_features, self._step), cdiv(end - first, _WIDENED_OUTPUTS)](
                all_codes=self._codes,
                scales=self._scales,
                offsets=self._offsets,
                dense=scratch,
                first_output=first,
                end_output=end,
                DEPTH=self._in_features,
                CODE=self._code_name,
                GROUP=self._group or self._in_features,  # Unscaled sums could overflow in fp16.
                HAS_OFFSETS=self._has_offsets,
                OUTPUTS=_WIDENED_OUTPUTS,
                STEP=self._step,
            )
            torch.mm(inputs, scratch[: end - first].T, out=output[:, first:end])
        return output if self._biases is None else output.add_(self._biases)
