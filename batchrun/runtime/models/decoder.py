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
from batchrun.runtime.models.layers import Layer, ReadRows
from batchrun.runtime.models.mixers import State, StepTables
from batchrun.runtime.models.mixers.attention import plan_read_rows
from batchrun.runtime.models.mixers.mixer import KV_SLOT_AXIS
from batchrun.runtime.models.network import KVCache, Network
from batchrun.runtime.models.projections import LayerSource, Linears
from batchrun.runtime.models.quantised.gguf_model import gguf_sources
from batchrun.runtime.models.quantised.schemes import scheme_of, with_scheme
from batchrun.runtime.models.rope import Rope
from batchrun.runtime.models.vocabulary import Vocabulary
from batchrun.runtime.models.weights import PRECISIONS, Weights, in_files
from batchrun.runtime.models.workspace import step_bytes
from batchrun.runtime.prompts import marks
from batchrun.runtime.prompts.pictures import PictureReader
from batchrun.runtime.scheduling.step import Step, only_rows
from batchrun.runtime.transfers import launching_on, upload

_CPU = torch.device("cpu")
_FP32_BYTES = 4
# The prefixes of the decoder's weights in a model with a vision tower.
_MULTIMODAL_ROOTS = ("model.language_model", "language_model.model")


class _DevicePlan(NamedTuple):
    """The index tensors that one device needs to run its consecutive layers in a step."""

    kernels: PlainKernels
    layers: list[int]
    tables: StepTables
    positions: Tensor
    is_long: Tensor | None  # With LongRoPE, whether each row is part of a long sequence.


class Plan(NamedTuple):
    """A step whose index tensors have been uploaded, so that it is ready for `Decoder.run`."""

    devices: list[_DevicePlan]
    dropping_layer: int | None  # After this layer's mixer, only the rows in `kept` go on.
    kept: ReadRows
    final_rows: Tensor | None  # The places of the read rows among those of the last layer. None means all, in order.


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
        self.input_size = config.hidden_size + config.num_layers * config.layer_input_size  # The width of `inputs`.
        self.kernel_sets = kernel_sets

        weights = self.open_weights(load_config)
        root = _decoder_prefix(weights)
        self.weights_prefix = root
        self.vocabulary = Vocabulary(
            config, weights, root, kernels=self.kernels, head_kernels=self.head_kernels, candidates=self.candidate_ids
        )
        self.layers = self._load_layers(load_config, weights, root, kernel_sets)
        final_norm = weights.take(f"{root}.norm.weight", config.hidden_size)
        self.final_norm = final_norm.to(self.head_kernels.device, torch.float32) + config.norm_offset
        self.load_rest(weights, pictures)
        weights.refuse_leftovers(config.hf_config)
        self.layer_kernels = [layer.kernels for layer in self.layers]

        self._ropes = {kernels: [Rope(kind, kernels.device) for kind in config.layer_kinds] for kernels in kernel_sets}
        # Stage s runs the layers from stage_bounds[s] up to stage_bounds[s + 1].
        self.stage_bounds = [0, config.num_layers]
        if config.exit_depth:
            self.stage_bounds.insert(1, config.exit_depth)
        # --evidence finds supporting sentences by comparing hidden states, which worked best at the middle layer. If
        # the early exit comes before that, use the exit, since some requests go no further.
        self.evidence_depth = min((config.num_layers + 1) // 2, self.stage_bounds[1])
        self._kept_depths = self._depths_to_keep(load_config)
        self._measure_cache()

    @property
    def name(self) -> str:
        kernel_names = ",".join(dict.fromkeys(kernels.name for kernels in self.kernel_sets))
        dtype_name = str(self.head_kernels.dtype).removeprefix("torch.")
        return f"{kernel_names} {dtype_name}"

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
        """Return the embeddings [rows, input_size] of a step's tokens in fp32, followed by any for single layers."""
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
                config = self.config.of_layer(index)
                source = LayerSource(
                    config, kernels, weights, adapter, linears, prefix=f"{root}.layers.{index}", index=index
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
        return step_bytes(self.config, self.kernels.dtype, step_tokens, max_batch)

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        """Run the layers of the step's stage, and return the final-normed states of `step.logit_rows`."""
        return self.run(self.plan(step), self.inputs(step, cache), cache)

    def inputs(self, step: Step, cache: KVCache) -> Tensor:
        """Return the embeddings, or after an early exit the residual stream, in fp32."""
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
        start, end = self.stage_bounds[step.stage : step.stage + 2]
        dropping_layer = self._dropping_layer(end)
        last_for_all_rows = end - 1 if dropping_layer is None else dropping_layer
        device_plans = self._device_plans(step, range(start, last_for_all_rows + 1))
        kernels = device_plans[-1].kernels
        if dropping_layer is not None:
            self._narrow_last_attention(device_plans[-1], step)

        kept_rows = step.logit_rows
        final_rows = None
        if last_for_all_rows < end - 1:
            kept_rows = np.unique(step.logit_rows)  # Attention needs its rows in order.
            final_rows = kernels.tables.upload(kept_rows.searchsorted(step.logit_rows))
            if len(kept_rows):
                positions = self.positions(step)[kept_rows]
                later_layers = range(last_for_all_rows + 1, end)
                device_plans += self._device_plans(only_rows(step, kept_rows), later_layers, positions)
        kept = ReadRows(kernels.tables.upload(kept_rows), self._adapted_rows(step, kernels, kept_rows))
        if dropping_layer is None:  # All rows reach the end, so the read ones are picked there.
            final_rows = kept.rows
        return Plan(device_plans, dropping_layer, kept, final_rows)

    def _device_plans(self, step: Step, layers: range, positions: Any = None) -> list[_DevicePlan]:
        """Return a plan for each device that holds some of these layers."""
        if positions is None:
            positions = self.positions(step)
        long_rope_after = self.config.long_rope_after
        device_plans = []
        for kernels, indices in groupby(layers, lambda index: self.layers[index].kernels):
            device_layers = list(indices)
            tables = StepTables(self.config, kernels, step, device_layers)
            tables.adapted = self._adapted_rows(step, kernels, slice(None))
            is_long = None
            if long_rope_after:
                is_marked = (step.token_ids & marks.LONG) > 0
                is_long = kernels.tables.upload(is_marked | (step.positions >= long_rope_after), bool)
            device_plans.append(_DevicePlan(kernels, device_layers, tables, kernels.tables.upload(positions), is_long))
        return device_plans

    def _adapted_rows(self, step: Step, kernels: PlainKernels, rows: np.ndarray | slice) -> Tensor | None:
        """Upload the places among `rows` of those that the adapter applies to, or return None if there are none."""
        if not self.has_adapter:
            return None
        adapted = np.flatnonzero(step.token_ids[rows] & marks.ADAPTED)
        return kernels.tables.upload(adapted) if len(adapted) else None

    def _dropping_layer(self, end: int) -> int | None:
        """Return the layer after whose mixer the unread rows can be dropped, in a stage that ends at the depth `end`.

        That is the last layer that stores keys and values. Rows cannot be dropped before a depth at which the cache
        stores every token's residual stream.
        """
        layer = end - 1
        if self.config.shared_kv and not self.kernels.tables.is_fixed:  # A CUDA graph has one number of rows.
            layer = min(self.config.shared_kv) - 1
        deepest_kept = max((depth for depth in self._kept_depths if depth <= end), default=0)
        layer = max(layer, deepest_kept)
        return layer if layer < end and self.layers[layer].can_drop_rows else None

    def _narrow_last_attention(self, plan: _DevicePlan, step: Step) -> None:
        """Compute the last layer's attention only for the read rows, on the CPU, if they are under half of all."""
        kernels = plan.kernels
        if kernels.device != _CPU or kernels.can_be_captured:
            return  # CUDA graphs replay a plan, so its tensors' shapes must not change.
        layer = plan.layers[-1]
        few_are_read = 2 * len(step.logit_rows) < len(step.slots)
        if few_are_read and self.config.mixer_of(layer) == ATTENTION:
            window = self.config.windows[layer] or NO_WINDOW
            heads = self.config.of_layer(layer).heads
            plan.tables.plans[ATTENTION][layer] = plan_read_rows(kernels, step, window, heads)

    def run(self, plan: Plan, inputs: Tensor, cache: KVCache) -> Tensor:
        """Run a planned step, overwriting `inputs`, and return the final-normed states of the read rows.

        This never waits for the device, so a CUDA graph can capture it.
        """
        residual = inputs[:, : self.config.hidden_size].contiguous()
        layer_inputs = inputs[:, self.config.hidden_size :]
        update = torch.zeros_like(residual, dtype=self.kernels.dtype)
        for kernels, layers, tables, positions, is_long in plan.devices:
            residual = residual.to(kernels.device, non_blocking=True)
            update = update.to(kernels.device, non_blocking=True)
            tables.layer_inputs = layer_inputs.to(kernels.device, non_blocking=True)
            # A placement holds the rows' cache slots and their RoPE angles.
            tables.placements = [rope.placement(tables.slots, positions, is_long) for rope in self._ropes[kernels]]
            with launching_on(kernels.device):
                for index in layers:
                    read = plan.kept if index == plan.dropping_layer else None
                    layer_cache = cache.layers[self.config.shared_kv.get(index, index)]
                    residual, update = self.layers[index].forward(residual, update, layer_cache, tables, read)
                    if read is not None and self.config.layer_input_size:
                        layer_inputs = tables.layer_inputs[read.rows]
                    kept_residuals = cache.residuals.get(index + 1)
                    if kept_residuals is not None:
                        kept_residuals[tables.slots] = residual + update
        if plan.final_rows is not None:
            residual = residual[plan.final_rows]
            update = update[plan.final_rows]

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
