"""What an engine needs of a model: the Network protocol, and the cache that a network works on."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from batchrun.runtime.config import Feature
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload


@dataclass
class KVCache:
    """The tensors of the KV cache and of the recurrent states. The scheduler decides what each slot holds."""

    layers: list[list[Tensor]]
    # The residual stream [slots, hidden] after some numbers of layers: at the early exit, and for taps.
    residuals: dict[int, Tensor] = field(default_factory=dict)
    slot_axis: int = 0  # The axis along which the tensors in `layers` have their slots.
    recurrent: frozenset[int] = frozenset()  # The layers whose tensors are indexed by state, and not by slot.

    def move(self, moves: list[tuple[int, int]], of_states: bool = False) -> None:
        """Copy the contents of slots, or of recurrent states. Each move is a source and a target."""
        tensors = self._state_tensors() if of_states else self._slot_tensors()
        sources_and_targets = list(zip(*moves, strict=True))
        devices = {tensor.device for tensor, _ in tensors}
        indices = {device: upload(sources_and_targets, device).unbind() for device in devices}
        for tensor, axis in tensors:
            sources, targets = indices[tensor.device]
            tensor.index_copy_(axis, targets, tensor.index_select(axis, sources))

    def _state_tensors(self) -> list[tuple[Tensor, int]]:
        """Return each tensor that is indexed by state, with the axis of its states."""
        tensors = []
        for index in sorted(self.recurrent):
            tensors += [(tensor, 0) for tensor in self.layers[index]]
        return tensors

    def _slot_tensors(self) -> list[tuple[Tensor, int]]:
        """Return each tensor that is indexed by slot, with the axis of its slots."""
        tensors = []
        for index, layer in enumerate(self.layers):
            if index not in self.recurrent:
                tensors += [(tensor, self.slot_axis) for tensor in layer]
        return tensors + [(residual, 0) for residual in self.residuals.values()]


class Network(Protocol):
    """A loaded model: batchrun's own decoder, a model of transformers, or one that its owner's code runs."""

    name: str  # Its kernels and precision, for the model identity.
    features: frozenset[Feature]
    devices: dict[torch.device, float]  # Each device's share of the cache.
    layer_kernels: list[PlainKernels]  # Each layer's. Empty if its layers are not batchrun's own.
    head_kernels: PlainKernels  # For sampling, on the device that has the logits.
    num_logits: int
    slot_bytes: int  # The cache that one token takes.
    state_bytes: int  # The recurrent state that one sequence takes.
    can_share: bool  # Whether sequences can share the cache of a common prefix.
    can_run_ahead: bool  # Whether it takes `step.drawn`: tokens that the host has not seen yet.
    writes_itself: bool  # Whether it has a decoding loop that must be used. Its logits then only replay that.

    def new_cache(self, num_slots: int, num_states: int) -> KVCache:
        """Return an uninitialised cache."""

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        """Run a step and update the cache. Return a row for each of `step.logit_rows`, to be given to `logits`."""

    def logits(self, rows: Tensor) -> Tensor:
        """Return the logits [rows, num_logits] of rows that `forward` returned."""

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        """Estimate the memory that a step needs besides the cache."""
