"""What an engine needs of a model."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload


@dataclass
class Cache:
    layers: list[list[Tensor]]
    # The residual stream [slots, hidden] after some numbers of layers: at the early exit, and for taps.
    residuals: dict[int, Tensor] = field(default_factory=dict)
    slot_axis: int = 0  # Of the tensors in `layers`.
    recurrent: frozenset[int] = frozenset()  # Layers whose tensors are by state, and not by slot.

    def move(self, moves: list[tuple[int, int]], of_states: bool = False) -> None:
        """Copies what these slots, or these states, hold: each from its first number to its second."""
        layers = (layer for index, layer in enumerate(self.layers) if (index in self.recurrent) == of_states)
        tensors = [(each, 0 if of_states else self.slot_axis) for layer in layers for each in layer]
        tensors += [] if of_states else [(each, 0) for each in self.residuals.values()]
        slots = {
            device: upload(list(zip(*moves, strict=True)), device).unbind() for device in {x.device for x, _ in tensors}
        }
        for tensor, axis in tensors:
            source, target = slots[tensor.device]
            tensor.index_copy_(axis, target, tensor.index_select(axis, source))


class Network(Protocol):
    name: str  # For the identity.
    devices: dict[torch.device, float]  # Each one's share of the cache.
    head_kernels: PlainKernels  # For sampling, on the device that has the logits.
    num_logits: int
    slot_bytes: int
    state_bytes: int
    can_share: bool
    can_run_ahead: bool  # Whether it takes `step.drawn`.
    writes_itself: bool  # Whether it has a decoding loop that must be used. Its logits then only replay that.

    def new_cache(self, num_slots: int, num_states: int) -> Cache: ...

    def forward(self, step: Step, cache: Cache) -> Tensor:
        """Updates the cache. Returns a row for each of `step.logit_rows`, to be given to `logits`."""

    def logits(self, rows: Tensor) -> Tensor: ...

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        """An estimate of what a step needs besides the cache."""
