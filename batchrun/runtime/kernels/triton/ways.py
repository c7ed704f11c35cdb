"""Chooses how a stack of matrices is multiplied, for each amount of work, and checks the choice on its real weights.

A "way" is either a tiling of our product kernel, or widening the matrix and calling cuBLAS. The amount of work is the
mean number of rows that one matrix of the stack gets. See stack.py.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.core.errors import one_line
from batchrun.runtime.kernels.self_check import is_within_rounding
from batchrun.runtime.kernels.triton.stack import Routes, Stack, Tiling
from batchrun.runtime.kernels.tuning import Tuner

Way = Tiling | None
WIDENED: Way = None

_SMALL_TILES = Tiling(rows=16, outputs=64, warps=4, stages=2)
# A tile widens its weights once for all of its rows. With 128 rows, that takes less time than the tensor cores do.
_NARROW_TILES = Tiling(rows=128, outputs=64, warps=4, stages=3)
_LARGE_TILES = [Tiling(rows=128, outputs=128, warps=8, stages=3), Tiling(rows=256, outputs=128, warps=8, stages=3)]
_FP32_TILES = Tiling(rows=64, outputs=64, warps=4, stages=2)  # Products in fp32 do not use the tensor cores.
_MAX_TRIED_PAIRS = 1 << 16
_CHECKED_OUTPUTS = 256


class Load(NamedTuple):
    """An amount of work, with the ways to do it. The first is taken if they are not timed."""

    max_rows: int  # The last load also takes anything larger.
    ways: list[Way]


def loads_of(dtype: torch.dtype, has_experts: bool) -> list[Load]:
    few = Load(32, [_SMALL_TILES])
    if dtype == torch.float32:
        return [few, Load(128, [_FP32_TILES if has_experts else WIDENED])]
    if has_experts:
        return [few, Load(128, [_LARGE_TILES[0], _NARROW_TILES]), Load(512, [*_LARGE_TILES])]
    many: list[Way] = [WIDENED, *_LARGE_TILES]
    return [few, Load(128, [_NARROW_TILES, WIDENED]), Load(512, many), Load(2048, many)]


def multiply(stack: Stack, way: Way, inputs: Tensor, routes: Routes | None) -> Tensor:
    return stack.multiply_widened(inputs) if way is None else stack.multiply(inputs, way, routes)


class WrongProduct(Exception):
    """A product failed, or disagreed with PyTorch's, on the model's own weights."""


class ChosenProduct:
    """Multiplies by a stack, in the way that was chosen for the number of rows."""

    def __init__(self, stack: Stack, ways_by_max_rows: dict[int, Way]) -> None:
        self._stack = stack
        self._ways_by_max_rows = ways_by_max_rows

    def __call__(self, inputs: Tensor, routes: Routes | None = None) -> Tensor:
        rows_per_matrix = (len(routes.order) if routes else len(inputs)) / self._stack.num_matrices
        fitting = [max_rows for max_rows in self._ways_by_max_rows if rows_per_matrix <= max_rows]
        max_rows = min(fitting, default=max(self._ways_by_max_rows))
        return multiply(self._stack, self._ways_by_max_rows[max_rows], inputs, routes)


class Ways:
    """Builds the products of one device. The first stack of each form decides for the others, which are alike."""

    def __init__(self, device: torch.device, dtype: torch.dtype, has_fp8: bool) -> None:
        # Without a tuner, as for the made-up matrices of the self-check, nothing is timed or checked.
        self.tuner: Tuner | None = None
        self._device = device
        self._dtype = dtype
        self._has_fp8 = has_fp8
        self._chosen: dict[str, dict[int, Way]] = {}

    def product(self, matrices: list[Any], biases: Tensor | None, has_experts: bool) -> ChosenProduct:
        """Return the product with these matrices, or raise WrongProduct. `biases` has a row for each matrix."""
        stack = Stack(matrices, self._dtype, self._has_fp8, biases)
        loads = loads_of(self._dtype, has_experts)
        if self.tuner is None:
            return ChosenProduct(stack, {load.max_rows: load.ways[0] for load in loads})
        if stack.form not in self._chosen:
            chosen = {}
            for load in loads:
                sample = _Sample(matrices, load.max_rows, has_experts, self._device, self._dtype)
                chosen[load.max_rows] = _fastest(self.tuner, stack, load, sample)
                sample.check(stack, chosen[load.max_rows], biases)
            self._chosen[stack.form] = chosen
        return ChosenProduct(stack, self._chosen[stack.form])


class _Sample:
    """Random inputs for a stack, with each row sent to a random expert."""

    def __init__(
        self, matrices: list[Any], rows_per_matrix: int, has_experts: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._matrices = matrices
        generator = torch.Generator(device).manual_seed(0)
        num_pairs = min(rows_per_matrix * len(matrices), _MAX_TRIED_PAIRS) - 1  # The last tile is then partly filled.
        self.inputs = torch.randn((num_pairs, matrices[0].shape[1]), generator=generator, device=device, dtype=dtype)
        self._experts = torch.randint(len(matrices), (num_pairs,), generator=generator, device=device)
        self.routes = Routes.of(self._experts, len(matrices)) if has_experts else None

    def check(self, stack: Stack, way: Way, biases: Tensor | None) -> None:
        """Compare some outputs of the first and the last matrix with PyTorch's."""
        try:
            got = multiply(stack, way, self.inputs, self.routes)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton has exception types of its own.
            raise WrongProduct(one_line(error)) from error
        outputs = torch.linspace(0, got.shape[1] - 1, _CHECKED_OUTPUTS, device=got.device).long()
        for expert in {0, len(self._matrices) - 1}:
            is_routed = self._experts == expert
            expected = self.inputs[is_routed].float() @ self._matrices[expert][outputs].float().T
            if biases is not None:
                expected += biases[expert, outputs]
            if not is_within_rounding(got[:, outputs][is_routed].float(), expected, got.dtype):
                raise WrongProduct("it disagreed with PyTorch on the model's weights")


def _fastest(tuner: Tuner, stack: Stack, load: Load, sample: _Sample) -> Way:
    by_name = {str(way): way for way in load.ways}
    candidates = {name: partial(multiply, stack, way, sample.inputs, sample.routes) for name, way in by_name.items()}
    return by_name[tuner.fastest(f"{stack.form} {sample.inputs.dtype} rows {load.max_rows}", candidates)]
