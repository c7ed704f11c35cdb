"""A layer's linear maps and norms, from the checkpoint and the adapter to the kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.plain import Linear, PlainKernels, Weight
from batchrun.runtime.kernels.quantised import Quantised, are_alike, in_int8, joined
from batchrun.runtime.models.adapter import Adapter
from batchrun.runtime.models.weights import Factors, Weights


@dataclass(frozen=True)
class Projection:
    """The adapter is never merged: it is added in fp32, to the adapted rows alone."""

    base: Linear
    low_rank: tuple[Linear, Linear] | None = None
    gate: Linear | None = None  # Unless the product has applied it.

    def __call__(self, inputs: Tensor, adapted: Tensor | None) -> Tensor:
        outputs = self.base(inputs)
        if self.low_rank is not None and adapted is not None:
            down, up = self.low_rank
            outputs[adapted] += up(down(inputs[adapted].float())).to(outputs.dtype)
        return outputs if self.gate is None else self.gate(outputs)


class Linears:
    """Makes the products of one device. A factor that many modules share is prepared, and stored, once."""

    def __init__(self, kernels: PlainKernels, precision: str | None = None) -> None:
        """`precision` matters only if it is a quantised one."""
        self._kernels, self._precision = kernels, precision
        self._prepared: dict[int, tuple[Tensor, Linear]] = {}

    def prepared(self, matrix: Tensor | Quantised) -> Weight:
        """On the device, and in the precision."""
        if isinstance(matrix, Quantised):
            return matrix.to(self._kernels.device)
        placed = self._placed(matrix)
        if self._precision == "int8-dynamic":
            return DynamicInt8.of(placed)
        return in_int8(placed) if self._precision == "int8" else placed

    def of(
        self,
        matrices: list[Tensor | Quantised | Factors],
        biases: list[Tensor | None],
        order: Tensor | None = None,
        is_gated: bool = False,
    ) -> Linear:
        """The maps side by side. Output i is output `order[i]` of the maps laid end to end."""
        sizes = [len(each.up if isinstance(each, Factors) else each) for each in matrices]
        arranged, bias = slice(None) if order is None else order, None
        if any(each is not None for each in biases):
            filled = (torch.zeros(size) if each is None else each for each, size in zip(biases, sizes, strict=True))
            bias = self._placed(torch.cat(list(filled))[arranged]).to(self._kernels.dtype)
        if are_alike(matrices):
            return self._kernels.product(self.prepared(joined(matrices)[arranged]), bias, is_gated)
        moved = None if order is None or order.equal(torch.arange(len(order))) else self._placed(order)
        parts = list(map(self._part, matrices))

        def multiply(inputs: Tensor) -> Tensor:
            outputs = torch.cat([part(inputs) for part in parts], 1) if parts[1:] else parts[0](inputs)
            outputs = outputs if moved is None else outputs.index_select(1, moved)
            return outputs if bias is None else outputs.add_(bias)

        return self._kernels.gated_if(is_gated, multiply)

    def _part(self, matrix: Tensor | Quantised | Factors) -> Linear:
        if not isinstance(matrix, Factors):
            return self._kernels.product(self.prepared(matrix), None)
        down, scale, up = self._factor(matrix.down, True), self._placed(matrix.scale), self._factor(matrix.up, False)
        return lambda inputs: up(down(inputs).mul_(scale))

    def _factor(self, factor: Tensor, is_down: bool) -> Linear:
        key = 2 * id(factor) + is_down
        if key not in self._prepared:
            self._prepared[key] = factor, self._part(factor.T if is_down else factor)
        return self._prepared[key][1]

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._kernels.device).contiguous()


@dataclass(frozen=True)
class LayerSource:
    config: DecoderConfig
    kernels: PlainKernels
    weights: Weights
    adapter: Adapter | None
    linears: Linears
    prefix: str
    index: int

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(f"{self.prefix}.{name}", *shape).to(self.kernels.device, torch.float32)

    def norm(self, name: str, size: int) -> Tensor:
        return self.tensor(f"{name}.weight", size) + self.config.norm_offset

    def projection(
        self,
        block: str,
        inputs: int,
        has_bias: bool,
        order: Tensor | None = None,
        is_gated: bool = False,
        **outputs: int,
    ) -> Projection:
        """The named maps as one product, with `order` as for Linears."""
        device, arranged = self.kernels.device, slice(None) if order is None else order
        modules = {f"{self.prefix}.{block}.{name}": size for name, size in outputs.items()}
        biases = [self.weights.bias(module, size, has_bias) for module, size in modules.items()]
        matrices = [self.weights.matrix(module, size, inputs) for module, size in modules.items()]
        pairs = [
            (self.adapter and self.adapter.take(self.index, f"{block}.{name}", inputs, size))
            or (torch.zeros(inputs, 0), torch.zeros(0, size))
            for name, size in outputs.items()
        ]
        down, up = torch.cat([pair[0] for pair in pairs], 1), torch.block_diag(*(pair[1] for pair in pairs))
        if not len(up):
            return Projection(self.linears.of(matrices, biases, order, is_gated))
        low_rank = self.kernels.wide_linear(down.T.to(device)), self.kernels.wide_linear(up.T[arranged].to(device))
        gate = self.kernels.gate if is_gated else None
        return Projection(self.linears.of(matrices, biases, order), low_rank, gate)
