"""An EAGLE-3 draft network, loaded from the EAGLE authors' checkpoint format or the `speculators` library's.

It proposes tokens for the "target", which is the model being served.

The network is one decoder layer, with two inputs for each token: its embedding, and a vector of "features". For a real
token, the features are a linear fusion of the target's hidden states at several layers (the "taps"), taken at the
previous token. For a draft token, they are the network's own output at the previous token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.core.errors import one_line
from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.models.config import layer_config
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.layers import Layer
from batchrun.runtime.models.projections import LayerSource, Linears
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import RadixNode
from batchrun.runtime.speculation.shifted import ShiftedLayer
from batchrun.runtime.transfers import upload

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
_MIN_LAYERS_FOR_DEFAULT_TAPS = 7  # With fewer, the default taps are not three different layers in order.
# Tensors that may be left unread: the draft-to-target and target-to-draft vocabulary maps ("d2t" is read only if the
# vocabulary sizes differ), and copies of the target's tensors that were used in training.
_UNUSED_TENSORS = ("d2t", "t2d", "verifier_")


class EagleConfig(NamedTuple):
    """The parsed config.json of an EAGLE-3 draft."""

    layer: DecoderConfig
    taps: list[int]  # The indices of the target's layers whose input hidden states the draft reads.
    settings: dict[str, Any]  # The whole file, with its "eagle_config" merged in.


def eagle_config(draft: Checkpoint, target: DecoderConfig) -> EagleConfig:
    """Read a draft's config.json. Refuse it unless it describes an EAGLE-3 draft that fits the target."""
    stored = draft.read_json("config.json")
    top_level = {name: value for name, value in stored.items() if value is not None}
    settings = (stored.get("eagle_config") or {}) | top_level
    if not settings or settings.get("speculators_model_type", "eagle3") != "eagle3":
        raise draft.refusal("its config.json is not that of an EAGLE-3 draft")
    try:
        layer = layer_config(settings.get("transformer_layer_config", settings))
    except Exception as error:  # transformers validates with many kinds of exception.
        raise draft.refusal(f"config.json: {one_line(error)}") from error

    taps = _read_taps(draft, settings, target.num_layers)
    if settings.get("norm_before_fc") and settings.get("fc_norm"):
        raise draft.refusal("config.json sets both norm_before_fc and fc_norm")
    target_hidden_size = settings.get("target_hidden_size", layer.hidden_size)
    if target_hidden_size != target.hidden_size or layer.vocab_size != target.vocab_size:
        raise draft.refusal("it was made for a model of another hidden size or vocabulary")
    return EagleConfig(layer, taps, settings)


def _read_taps(draft: Checkpoint, settings: dict[str, Any], num_layers: int) -> list[int]:
    """Return the layers that the config names, or else EAGLE-3's default: an early, a middle and a late one."""
    taps = settings.get(_TAPS_KEY) or [2, num_layers // 2, num_layers - 3]
    # `type(tap) is int` rejects booleans, which `isinstance` would accept.
    are_in_range = all(type(tap) is int and 0 < tap <= num_layers for tap in taps)
    has_no_default = num_layers < _MIN_LAYERS_FOR_DEFAULT_TAPS and _TAPS_KEY not in settings
    if not are_in_range or has_no_default:
        raise draft.refusal(
            f"the model has {num_layers} layers, so config.json needs {_TAPS_KEY}, each from 1 to {num_layers}"
        )
    return taps


class Eagle(ShiftedLayer):
    """The draft network. Its LM head may cover only a part of the target's vocabulary."""

    def __init__(self, config: EagleConfig, weights: Weights, kernels: PlainKernels, target: Decoder) -> None:
        settings = config.settings
        hidden_size = config.layer.hidden_size
        vocab_size = config.layer.vocab_size
        tap_size = target.config.hidden_size
        num_taps = len(config.taps)
        linears = Linears(kernels)

        def load_norm(name: str, size: int) -> Tensor:
            return weights.take(f"{name}.weight", size).to(kernels.device, torch.float32)

        # The decoder layer. Its attention (the "mixer") takes the embedding and the features, concatenated.
        prefix = "midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"
        source = LayerSource(config.layer, kernels, weights, adapter=None, linears=linears, prefix=prefix, index=0)
        super().__init__(config.layer, Layer(source, mixer_inputs=2 * hidden_size), target)
        self._hidden_norm = load_norm(f"{prefix}.hidden_norm", hidden_size)
        self._final_norm = load_norm("norm", hidden_size)
        self._normalises_residual = settings.get("norm_before_residual")
        self._normalises_output = settings.get("norm_output")

        # The fusion of the taps. They may first be normalised, either separately or after concatenation.
        self._taps = config.taps
        self._fuse = linears.of([weights.take("fc.weight", hidden_size, num_taps * tap_size)], biases=[None])
        self._tap_norms = []
        if settings.get("fc_norm"):
            self._tap_norms = [load_norm(f"fc_norm.{index}", tap_size) for index in range(num_taps)]
        self._joint_norm = load_norm("input_norm", num_taps * tap_size) if settings.get("norm_before_fc") else None

        # The LM head and embeddings. A draft without embeddings uses the target's, which needs equal hidden sizes.
        draft_vocab_size = settings.get("draft_vocab_size", vocab_size)
        self._lm_head = linears.of([weights.take("lm_head.weight", draft_vocab_size, hidden_size)], biases=[None])
        self._token_offsets = _load_token_offsets(weights, draft_vocab_size, vocab_size)
        self._embeddings = None
        if "embed_tokens.weight" in weights or hidden_size != tap_size:
            self._embeddings = weights.take("embed_tokens.weight", vocab_size, hidden_size).to(kernels.device)

        for name in _UNUSED_TENSORS:
            weights.skip(name)
        weights.refuse_leftovers()

    def forward(self, step: Step, parent_states: dict[RadixNode, Tensor]) -> Tensor:
        """Return the hidden states [logit rows, hidden]. See `DraftNetwork.forward`."""
        if parent_states:  # The step's rows are draft tokens.
            features = torch.stack([parent_states[node] for node in step.nodes])
        else:
            features = self._fused_taps(step)
        normed_features = self._normed(features, self._hidden_norm)
        normed_embeddings = self._normed(self._embed(step), self._layer.mixer_norm)
        states = self._through_layer(
            step,
            inputs=torch.cat([normed_embeddings, normed_features], 1),
            residual=normed_features if self._normalises_residual else features,
        )
        return self._normed(states, self._final_norm) if self._normalises_output else states

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits [rows, draft vocabulary]."""
        if not self._normalises_output:  # Otherwise `forward` has applied the final norm.
            states = self._normed(states, self._final_norm)
        return self._lm_head(states.to(self._kernels.dtype))

    def token_of(self, index: int) -> int:
        return index + self._token_offsets[index]

    def _embed(self, step: Step) -> Tensor:
        if self._embeddings is None:
            return self._target_embeddings(step)
        # The mask clears the flag bits that token ids carry in the radix tree.
        token_ids = upload(step.token_ids & marks.ID_BITS, self._kernels.device)
        return self._embeddings[token_ids].float()

    def _fused_taps(self, step: Step) -> Tensor:
        """Return the features [rows, hidden] of a step of real tokens, from the target's hidden states."""
        taps = self._target_states(step, self._taps)
        if self._tap_norms:
            taps = [self._normed(tap, norm) for tap, norm in zip(taps, self._tap_norms, strict=True)]
        joined = torch.cat(taps, 1)
        if self._joint_norm is not None:
            joined = self._normed(joined, self._joint_norm)
        return self._fuse(joined.to(self._kernels.dtype)).float()


def _load_token_offsets(weights: Weights, draft_vocab_size: int, vocab_size: int) -> list[int]:
    """Return what must be added to each of the draft's token ids to give the target's."""
    if draft_vocab_size == vocab_size:
        return [0] * draft_vocab_size
    offsets = weights.take_exact("d2t", draft_vocab_size).tolist()
    if not all(0 <= index + offset < vocab_size for index, offset in enumerate(offsets)):
        raise weights.refuse("d2t must hold offsets from the draft's ids to the model's")
    return offsets
