"""Weight-only int8: torchao's symmetric scale per output channel, multiplied in floating point."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from batchrun.runtime.kernels.plain import Linear, PlainKernels

_FEW_ROWS = 24  # Up to here, widening inside the product beats widening first.


class Int8Linears:
    """All products widen their weights into one buffer: on a CPU, fresh pages would cost more than the widening."""

    def __init__(self, kernels: PlainKernels) -> None:
        self._kernels, self._buffer = kernels, torch.empty(0, device=kernels.device, dtype=kernels.dtype)

    def linear(self, weight: Tensor, bias: Tensor | None, is_gated: bool) -> Linear:
        module = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        module.weight = torch.nn.Parameter(weight.bfloat16(), requires_grad=False)  # So every device gets the same.
        quantize_(module, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
        integers, scales = module.weight.qdata, module.weight.scale.flatten()  # type: ignore[attr-defined]
        if len(self._buffer) < integers.numel():
            self._buffer = self._buffer.new_empty(integers.numel())

        ones = self._buffer.new_ones(len(integers))
        has_direct_product = weight.is_cpu and self._buffer.dtype == torch.bfloat16 and weight.shape[1] % 32 == 0

        def multiply(inputs: Tensor) -> Tensor:
            if has_direct_product and len(inputs) <= _FEW_ROWS:
                outputs = torch._weight_int8pack_mm(inputs.contiguous(), integers, ones)
            else:
                outputs = F.linear(inputs, self._buffer[: integers.numel()].view_as(integers).copy_(integers))
            outputs.mul_(scales)
            return outputs if bias is None else outputs.add_(bias)

        return self._kernels.gated_if(is_gated, multiply)
