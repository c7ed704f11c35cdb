"""The MTP layer that a Qwen3.5 checkpoint holds besides its model. It shares the model's embeddings and head."""

from dataclasses import replace

import torch
from torch import Tensor

from batchrun.runtime.models.decoder import Decoder, Layer
from batchrun.runtime.models.projections import LayerSource, Linears
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import Run
from batchrun.runtime.speculation.shifted import ShiftedLayer

FIRST_WEIGHT = "mtp.fc.weight"


class OwnMtp(ShiftedLayer):
    def __init__(self, weights: Weights, target: Decoder) -> None:
        config, kernels = replace(target.config, num_layers=1, windows={0: None}, delta=None), target.head_kernels
        source, hidden = LayerSource(config, kernels, weights, None, Linears(kernels), "mtp", 0), config.hidden_size
        super().__init__(config, Layer(replace(source, prefix="mtp.layers.0")), target)
        names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        *self._input_norms, self._final_norm = (source.norm(name, hidden) for name in names)
        self._fuse = source.linears.of([weights.matrix("mtp.fc", hidden, 2 * hidden)], [None])

    def forward(self, step: Step, handed_on: dict[Run, Tensor]) -> Tensor:
        if handed_on:
            states = torch.stack([handed_on[run] for run in step.runs])
        else:
            states = self._target.final_normed(*self._target_states(step, [self._target.config.num_layers]))
        joined = torch.cat(list(map(self._normed, (self._target_embeddings(step), states), self._input_norms)), 1)
        fused = self._fuse(joined.to(self._kernels.dtype)).float()
        return self._normed(
            self._through_layer(step, self._normed(fused, self._layer.mixer_norm), fused), self._final_norm
        )

    def logits(self, states: Tensor) -> Tensor:
        return self._target.logits(states.to(self._kernels.dtype))

    def token_of(self, index: int) -> int:
        return index
