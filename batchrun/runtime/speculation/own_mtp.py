"""A draft network made from the multi-token prediction (MTP) layer that Qwen3.5 checkpoints include.

A draft network proposes tokens for the "target", which is the model being served. `growth.py` runs it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.layers import Layer
from batchrun.runtime.models.projections import LayerSource, Linears
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import RadixNode
from batchrun.runtime.speculation.shifted import ShiftedLayer

FIRST_WEIGHT = "mtp.fc.weight"  # A checkpoint has an MTP layer if it has this tensor.


class OwnMtp(ShiftedLayer):
    """Fuses a token's embedding with the previous token's final hidden state, and runs one decoder layer on that.

    It shares the target's embeddings and LM head.
    """

    def __init__(self, weights: Weights, target: Decoder) -> None:
        # The MTP layer has full attention: no sliding window, and no recurrent (gated delta) mixer.
        config = replace(target.config, num_layers=1, windows={0: None}, delta=None)
        kernels = target.head_kernels
        source = LayerSource(config, kernels, weights, adapter=None, linears=Linears(kernels), prefix="mtp", index=0)
        super().__init__(config, Layer(replace(source, prefix="mtp.layers.0")), target)

        hidden_size = config.hidden_size
        self._embedding_norm = source.norm("pre_fc_norm_embedding", hidden_size)
        self._hidden_norm = source.norm("pre_fc_norm_hidden", hidden_size)
        self._final_norm = source.norm("norm", hidden_size)
        self._fuse = source.linears.of([weights.matrix("mtp.fc", hidden_size, 2 * hidden_size)], biases=[None])

    def forward(self, step: Step, parent_states: dict[RadixNode, Tensor]) -> Tensor:
        """Return the hidden states [logit rows, hidden]. See `DraftNetwork.forward`."""
        if parent_states:  # The rows are draft tokens, which the target has not seen, so use this layer's own outputs.
            previous_states = torch.stack([parent_states[node] for node in step.nodes])
        else:
            (last_layer_states,) = self._target_states(step, depths=[self._target.config.num_layers])
            previous_states = self._target.final_normed(last_layer_states)

        normed_embeddings = self._normed(self._target_embeddings(step), self._embedding_norm)
        normed_states = self._normed(previous_states, self._hidden_norm)
        joined = torch.cat([normed_embeddings, normed_states], 1)
        fused = self._fuse(joined.to(self._kernels.dtype)).float()

        states = self._through_layer(step, inputs=self._normed(fused, self._layer.mixer_norm), residual=fused)
        return self._normed(states, self._final_norm)

    def logits(self, states: Tensor) -> Tensor:
        return self._target.logits(states.to(self._kernels.dtype))

    def token_of(self, index: int) -> int:
        """Return the token id of a logit column. They are equal, since the LM head is the target's."""
        return index
