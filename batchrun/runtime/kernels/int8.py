"""Weight-only int8: torchao's symmetric scale per output channel, multiplied in floating point."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 24  # Up to here, widening inside the product beats widening first.


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, and each output's scale."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_  # It is slow to import.

    module = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight.bfloat16(), requires_grad=False)  # So every device gets the same.
    quantize_(module, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    result = module.weight
    del module.weight  # torchao leaves the module in a cycle, which would keep the integers beside their packed copy.
    return result.qdata, result.scale.flatten()  # type: ignore[attr-defined]


class Int8Products:
    """All products widen their weights into one buffer: on a CPU, fresh pages would cost more than the widening."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._buffer = torch.empty(0, dtype=dtype)

    def product(self, integers: Tensor, scales: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        if len(self._buffer) < integers.numel():
            self._buffer = self._buffer.new_empty(integers.numel(), device=integers.device)

        ones = self._buffer.new_ones(len(integers))
        has_direct_product = integers.is_cpu and self._buffer.dtype == torch.bfloat16 and integers.shape[1] % 32 == 0

        def multiply(inputs: Tensor) -> Tensor:
            if has_direct_product and len(inputs) <= _FEW_ROWS:
                outputs = torch._weight_int8pack_mm(inputs.contiguous(), integers, ones)
            else:
                outputs = F.linear(inputs, self._buffer[: integers.numel()].view_as(integers).copy_(integers))
            outputs.mul_(scales)
            return outputs if bias is None else outputs.add_(bias)

        return multiply
