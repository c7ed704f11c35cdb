"""The base class of the EAGLE-3 and Qwen3.5 multi-token prediction (MTP) draft networks.

Each is one decoder layer that proposes tokens for the "target", which is the model being served. Its inputs are shifted
by one: at position t it takes the target's hidden state for token t, and the embedding of token t + 1.

The keys and values of position t are stored in the KV cache slot of token t + 1. That way a prefix's slots do not
depend on the token after the prefix, and can be shared. As a result, the slot of a sequence's first token holds nothing
useful, and is hidden from the attention of the other tokens.

A "row" is one token of a forward pass, and a "segment" is a range of slots with the rows that attend to it (see
`scheduling/step.py`). A layer's "mixer" is its attention module.
"""

from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.layers import Layer
from batchrun.runtime.models.mixers import StepTables
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.models.rope import Rope
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.step import SPAN_ROW_START, Segment, Step
from batchrun.runtime.transfers import launching_on, upload


class ShiftedLayer:
    """The base of the draft networks that are one decoder layer on top of the target's hidden states."""

    def __init__(self, config: DecoderConfig, layer: Layer, target: Decoder) -> None:
        self.slot_bytes = layer.mixer.slot_bytes
        self._config = config
        self._layer = layer
        self._kernels = layer.kernels
        self._target = target
        self._rope = Rope(config, layer.kernels.device)

    def start(self, num_slots: int, cache: KVCache) -> None:
        """Allocate the layer's KV cache. `cache` is the target's, which stores the hidden states to be read."""
        self._target_residuals = cache.residuals
        self._cache = self._layer.mixer.new_cache(num_slots, num_states=0)

    def _through_layer(self, step: Step, inputs: Tensor, residual: Tensor) -> Tensor:
        """Return the residual stream after the layer, at `step.logit_rows`.

        `inputs` go to the attention, and must be normalised already. `inputs` and `residual` cover all the step's rows.
        """
        layer = self._layer
        device = self._kernels.device
        step.segments = np.array(list(_segments_without_first_token(step)))
        tables = StepTables(self._config, self._kernels, step, layers=[0])
        read_rows = upload(step.logit_rows, device)
        shifted_positions = upload(step.positions, device) - 1
        # A placement holds each row's KV cache slot and its rotary (RoPE) angles.
        tables.placements = [self._rope.placement(tables.slots, shifted_positions)]

        with launching_on(device):
            attended = layer.mixer(inputs.to(self._kernels.dtype), self._cache, tables)[read_rows]
            residual = residual[read_rows]
            if not len(step.logit_rows):  # This pass only had to fill the KV cache.
                return residual
            attention_output = layer.mixer.output(attended, adapted=None)
            # `feed_forward` also adds `attention_output` to `residual` in place.
            mlp_output = layer.feed_forward(residual, attention_output, adapted=None)
            return residual + mlp_output

    def _target_embeddings(self, step: Step) -> Tensor:
        """Return the target's embeddings [rows, hidden] of the step's tokens."""
        # The mask clears the flag bits that token ids carry in the radix tree.
        token_ids = upload(step.token_ids & marks.ID_BITS, self._target.kernels.device)
        return self._target.vocabulary.embed(token_ids).to(self._kernels.device)

    def _target_states(self, step: Step, depths: list[int]) -> list[Tensor]:
        """Return, for each depth, the target's hidden states [rows, hidden] at each row's previous token."""
        previous_slots = _previous_slots(step)
        states = []
        for depth in depths:
            by_slot = self._target_residuals[depth]
            states.append(by_slot[upload(previous_slots, by_slot.device)].to(self._kernels.device))
        return states

    def _normed(self, states: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(states, weight.shape, weight, self._config.norm_epsilon)


def _previous_slots(step: Step) -> np.ndarray:
    """Return the slot of each row's previous token. A sequence's first token has none, and gets its own slot."""
    previous_slots = step.slots - 1
    for row, node in zip(step.spans[:, SPAN_ROW_START].tolist(), step.nodes, strict=True):
        if step.slots[row] != node.slot:
            continue
        # The row starts its radix node, so the token before it is the parent's last, unless the parent is the root.
        if node.parent and node.parent.parent:
            previous_slots[row] = node.parent.spare_slots.start - 1
        else:
            previous_slots[row] = node.slot
    return previous_slots


def _segments_without_first_token(step: Step) -> Iterator[Segment]:
    """Yield the step's segments, changed so that no other row attends to a sequence's first token."""
    for segment in step.segment_list():
        if segment.position == 0:
            first_row = segment.row_start
            if step.positions[first_row] == 0:
                # The first token's own row must attend to something, so it gets a segment of its own.
                next_row = first_row + 1
                yield Segment(first_row, own_end=next_row, row_end=next_row, slot=segment.slot, position=0, length=1)
                segment = segment._replace(row_start=next_row)
            # Drop the first key from the segment that the other rows attend to.
            segment = segment._replace(slot=segment.slot + 1, position=1, length=segment.length - 1)
        if segment.length and segment.row_start < segment.row_end:
            yield segment
