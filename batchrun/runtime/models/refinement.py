"""LULUV2's second pass: the same layers again, each one gated, and nudged by what it gave in the first pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.weights import Weights

_EPSILON = 1e-6  # Whatever the config says.


class _Adapter:
    def __init__(self, weights: Weights, prefix: str, hidden: int, layer_gate: Tensor, kernels: PlainKernels) -> None:
        def wide(name: str, *shape: int) -> Tensor:
            return weights.take(f"{prefix}.{name}", *shape).to(kernels.device, torch.float32)

        rank, self._dtype = weights.outputs_of(f"{prefix}.down"), kernels.dtype
        self._norms = wide("x_norm.weight", hidden), wide("cond_norm.weight", hidden)
        halves = wide("down.weight", rank, 2 * hidden).to(kernels.dtype).chunk(2, 1)
        self._downs = [kernels.linear(half.contiguous(), None) for half in halves]
        self._up = kernels.linear(wide("up.weight", hidden, rank).to(kernels.dtype), None)
        self._gate, self._layer_gate = wide("gate").sigmoid().item(), layer_gate.float().sigmoid().item()

    def condition(self, first_pass: Tensor) -> Tensor:
        return self._half(1, first_pass)

    def refined(self, entering: Tensor, leaving: Tensor, condition: Tensor) -> Tensor:
        nudge = self._up(F.silu(self._half(0, entering) + condition))
        return entering.lerp_(leaving, self._layer_gate).add_(nudge, alpha=self._gate)

    def _half(self, which: int, state: Tensor) -> Tensor:
        norm = self._norms[which]
        return self._downs[which](F.rms_norm(state, norm.shape, norm, _EPSILON).to(self._dtype))


class Refinement:
    def __init__(self, weights: Weights, hidden: int, kernel_sets: list[PlainKernels]) -> None:
        """There is a set of kernels for each base layer."""
        starts, gates = weights.take("pass_embed", 2, hidden).float(), weights.take("layer_gates", len(kernel_sets))
        self.first_start, self._second_start = starts[0].to(kernel_sets[0].device), starts[1].to(kernel_sets[-1].device)
        self._adapters = [
            _Adapter(weights, f"adapters.{i}", hidden, gates[i], each) for i, each in enumerate(kernel_sets)
        ]
        weights.refuse_leftovers()

    def after_layer(self, index: int, entering: Tensor, leaving: Tensor, conditions: list[Tensor]) -> Tensor:
        """The residual stream that goes on. `index` counts both passes, and the first fills `conditions`."""
        count = len(self._adapters)
        if index >= count:
            return self._adapters[index - count].refined(entering, leaving, conditions[index - count])
        conditions.append(self._adapters[index].condition(leaving))
        return leaving + self._second_start if index == count - 1 else leaving
