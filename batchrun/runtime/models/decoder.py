"""Implements batchrun's own transformer. Each architecture ("family", see `families/`) subclasses it.

A step is one forward pass, with one row per token (`scheduling/step.py`). `Decoder.plan` uploads the step's index
tensors ("tables") to the devices, and `Decoder.run` then only launches kernels, so that a CUDA graph can capture it.

- A layer's "mixer" is its attention, or its recurrent equivalent.
- A "depth" is a number of layers, so the residual stream at depth n is the output of layer n - 1.
- A "stage" is a range of layers. A model has one stage, or two if it has an early exit: before the exit, and after it.
- The cache has one "slot" per token. Recurrent layers instead keep one "state" per sequence.
- The "read" rows are those whose logits are needed. The "adapted" rows are those that a LoRA adapter applies to.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.checkpoints.gguf_file import GgufCheckpoint
from batchrun.runtime.config import ATTENTION, DecoderConfig, Feature
from batchrun.runtime.kernels.plain import NO_WINDOW, PlainKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.adapter import Adapter
from batchrun.runtime.models.features import features_of
from batchrun.runtime.models.mixers import MIXERS, State, StepTables
from batchrun.runtime.models.mixers.attention import plan_read_rows
from batchrun.runtime.models.mixers.mixer import KV_SLOT_AXIS
from batchrun.runtime.models.mlps import DenseMlp, Mixture
from batchrun.runtime.models.network import KVCache, Network
from batchrun.runtime.models.projections import LayerSource, Linears
from batchrun.runtime.models.quantised.gguf_model import gguf_sources
from batchrun.runtime.models.quantised.schemes import scheme_of, with_scheme
from batchrun.runtime.models.rope import Rope
from batchrun.runtime.models.vocabulary import Vocabulary
from batchrun.runtime.models.weights import PRECISIONS, Weights, in_files
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.pictures import PictureReader
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import launching_on, upload

_CPU = torch.device("cpu")
_FP32_BYTES = 4
# The prefixes of the decoder's weights in a model with a vision tower.
_MULTIMODAL_ROOTS = ("model.language_model", "language_model.model")


class ReadRows(NamedTuple):
    """The rows of a step whose logits are read."""

    rows: Tensor
    adapted: Tensor | None  # The positions in `rows` of the adapted rows, or None if there are none.


class Layer:
    """A mixer and an MLP, each with a norm before it."""

    can_drop_rows = True  # Whether `forward` supports its `read` argument, and so can skip the MLP for other rows.
    mlp_norm_name = "post_attention_layernorm"

    def __init__(self, source: LayerSource, mixer_inputs: int | None = None) -> None:
        """Load the layer's weights. `mixer_inputs` is the width of the mixer's input, by default the hidden size."""
        config = source.config
        self.kernels = source.kernels
        self.epsilon = config.norm_epsilon
        self.mixer_norm = source.norm("input_layernorm", config.hidden_size)
        mixer_class = MIXERS[config.mixer_of(source.index)]
        self.mixer = mixer_class(source, mixer_inputs or config.hidden_size)
        self.mlp_norm = source.norm(self.mlp_norm_name, config.hidden_size)
        self.mlp: Mixture | DenseMlp
        if config.experts and source.index in config.experts.layers:
            self.mlp = Mixture(source, config.experts)
        else:
            self.mlp = DenseMlp(source, "mlp", config.intermediate_size)

    def forward(
        self, residual: Tensor, update: Tensor, cache: list[Tensor], tables: StepTables, read: ReadRows | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next `residual` and `update`, both [rows, hidden].

        The residual stream is `residual + update`. The addition is left to the next `add_and_norm`, which does it in
        place. If `read` is given, all other rows are dropped after the mixer has written them to the cache.
        """
        hidden = self.kernels.add_and_norm(residual, update, self.mixer_norm, self.epsilon)
        mixed = self.mixer(hidden, cache, tables)
        adapted = tables.adapted
        if read is not None:
            if not len(read.rows):
                return residual[:0], update[:0]
            residual = residual[read.rows]
            mixed = mixed[read.rows]
            adapted = read.adapted
        mixer_update = self.mixer.output(mixed, adapted)
        return residual, self.feed_forward(residual, mixer_update, adapted)

    def feed_forward(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        """Add the mixer's `update` to `residual` in place, and return the MLP's update."""
        hidden = self.kernels.add_and_norm(residual, update, self.mlp_norm, self.epsilon)
        return self.mlp(hidden, adapted)


class _DevicePlan(NamedTuple):
    """The index tensors that one device needs to run its consecutive layers in a step."""

    kernels: PlainKernels
    layers: list[int]
    tables: StepTables
    positions: Tensor


class Plan(NamedTuple):
    """A step whose index tensors have been uploaded, so that it is ready for `Decoder.run`."""

    devices: list[_DevicePlan]
    read: ReadRows


class Decoder:
    """Implements the `Network` protocol with embeddings, a stack of layers and an LM head."""

    can_share = True  # Sequences can share the cache of a common prefix.
    can_run_ahead = True  # A step can start before the host has received the previous step's sampled tokens.
    has_own_decoding_loop = False  # The engine runs the decoding loop, because the model has none of its own.
    layer_class: type[Layer] = Layer

    def __init__(
        self,
        config: DecoderConfig,
        load_config: LoadConfig,
        kernel_sets: list[PlainKernels],
        pictures: PictureReader | None,
        candidate_ids: Iterable[int],
    ) -> None:
        """Load the model.

        There is one set of kernels for each device. The first device holds the embeddings, and the last the head.
        `candidate_ids` are the few tokens, such as option letters, whose logits `candidate_logits` computes.
        """
        self.config = config
        self.features = features_of(config)
        self.kernels = kernel_sets[0]
        self.head_kernels = kernel_sets[-1]
        self.candidate_ids = list(candidate_ids)
        self.num_logits = config.vocab_size
        kernel_names = ",".join(dict.fromkeys(kernels.name for kernels in kernel_sets))
        dtype_name = str(self.head_kernels.dtype).removeprefix("torch.")
        self.name = f"{kernel_names} {dtype_name}"

        weights = self.open_weights(load_config)
        root = _decoder_prefix(weights)
        self.vocabulary = Vocabulary(
            config, weights, root, kernels=self.kernels, head_kernels=self.head_kernels, candidates=self.candidate_ids
        )
        self.layers = self._load_layers(load_config, weights, root, kernel_sets)
        final_norm = weights.take(f"{root}.norm.weight", config.hidden_size)
        self.final_norm = final_norm.to(self.head_kernels.device, torch.float32) + config.norm_offset
        self.load_rest(weights, pictures)
        weights.refuse_leftovers(config.hf_config)
        self.layer_kernels = [layer.kernels for layer in self.layers]

        self._ropes = {kernels: Rope(config, kernels.device) for kernels in kernel_sets}
        # Stage s runs the layers from stage_bounds[s] up to stage_bounds[s + 1].
        self.stage_bounds = [0, config.num_layers]
        if config.exit_depth:
            self.stage_bounds.insert(1, config.exit_depth)
        # --evidence finds supporting sentences by comparing hidden states, which worked best at the middle layer. If
        # the early exit comes before that, use the exit, since some requests go no further.
        self.evidence_depth = min((config.num_layers + 1) // 2, self.stage_bounds[1])
        self._kept_depths = self._depths_to_keep(load_config)
        self._measure_cache()

    def open_weights(self, load_config: LoadConfig) -> Weights:
        """Return the checkpoint's tensors under the names that transformers gives them."""
        checkpoint = load_config.checkpoint
        if isinstance(checkpoint, GgufCheckpoint):
            sources = gguf_sources(checkpoint)
        else:
            sources = in_files(checkpoint.weight_files(), checkpoint.refusal)
            config_json = checkpoint.read_json("config.json")
            options = config_json | (config_json.get("text_config") or {})
            if options.get("quantization_config"):
                sources = with_scheme(sources, scheme_of(options["quantization_config"]))
        return Weights(sources, PRECISIONS[load_config.precision], checkpoint.refusal)

    def load_rest(self, weights: Weights, pictures: PictureReader | None) -> None:
        """Let a family load or skip its extra weights, such as a vision tower. Any left unused cause an error."""

    def embed(self, step: Step, token_ids: Tensor) -> Tensor:
        """Return the embeddings [rows, hidden] of a step's tokens, in fp32."""
        return self.vocabulary.embed(token_ids)

    def positions(self, step: Step) -> Any:
        """Return the positions that RoPE uses: [rows], or [rows, 3] in a family that reads pictures."""
        return step.positions

    def adjusted(self, logits: Tensor) -> Tensor:
        """Let a family post-process the LM head's logits, for example with a soft cap. It may do so in place."""
        return logits

    def _load_layers(
        self, load_config: LoadConfig, weights: Weights, root: str, kernel_sets: list[PlainKernels]
    ) -> list[Layer]:
        """Load the layers, spread evenly over the devices. A model that runs its layers twice loads them only once."""
        adapter = Adapter(load_config.adapter) if load_config.adapter else None
        self.has_adapter = adapter is not None
        layers = []
        layers_per_pass = self.config.num_layers // self.config.passes
        indices_by_device = np.array_split(range(layers_per_pass), len(kernel_sets))
        for kernels, indices in zip(kernel_sets, indices_by_device, strict=True):
            linears = Linears(kernels, load_config.precision)
            for index in indices.tolist():
                source = LayerSource(
                    self.config, kernels, weights, adapter, linears, prefix=f"{root}.layers.{index}", index=index
                )
                layers.append(self.layer_class(source))
        if adapter:
            adapter.refuse_leftovers()
        return layers

    def _depths_to_keep(self, load_config: LoadConfig) -> set[int]:
        """Return the depths at which the cache stores every token's residual stream."""
        config = self.config
        depths = {*load_config.draft_taps, *load_config.probe_depths}  # Drafters and linear probes read these.
        if config.exit_depth:
            depths.add(config.exit_depth)  # The second stage resumes from here.
        if load_config.tap_layers:
            depths.update(layer + 1 for layer in load_config.tap_layers)
            depths.add(config.num_layers)  # --tap-layers always saves the final hidden states too.
        if load_config.finds_evidence:
            depths.add(self.evidence_depth)
        if load_config.keeps_first_pass:
            depths.add(config.num_layers // 2)  # `num_layers` counts both passes of a two-pass model.
        return depths

    def _measure_cache(self) -> None:
        """Set `slot_bytes` (per token), `state_bytes` (per sequence) and `devices` (each one's share of the cache)."""
        slot_bytes = {layer.kernels.device: 0 for layer in self.layers}
        state_bytes = dict(slot_bytes)
        for depth, layer in enumerate(self.layers, 1):
            device = layer.kernels.device
            slot_bytes[device] += layer.mixer.slot_bytes
            state_bytes[device] += layer.mixer.state_bytes
            if depth in self._kept_depths:
                slot_bytes[device] += _FP32_BYTES * self.config.hidden_size
        # This is used as a divisor, and would be 0 in a model that has only recurrent layers.
        self.slot_bytes = max(sum(slot_bytes.values()), 1)
        self.state_bytes = sum(state_bytes.values())
        self.devices: dict[torch.device, float] = {}
        for device in slot_bytes:
            slot_share = slot_bytes[device] / self.slot_bytes
            state_share = state_bytes[device] / max(self.state_bytes, 1)
            # The split between slots and states is chosen later, so assume the larger share.
            self.devices[device] = max(slot_share, state_share)

    def new_cache(self, num_slots: int, num_states: int) -> KVCache:
        residuals = {}
        for depth in self._kept_depths:
            device = self.layers[depth - 1].kernels.device
            residuals[depth] = torch.empty((num_slots, self.config.hidden_size), device=device)
        mixers = [layer.mixer for layer in self.layers]
        return KVCache(
            layers=[mixer.new_cache(num_slots, num_states) for mixer in mixers],
            residuals=residuals,
            slot_axis=KV_SLOT_AXIS,
            recurrent=frozenset(index for index, mixer in enumerate(mixers) if mixer.state is State.RECURRENT),
        )

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        """Estimate the temporary memory that a step needs, assuming fp32. The factors are rough allowances."""
        config = self.config
        mlp_values = 3 * config.intermediate_size  # A token has a gate projection, an up projection and their product.
        if config.experts:
            mlp_values = max(mlp_values, config.experts.chosen * (3 * config.experts.size + config.hidden_size))
        attention_values = 16 * config.num_heads * config.head_dim  # These are attention's partial results per token.
        logit_values = 4 * config.vocab_size  # These are a sequence's logits and their copies.
        return _FP32_BYTES * (step_tokens * (mlp_values + attention_values) + max_batch * logit_values)

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        """Run the layers of the step's stage, and return the final-normed states of `step.logit_rows`."""
        return self.run(self.plan(step), self.inputs(step, cache), cache)

    def inputs(self, step: Step, cache: KVCache) -> Tensor:
        """Return the residual stream [rows, hidden] as it enters the step's stage, in fp32."""
        first_layer = self.stage_bounds[step.stage]
        if first_layer > 0:
            residuals = cache.residuals[first_layer]
            return residuals[upload(step.slots, residuals.device)]
        marked_ids = upload(step.token_ids, self.kernels.device)
        token_ids = marked_ids & marks.ID_BITS  # The high bits hold flags ("marks"), such as DRAWN and ADAPTED.
        if step.drawn is not None:
            # The previous step's sampled tokens are still on the device, in `step.drawn`. A row with the DRAWN flag
            # holds an index into that tensor instead of a token id.
            is_drawn = (marked_ids & marks.DRAWN) > 0
            drawn = step.drawn.to(token_ids.device, non_blocking=True)
            drawn_indices = token_ids * is_drawn  # The other rows get index 0, which is always valid.
            token_ids = torch.where(is_drawn, drawn[drawn_indices], token_ids)
        return self.embed(step, token_ids)

    def plan(self, step: Step) -> Plan:
        """Upload all the index tensors that `run` needs for this step."""
        positions = self.positions(step)
        is_adapted = (step.token_ids & marks.ADAPTED) > 0 if self.has_adapter else None
        stage_layers = range(self.stage_bounds[step.stage], self.stage_bounds[step.stage + 1])
        device_plans = []
        for kernels, indices in groupby(stage_layers, lambda index: self.layers[index].kernels):
            layers = list(indices)
            tables = StepTables(self.config, kernels, step, layers)
            tables.adapted = _upload_true_indices(is_adapted, kernels)
            device_plans.append(_DevicePlan(kernels, layers, tables, kernels.tables.upload(positions)))

        last = device_plans[-1]
        self._narrow_last_attention(last, step)
        read_is_adapted = None if is_adapted is None else is_adapted[step.logit_rows]
        read_adapted = _upload_true_indices(read_is_adapted, last.kernels)
        read_rows = last.kernels.tables.upload(step.logit_rows)
        return Plan(device_plans, ReadRows(read_rows, read_adapted))

    def _narrow_last_attention(self, plan: _DevicePlan, step: Step) -> None:
        """Compute the last layer's attention only for the read rows, on the CPU, if they are under half of all."""
        kernels = plan.kernels
        if kernels.device != _CPU or kernels.can_be_captured:
            return  # CUDA graphs replay a plan, so its tensors' shapes must not change.
        layer = plan.layers[-1]
        few_are_read = 2 * len(step.logit_rows) < len(step.slots)
        if few_are_read and self.config.mixer_of(layer) == ATTENTION and self._drops_rows(layer + 1):
            window = self.config.windows[layer] or NO_WINDOW
            plan.tables.plans[ATTENTION][layer] = plan_read_rows(kernels, step, window)

    def _drops_rows(self, depth: int) -> bool:
        """Return whether a stage that ends at `depth` can drop the rows that are not read after its last mixer.

        It cannot if the cache stores every token's residual stream at that depth.
        """
        return depth not in self._kept_depths and self.layers[depth - 1].can_drop_rows

    def run(self, plan: Plan, residual: Tensor, cache: KVCache) -> Tensor:
        """Run a planned step, overwriting `residual`, and return the final-normed states of the read rows.

        This never waits for the device, so a CUDA graph can capture it.
        """
        last_layer = plan.devices[-1].layers[-1]
        drops_rows = self._drops_rows(last_layer + 1)
        update = torch.zeros_like(residual, dtype=self.kernels.dtype)
        for kernels, layers, tables, positions in plan.devices:
            residual = residual.to(kernels.device, non_blocking=True)
            update = update.to(kernels.device, non_blocking=True)
            # A placement holds the rows' cache slots and their RoPE angles.
            tables.placements = self._ropes[kernels].placements(tables.slots, positions)
            with launching_on(kernels.device):
                for index in layers:
                    read = plan.read if drops_rows and index == last_layer else None
                    residual, update = self.layers[index].forward(residual, update, cache.layers[index], tables, read)
                    kept_residuals = cache.residuals.get(index + 1)
                    if kept_residuals is not None:
                        kept_residuals[tables.slots] = residual + update
        if not drops_rows:
            residual = residual[plan.read.rows]
            update = update[plan.read.rows]

        head_device = self.head_kernels.device
        residual = residual.to(head_device, non_blocking=True)
        update = update.to(head_device, non_blocking=True)
        if not len(update):  # No row is read, as in the middle of a long prompt.
            return update
        with launching_on(head_device):
            return self.head_kernels.add_and_norm(residual, update, self.final_norm, self.config.norm_epsilon)

    def logits(self, rows: Tensor) -> Tensor:
        return self.adjusted(self.vocabulary.head(rows))

    def candidate_logits(self, rows: Tensor) -> Tensor:
        """Return the logits of `candidate_ids` alone: [rows, candidates]."""
        assert self.vocabulary.candidate_head is not None
        return self.adjusted(self.vocabulary.candidate_head(rows))

    def final_normed(self, residual: Tensor) -> Tensor:
        """Apply the final norm to a residual stream that the cache kept. The result is on the head's device."""
        weight = self.final_norm
        return F.rms_norm(residual.to(weight.device), weight.shape, weight, self.config.norm_epsilon)


def decoder_supporting(network: Network, feature: Feature) -> Decoder | None:
    """Return the network, typed as a Decoder, if it supports a feature. Otherwise return None.

    The network need not be a real Decoder, but must implement the Decoder methods that the feature uses.
    """
    return cast(Decoder, network) if feature in network.features else None


def _decoder_prefix(weights: Weights) -> str:
    """Return the prefix of the decoder's weights."""
    for root in _MULTIMODAL_ROOTS:
        if f"{root}.embed_tokens.weight" in weights:
            return root
    return "model"


def _upload_true_indices(is_wanted: np.ndarray | None, kernels: PlainKernels) -> Tensor | None:
    """Upload the indices at which the mask is true, or return None if there are none."""
    if is_wanted is None or not is_wanted.any():
        return None
    return kernels.tables.upload(np.flatnonzero(is_wanted))
