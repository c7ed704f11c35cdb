"""What EAGLE-3 and Qwen3.5's MTP have in common: one layer, fed a token and the target's state before that token.

The row of token t + 1 holds the draft's step at position t, so a prefix's rows do not depend on what follows it. The
row of the first token then holds nothing, and is hidden from the others.
"""

from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.decoder import Decoder, Layer
from batchrun.runtime.models.mixers import StepTables
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.rope import Rope
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.step import Segment, Step
from batchrun.runtime.transfers import launching_on, upload


class ShiftedLayer:
    def __init__(self, config: DecoderConfig, layer: Layer, target: Decoder) -> None:
        self._config, self._layer, self._kernels, self._target = config, layer, layer.kernels, target
        self._rope, self.slot_bytes = Rope(config, layer.kernels.device), layer.mixer.slot_bytes

    def start(self, num_slots: int, cache: Cache) -> None:
        self._residuals, self._cache = cache.residuals, self._layer.mixer.new_cache(num_slots, 0)

    def _through_layer(self, step: Step, inputs: Tensor, residual: Tensor) -> Tensor:
        """The stream after it, at `step.logit_rows`. Its mixer takes `inputs`, which are normed."""
        layer, device = self._layer, self._kernels.device
        step.segments = np.array(list(_without_first_token(step)))
        at, read = StepTables(self._config, self._kernels, step, [0]), upload(step.logit_rows, device)
        at.placements = self._rope.placements(at.slots, upload(step.positions, device) - 1)
        with launching_on(device):
            mixed, residual = layer.mixer(inputs.to(self._kernels.dtype), self._cache, at)[read], residual[read]
            if not len(step.logit_rows):
                return residual
            update = layer.feed_forward(residual, layer.mixer.output(mixed, None), None)
            return residual + update

    def _target_embeddings(self, step: Step) -> Tensor:
        ids = upload(step.token_ids & marks.ID_BITS, self._target.kernels.device)
        return self._target.vocabulary.embed(ids).to(self._kernels.device)

    def _target_states(self, step: Step, depths: list[int]) -> list[Tensor]:
        """Of the token before each row's own. The first token has none, and gets its own."""
        before = step.slots - 1
        for row, run in zip(step.spans[:, 0].tolist(), step.runs, strict=True):
            if step.slots[row] == run.slot:
                before[row] = run.parent.spare_slots.start - 1 if run.parent and run.parent.parent else run.slot
        kept = (self._residuals[depth] for depth in depths)
        return [each[upload(before, each.device)].to(self._kernels.device) for each in kept]

    def _normed(self, states: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(states, weight.shape, weight, self._config.norm_epsilon)


def _without_first_token(step: Step) -> Iterator[Segment]:
    for segment in step.each_segment():
        if segment.position == 0:
            if step.positions[first := segment.row_start] == 0:  # Its own row must see something.
                yield Segment(first, first + 1, first + 1, segment.slot, 0, 1)
                segment = segment._replace(row_start=first + 1)
            segment = segment._replace(slot=segment.slot + 1, position=1, length=segment.length - 1)
        if segment.length and segment.row_start < segment.row_end:
            yield segment
