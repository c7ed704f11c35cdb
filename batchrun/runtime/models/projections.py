"""A layer's linear maps and norms, from the checkpoint and the adapter to the kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchrun.runtime.kernels.plain import Linear, PlainKernels
from batchrun.runtime.models.adapter import Adapter
from batchrun.runtime.models.config import DecoderConfig
from batchrun.runtime.models.weights import Weights


@dataclass(frozen=True)
class Projection:
    """The adapter is never merged: it is added in fp32, to the adapted rows alone."""

    base: Linear
    low_rank: tuple[Tensor, Tensor] | None

    def __call__(self, inputs: Tensor, adapted: Tensor | None) -> Tensor:
        outputs = self.base(inputs)
        if self.low_rank is not None and adapted is not None:
            down, up = self.low_rank
            outputs[adapted] += (inputs[adapted].float() @ down @ up).to(outputs.dtype)
        return outputs


@dataclass(frozen=True)
class LayerSource:
    config: DecoderConfig
    kernels: PlainKernels
    weights: Weights
    adapter: Adapter | None
    make_linear: Callable[[Tensor, Tensor | None], Linear]
    prefix: str
    index: int

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(f"{self.prefix}.{name}", *shape).to(self.kernels.device, torch.float32)

    def norm(self, name: str, size: int) -> Tensor:
        return self.tensor(f"{name}.weight", size) + self.config.norm_offset

    def projection(
        self, block: str, inputs: int, has_bias: bool, order: Tensor | None = None, **outputs: int
    ) -> Projection:
        """The named maps as one product. Output i is output `order[i]` of the maps laid end to end."""
        device = self.kernels.device
        arranged = slice(None) if order is None else order

        def stacked(kind: str, *columns: int) -> Tensor:
            parts = [
                self.weights.take(f"{self.prefix}.{block}.{n}.{kind}", size, *columns) for n, size in outputs.items()
            ]
            return torch.cat(parts)[arranged].to(device, self.kernels.dtype)

        base = self.make_linear(stacked("weight", inputs), stacked("bias") if has_bias else None)
        pairs = [
            (self.adapter and self.adapter.take(self.index, f"{block}.{name}", inputs, size))
            or (torch.zeros(inputs, 0), torch.zeros(0, size))
            for name, size in outputs.items()
        ]
        down, up = torch.cat([pair[0] for pair in pairs], 1), torch.block_diag(*(pair[1] for pair in pairs))
        return Projection(base, (down.to(device), up[:, arranged].to(device)) if len(up) else None)
