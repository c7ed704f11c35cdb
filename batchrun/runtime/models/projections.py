"""Builds a layer's linear maps and norms for one device, from the checkpoint and an optional LoRA adapter."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.plain import Linear, PlainKernels, Weight
from batchrun.runtime.kernels.quantised import Quantised, are_alike, in_int8, joined
from batchrun.runtime.models.adapter import Adapter
from batchrun.runtime.models.weights import Factors, Weights

# (inputs [rows, inputs], the indices of the rows that a LoRA adapter applies to) -> [rows, outputs]
Project = Callable[[Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Projection:
    """A linear map with an optional LoRA adapter. The adapter is never merged: it runs in fp32, on selected rows."""

    base: Linear
    low_rank: tuple[Linear, Linear] | None = None  # The adapter's down and up maps.
    gate: Linear | None = None  # An MLP's gated activation. None if there is none, or if `base` includes it.

    def __call__(self, inputs: Tensor, adapted: Tensor | None) -> Tensor:
        """Map `inputs` [rows, inputs]. `adapted` has the indices of the rows that the adapter applies to."""
        outputs = self.base(inputs)
        if self.low_rank is not None and adapted is not None:
            down, up = self.low_rank
            correction = up(down(inputs[adapted].float()))
            outputs[adapted] += correction.to(outputs.dtype)
        return outputs if self.gate is None else self.gate(outputs)


class Linears:
    """Turns weight matrices into callable linear maps on one device.

    A matrix may be dense, quantised, or a product of low-rank `Factors`. A shared factor is stored only once.
    """

    def __init__(self, kernels: PlainKernels, precision: str | None = None) -> None:
        """`precision` is the value of --precision. Only "int8" and "int8-dynamic" have an effect here."""
        self._kernels = kernels
        self._precision = precision
        # Maps (id(factor), is_transposed) to the factor and its linear map. Holding the factor keeps its id unique.
        self._factor_products: dict[tuple[int, bool], tuple[Tensor, Linear]] = {}

    def prepared(self, matrix: Tensor | Quantised) -> Weight:
        """Return a matrix on the device, quantised if the precision asks for that."""
        if isinstance(matrix, Quantised):
            return matrix.to(self._kernels.device)
        placed = self._on_device(matrix)
        if self._precision == "int8-dynamic":
            return DynamicInt8.of(placed)
        if self._precision == "int8":
            return in_int8(placed)
        return placed

    def of(
        self,
        matrices: list[Tensor | Quantised | Factors],
        biases: list[Tensor | None],
        order: Tensor | None = None,
        is_gated: bool = False,
    ) -> Linear:
        """Return one linear map that computes several, such as Q, K and V, and concatenates their outputs.

        Its output i is element `order[i]` of that concatenation. With `is_gated`, it also applies an MLP's activation.
        """
        rows = slice(None) if order is None else order
        bias = _joined_bias(matrices, biases)
        if bias is not None:
            bias = self._on_device(bias[rows]).to(self._kernels.dtype)
        if are_alike(matrices):
            weight = self.prepared(joined(matrices)[rows])
            return self._kernels.product(weight, bias, is_gated)

        # Factorised or differently quantised matrices cannot be joined, so apply each and concatenate the outputs.
        reordering = None
        if order is not None and not order.equal(torch.arange(len(order))):
            reordering = self._on_device(order)
        products = [self._product(matrix) for matrix in matrices]

        def multiply(inputs: Tensor) -> Tensor:
            parts = [product(inputs) for product in products]
            outputs = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            if reordering is not None:
                outputs = outputs.index_select(1, reordering)
            return outputs if bias is None else outputs.add_(bias)

        return self._kernels.gated_if(is_gated, multiply)

    def _product(self, matrix: Tensor | Quantised | Factors) -> Linear:
        if not isinstance(matrix, Factors):
            return self._kernels.product(self.prepared(matrix), None)
        down = self._factor_product(matrix.down, is_transposed=True)
        scale = self._on_device(matrix.scale)
        up = self._factor_product(matrix.up, is_transposed=False)
        return lambda inputs: up(down(inputs).mul_(scale))

    def _factor_product(self, factor: Tensor, is_transposed: bool) -> Linear:
        key = (id(factor), is_transposed)
        if key not in self._factor_products:
            self._factor_products[key] = (factor, self._product(factor.T if is_transposed else factor))
        _, product = self._factor_products[key]
        return product

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._kernels.device).contiguous()


def _joined_bias(matrices: list[Tensor | Quantised | Factors], biases: list[Tensor | None]) -> Tensor | None:
    """Return the biases end to end, with zeros for maps that have none. Return None if no map has one."""
    if all(bias is None for bias in biases):
        return None
    parts = []
    for matrix, bias in zip(matrices, biases, strict=True):
        num_outputs = len(matrix.up if isinstance(matrix, Factors) else matrix)
        parts.append(torch.zeros(num_outputs) if bias is None else bias)
    return torch.cat(parts)


@dataclass(frozen=True)
class LayerSource:
    """Everything that one layer is built from.

    The methods accept names relative to `prefix`. To "take" a tensor is to remove it from `weights`.
    """

    config: DecoderConfig
    kernels: PlainKernels
    weights: Weights
    adapter: Adapter | None
    linears: Linears
    prefix: str  # Such as "model.layers.3".
    index: int

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Take a tensor, and return it on the layer's device in fp32."""
        return self.weights.take(f"{self.prefix}.{name}", *shape).to(self.kernels.device, torch.float32)

    def norm(self, name: str, size: int) -> Tensor:
        """Take a norm's weight and add `norm_offset`, since models such as Gemma multiply by 1 + weight."""
        return self.tensor(f"{name}.weight", size) + self.config.norm_offset

    def projection(
        self,
        block: str,
        input_size: int,
        output_sizes: dict[str, int],
        *,
        has_bias: bool = False,
        order: Tensor | None = None,
        is_gated: bool = False,
    ) -> Projection:
        """Take the linear modules of `block` that `output_sizes` names, and fuse them into one projection.

        For example, `block` may be "mlp", with sizes for "gate_proj" and "up_proj". See `Linears.of` for `order`.
        """
        paths = {f"{block}.{name}" if block else name: size for name, size in output_sizes.items()}
        modules = {f"{self.prefix}.{path}": size for path, size in paths.items()}
        biases = [self.weights.bias(module, size, has_bias) for module, size in modules.items()]
        matrices = [self.weights.matrix(module, size, input_size) for module, size in modules.items()]
        lora_pairs = [self._lora_pair(path, input_size, size) for path, size in paths.items()]
        downs, ups = zip(*lora_pairs, strict=True)
        down = torch.cat(downs, 1)  # [inputs, total rank]
        up = torch.block_diag(*ups)  # [total rank, total outputs]
        if len(up) == 0:  # The total rank is 0, so none of the modules is adapted.
            return Projection(self.linears.of(matrices, biases, order, is_gated))

        device = self.kernels.device
        ordered_up = up.T if order is None else up.T[order]
        low_rank = (self.kernels.wide_linear(down.T.to(device)), self.kernels.wide_linear(ordered_up.to(device)))
        # The activation must wait until the adapter has been added.
        gate = self.kernels.gate if is_gated else None
        return Projection(self.linears.of(matrices, biases, order), low_rank, gate)

    def _lora_pair(self, path: str, input_size: int, output_size: int) -> tuple[Tensor, Tensor]:
        """Take a module's LoRA matrices. They have rank 0 if the module is not adapted."""
        pair = self.adapter.take(self.index, path, input_size, output_size) if self.adapter else None
        return pair or (torch.zeros(input_size, 0), torch.zeros(0, output_size))
