"""An EAGLE-3 draft layer, in its authors' layout or in that of the speculators library."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.core.errors import one_line
from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.config import layer_config
from batchrun.runtime.models.decoder import Decoder, Layer
from batchrun.runtime.models.projections import LayerSource, Linears
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import Run
from batchrun.runtime.speculation.shifted import ShiftedLayer
from batchrun.runtime.transfers import upload

_TAPS = "eagle_aux_hidden_state_layer_ids"


class EagleConfig(NamedTuple):
    layer: DecoderConfig
    taps: list[int]  # The layers of the target that these states enter.
    written: dict[str, Any]


def eagle_config(draft: Checkpoint, target: DecoderConfig) -> EagleConfig:
    written = draft.read_json("config.json")
    written = (written.get("eagle_config") or {}) | {name: each for name, each in written.items() if each is not None}
    if written.get("speculators_model_type", "eagle3") != "eagle3" or not written:
        raise draft.refusal("its config.json is not that of an EAGLE-3 draft")
    try:
        layer = layer_config(written.get("transformer_layer_config", written))
    except Exception as error:  # transformers validates with many kinds of exception.
        raise draft.refusal(f"config.json: {one_line(error)}") from error
    count = target.num_layers
    taps = written.get(_TAPS) or [2, count // 2, count - 3]
    if not all(type(tap) is int and 0 < tap <= count for tap in taps) or (count < 7 and _TAPS not in written):
        raise draft.refusal(f"the model has {count} layers, so config.json needs {_TAPS}, each from 1 to {count}")
    if written.get("norm_before_fc") and written.get("fc_norm"):
        raise draft.refusal("config.json sets both norm_before_fc and fc_norm")
    if (
        written.get("target_hidden_size", layer.hidden_size) != target.hidden_size
        or layer.vocab_size != target.vocab_size
    ):
        raise draft.refusal("it was made for a model of another hidden size or vocabulary")
    return EagleConfig(layer, taps, written)


class Eagle(ShiftedLayer):
    def __init__(self, config: EagleConfig, weights: Weights, kernels: PlainKernels, target: Decoder) -> None:
        layer, self._taps, written = config
        hidden, tapped, linears = layer.hidden_size, target.config.hidden_size, Linears(kernels)

        def norm(name: str, size: int) -> Tensor:
            return weights.take(f"{name}.weight", size).to(kernels.device, torch.float32)

        prefix = "midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"
        source = LayerSource(layer, kernels, weights, None, linears, prefix, 0)
        super().__init__(layer, Layer(source, mixer_inputs=2 * hidden), target)
        self._hidden_norm, self._final_norm = norm(f"{prefix}.hidden_norm", hidden), norm("norm", hidden)
        self._fuse = linears.of([weights.take("fc.weight", hidden, len(self._taps) * tapped)], [None])
        self._tap_norms = (
            [norm(f"fc_norm.{i}", tapped) for i in range(len(self._taps))] if written.get("fc_norm") else []
        )
        self._joint_norm = norm("input_norm", len(self._taps) * tapped) if written.get("norm_before_fc") else None
        self._norms_residual, self._norms_output = (written.get(x) for x in ("norm_before_residual", "norm_output"))

        size = written.get("draft_vocab_size", layer.vocab_size)
        self._head = linears.of([weights.take("lm_head.weight", size, hidden)], [None])
        self._offsets = weights.take_exact("d2t", size).tolist() if size != layer.vocab_size else [0] * size
        if not all(0 <= index + offset < layer.vocab_size for index, offset in enumerate(self._offsets)):
            raise weights.refuse("d2t must hold offsets from the draft's ids to the model's")
        self._embeddings = None
        if "embed_tokens.weight" in weights or hidden != tapped:
            self._embeddings = weights.take("embed_tokens.weight", layer.vocab_size, hidden).to(kernels.device)
        for unused in ("d2t", "t2d", "verifier_"):  # The last is for training.
            weights.skip(unused)
        weights.refuse_leftovers()

    def forward(self, step: Step, handed_on: dict[Run, Tensor]) -> Tensor:
        features = torch.stack([handed_on[run] for run in step.runs]) if handed_on else self._fused_taps(step)
        if self._embeddings is None:
            embedded = self._target_embeddings(step)
        else:
            embedded = self._embeddings[upload(step.token_ids & marks.ID_BITS, self._kernels.device)].float()
        normed = self._normed(features, self._hidden_norm)
        inputs = torch.cat([self._normed(embedded, self._layer.mixer_norm), normed], 1)
        states = self._through_layer(step, inputs, normed if self._norms_residual else features)
        return self._normed(states, self._final_norm) if self._norms_output else states

    def logits(self, states: Tensor) -> Tensor:
        return self._head(
            (states if self._norms_output else self._normed(states, self._final_norm)).to(self._kernels.dtype)
        )

    def token_of(self, index: int) -> int:
        return index + self._offsets[index]

    def _fused_taps(self, step: Step) -> Tensor:
        taps = self._target_states(step, self._taps)
        joined = torch.cat(list(map(self._normed, taps, self._tap_norms)) if self._tap_norms else taps, 1)
        joined = joined if self._joint_norm is None else self._normed(joined, self._joint_norm)
        return self._fuse(joined.to(self._kernels.dtype)).float()
