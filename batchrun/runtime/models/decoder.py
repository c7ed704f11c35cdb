"""The one decoder. A family subclasses it, and adds only its differences."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.checkpoints.gguf_file import GgufCheckpoint
from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import NO_WINDOW, PlainKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.adapter import Adapter
from batchrun.runtime.models.mixers import GatedDelta, SelfAttention, StepTables, plan_read_rows
from batchrun.runtime.models.mlps import DenseMlp, Mixture
from batchrun.runtime.models.network import Cache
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

_HOST = torch.device("cpu")
_ROOTS = ("model.language_model", "language_model.model")  # Of the decoder, in a model with a vision tower.


class ReadRows(NamedTuple):
    """The rows whose logits are read."""

    rows: Tensor
    adapted: Tensor | None  # Places among them.


class Layer:
    can_drop_rows = True
    mlp_norm_name = "post_attention_layernorm"

    def __init__(self, source: LayerSource, mixer_inputs: int | None = None) -> None:
        config, self.kernels, self.epsilon = source.config, source.kernels, source.config.norm_epsilon
        hidden, experts = config.hidden_size, config.experts
        self.mixer_norm = source.norm("input_layernorm", hidden)
        self.mixer = (
            SelfAttention(source, mixer_inputs or hidden) if source.index in config.windows else GatedDelta(source)
        )
        self.mlp_norm = source.norm(self.mlp_norm_name, hidden)
        self.mlp = (
            Mixture(source, experts)
            if experts and source.index in experts.layers
            else DenseMlp(source, "mlp", config.intermediate_size)
        )

    def forward(
        self, residual: Tensor, update: Tensor, cache: list[Tensor], at: StepTables, read: ReadRows | None = None
    ) -> tuple[Tensor, Tensor]:
        """The stream is `residual` plus `update`, which the next norm adds in place. Only rows in `read` go on."""
        hidden = self.kernels.add_and_norm(residual, update, self.mixer_norm, self.epsilon)
        mixed, adapted = self.mixer(hidden, cache, at), at.adapted
        if read is not None:
            if not len(read.rows):
                return residual[:0], update[:0]
            residual, mixed, adapted = residual[read.rows], mixed[read.rows], read.adapted
        return residual, self.feed_forward(residual, self.mixer.output(mixed, adapted), adapted)

    def feed_forward(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        """Adds `update` to `residual`, and gives the next one."""
        hidden = self.kernels.add_and_norm(residual, update, self.mlp_norm, self.epsilon)
        return self.mlp(hidden, adapted)


class _Leg(NamedTuple):
    """Adjacent layers on one device."""

    kernels: PlainKernels
    layers: list[int]
    at: StepTables
    positions: Tensor


class Plan(NamedTuple):
    """A step, as tables on the devices."""

    legs: list[_Leg]
    read: ReadRows


class Decoder:
    can_share = True
    can_run_ahead = True
    writes_itself = False
    layer_class: type[Layer] = Layer

    def __init__(
        self,
        config: DecoderConfig,
        load_config: LoadConfig,
        kernel_sets: list[PlainKernels],
        pictures: PictureReader | None,
        candidate_ids: Iterable[int],
    ) -> None:
        """There is one set of kernels for each device. The first holds the embeddings, and the last the head.

        `candidate_ids` are the tokens whose rows of the head `candidate_logits` multiplies.
        """
        self.config, self.kernels, last = config, kernel_sets[0], kernel_sets[-1]
        names = ",".join(dict.fromkeys(each.name for each in kernel_sets))
        self.name = f"{names} {str(last.dtype).removeprefix('torch.')}"
        weights = self.open_weights(load_config)
        root = next((each for each in _ROOTS if f"{each}.embed_tokens.weight" in weights), "model")
        self.candidate_ids, self.head_kernels, self.num_logits = list(candidate_ids), last, config.vocab_size
        self.vocabulary = Vocabulary(config, weights, root, self.kernels, last, self.candidate_ids)
        self.layers = self._load_layers(load_config, weights, root, kernel_sets)
        self.final_norm = weights.take(f"{root}.norm.weight", config.hidden_size).to(last.device, torch.float32)
        self.final_norm += config.norm_offset
        self.load_rest(weights, pictures)
        weights.refuse_leftovers(config.stock)

        self._ropes = {each: Rope(config, each.device) for each in kernel_sets}
        self.stage_bounds = [0, *filter(None, [config.exit_depth]), config.num_layers]
        tapped = [*(layer + 1 for layer in load_config.tap_layers), config.num_layers] if load_config.tap_layers else []
        # The middle layer's states matched sentences best. Every request reaches it, or else the exit.
        self.evidence_depth = min((config.num_layers + 1) // 2, self.stage_bounds[1])
        self._kept_depths = {*tapped, *self.stage_bounds[1:-1], *[self.evidence_depth] * load_config.finds_evidence}
        self._kept_depths |= {config.num_layers // 2} if load_config.keeps_first_pass else set()
        self._kept_depths |= {*load_config.draft_taps, *load_config.head_depths}
        self._account_for_cache()

    def open_weights(self, load_config: LoadConfig) -> Weights:
        checkpoint = load_config.checkpoint
        if isinstance(checkpoint, GgufCheckpoint):
            sources = gguf_sources(checkpoint)
        else:
            sources, written = (
                in_files(checkpoint.weight_files(), checkpoint.refusal),
                checkpoint.read_json("config.json"),
            )
            if described := (written | (written.get("text_config") or {})).get("quantization_config"):
                sources = with_scheme(sources, scheme_of(described))
        return Weights(sources, PRECISIONS[load_config.precision], checkpoint.refusal)

    def load_rest(self, weights: Weights, pictures: PictureReader | None) -> None:
        """Takes or skips whatever a family has besides embeddings, layers and a head."""

    def embed(self, step: Step, token_ids: Tensor) -> Tensor:
        return self.vocabulary.embed(token_ids)

    def positions(self, step: Step) -> Any:
        return step.positions

    def adjusted(self, logits: Tensor) -> Tensor:
        """What a family does to the head's products. It may do so in place."""
        return logits

    def _load_layers(
        self, load_config: LoadConfig, weights: Weights, root: str, kernel_sets: list[PlainKernels]
    ) -> list[Layer]:
        adapter = Adapter(load_config.adapter) if load_config.adapter else None
        layers = []
        shares = np.array_split(range(self.config.num_layers // self.config.passes), len(kernel_sets))
        for kernels, indices in zip(kernel_sets, shares, strict=True):
            linears = Linears(kernels, load_config.precision)
            for index in indices.tolist():
                prefix = f"{root}.layers.{index}"
                layers.append(
                    self.layer_class(LayerSource(self.config, kernels, weights, adapter, linears, prefix, index))
                )
        if adapter:
            adapter.refuse_leftovers()
        self.has_adapter = adapter is not None
        return layers

    def _account_for_cache(self) -> None:
        sizes = {layer.kernels.device: np.zeros(2, int) for layer in self.layers}
        for depth, layer in enumerate(self.layers, 1):
            kept = 4 * self.config.hidden_size * (depth in self._kept_depths)
            sizes[layer.kernels.device] += layer.mixer.slot_bytes + kept, layer.mixer.state_bytes
        totals = np.sum(list(sizes.values()), 0)
        self.slot_bytes, self.state_bytes = max(int(totals[0]), 1), int(totals[1])
        self.devices = {device: float(max(each / totals.clip(1))) for device, each in sizes.items()}

    def new_cache(self, num_slots: int, num_states: int) -> Cache:
        shape = num_slots, self.config.hidden_size
        kept = {depth: torch.empty(shape, device=self.layers[depth - 1].kernels.device) for depth in self._kept_depths}
        recurrent = frozenset(index for index, layer in enumerate(self.layers) if layer.mixer.state_bytes)
        return Cache([layer.mixer.new_cache(num_slots, num_states) for layer in self.layers], kept, 2, recurrent)

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        """In fp32 values: the MLP's activations, attention's partial results, and the logits with their copies."""
        config = self.config
        routed = config.experts.chosen * (3 * config.experts.size + config.hidden_size) if config.experts else 0
        per_token = max(3 * config.intermediate_size, routed) + 16 * config.num_heads * config.head_dim
        return 4 * (step_tokens * per_token + 4 * max_batch * config.vocab_size)

    def forward(self, step: Step, cache: Cache) -> Tensor:
        """Runs the layers of the step's stage. Returns the final-normed states of `step.logit_rows`."""
        return self.run(self.plan(step), self.inputs(step, cache), cache)

    def inputs(self, step: Step, cache: Cache) -> Tensor:
        """The residual stream as it enters the step's stage, in fp32."""
        if first := self.stage_bounds[step.stage]:
            return cache.residuals[first][upload(step.slots, cache.residuals[first].device)]
        marked = upload(step.token_ids, self.kernels.device)
        ids = marked & marks.ID_BITS
        if step.drawn is not None:
            is_drawn = (marked & marks.DRAWN) > 0
            ids = torch.where(is_drawn, step.drawn.to(ids.device, non_blocking=True)[ids * is_drawn], ids)
        return self.embed(step, ids)

    def plan(self, step: Step) -> Plan:
        positions = self.positions(step)
        is_adapted = (step.token_ids & marks.ADAPTED) > 0 if self.has_adapter else None
        legs = []
        for kernels, indices in groupby(
            range(*self.stage_bounds[step.stage : step.stage + 2]), lambda index: self.layers[index].kernels
        ):
            layers = list(indices)
            at = StepTables(self.config, kernels, step, layers)
            at.adapted = _rows_where(is_adapted, kernels)
            legs.append(_Leg(kernels, layers, at, kernels.tables.upload(positions)))
        # A GPU's plans must keep their shapes, for its graphs.
        may_narrow = kernels.device == _HOST and not kernels.can_be_captured and layers[-1] in self.config.windows
        if may_narrow and self._drops_rows(layers[-1] + 1) and 2 * len(step.logit_rows) < len(step.slots):
            at.attention[layers[-1]] = plan_read_rows(kernels, step, self.config.windows[layers[-1]] or NO_WINDOW)
        among_read = _rows_where(None if is_adapted is None else is_adapted[step.logit_rows], kernels)
        return Plan(legs, ReadRows(kernels.tables.upload(step.logit_rows), among_read))

    def _drops_rows(self, depth: int) -> bool:
        """Whether, in a stage that ends there, the last mixer takes all that is needed of rows that are not read."""
        return depth not in self._kept_depths and self.layers[depth - 1].can_drop_rows

    def run(self, plan: Plan, residual: Tensor, cache: Cache) -> Tensor:
        """Only launches work, so a CUDA graph can capture it. It overwrites `residual`."""
        epsilon, end = self.config.norm_epsilon, plan.legs[-1].layers[-1] + 1
        update = torch.zeros_like(residual, dtype=self.kernels.dtype)
        drops_rows = self._drops_rows(end)
        for kernels, layers, at, positions in plan.legs:
            residual, update = (each.to(kernels.device, non_blocking=True) for each in (residual, update))
            at.placements = self._ropes[kernels].placements(at.slots, positions)
            with launching_on(kernels.device):
                for index in layers:
                    read = plan.read if drops_rows and index + 1 == end else None
                    residual, update = self.layers[index].forward(residual, update, cache.layers[index], at, read)
                    if (kept := cache.residuals.get(index + 1)) is not None:
                        kept[at.slots] = residual + update
        if not drops_rows:
            residual, update = residual[plan.read.rows], update[plan.read.rows]
        residual, update = (each.to(self.head_kernels.device, non_blocking=True) for each in (residual, update))
        with launching_on(self.head_kernels.device):
            return self.head_kernels.add_and_norm(residual, update, self.final_norm, epsilon) if len(update) else update

    def logits(self, rows: Tensor) -> Tensor:
        return self.adjusted(self.vocabulary.head(rows))

    def candidate_logits(self, rows: Tensor) -> Tensor:
        assert self.vocabulary.candidate_head is not None
        return self.adjusted(self.vocabulary.candidate_head(rows))

    def final_normed(self, residual: Tensor) -> Tensor:
        weight = self.final_norm
        return F.rms_norm(residual.to(weight.device), weight.shape, weight, self.config.norm_epsilon)


def _rows_where(is_wanted: np.ndarray | None, kernels: PlainKernels) -> Tensor | None:
    return kernels.tables.upload(np.flatnonzero(is_wanted)) if is_wanted is not None and is_wanted.any() else None
