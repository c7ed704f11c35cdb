"""The interface between the engine and a model: the Network protocol, and the cache that a network works on.

A step is one forward pass, with a row for each token. A slot is one token's place in the cache.
"""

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
    # The residual stream [slots, hidden], by the number of layers that have run. It is kept only where something reads
    # it later, such as the early exit or a request to save hidden states.
    residuals: dict[int, Tensor] = field(default_factory=dict)
    slot_axis: int = 0  # The axis along which the tensors in `layers` have their slots.
    recurrent: frozenset[int] = frozenset()  # The layers whose tensors are indexed by state, and not by slot.

    def move(self, moves: list[tuple[int, int]], of_states: bool = False) -> None:
        """Copy the contents of slots, or of recurrent states. Each move is a (source, target) pair."""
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
    """A loaded model: batchrun's own decoder, a transformers model, or one that runs the code in --model-code."""

    features: frozenset[Feature]
    devices: dict[torch.device, float]  # The fraction of the cache that each device holds.
    layer_kernels: list[PlainKernels]  # The kernels of each layer. Empty unless this is batchrun's own decoder.
    head_kernels: PlainKernels  # The kernels that sample tokens, on the device that has the logits.
    num_logits: int
    slot_bytes: int  # The bytes of cache that one token takes.
    state_bytes: int  # The bytes of recurrent state that one sequence takes.
    can_share: bool  # Whether sequences can share the cache of a common prefix.
    can_run_ahead: bool  # Whether it accepts `step.drawn`: sampled tokens that have not been copied to the host yet.
    # Whether the model can generate only through its own decoding loop. If so, the logits of a generation just force
    # the tokens that this loop chose.
    has_own_decoding_loop: bool

    @property
    def name(self) -> str:
        """The kernels and the precision. This is stored as part of the model identity."""

    def new_cache(self, num_slots: int, num_states: int) -> KVCache:
        """Return an uninitialised cache."""

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        """Run a step and update the cache. Return a row for each of `step.logit_rows`, to be given to `logits`."""

    def logits(self, rows: Tensor) -> Tensor:
        """Return the logits [rows, num_logits] of rows that `forward` returned."""

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        """Estimate the memory that a step needs besides the cache."""
