"""The one decoder. Families differ only in their DecoderConfig."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime import marks
from batchrun.runtime.kernels.plain import Placement, PlainKernels
from batchrun.runtime.models.adapter import Adapter
from batchrun.runtime.models.config import DecoderConfig
from batchrun.runtime.models.mixers import GatedDelta, Pass, SelfAttention
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.projections import LayerSource
from batchrun.runtime.models.vision import VisionTower, rope_positions
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.prompts.pictures import PictureReader
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.step import Step


class Layer:
    def __init__(self, source: LayerSource) -> None:
        config = source.config
        hidden, inner = config.hidden_size, config.intermediate_size
        self.mixer_norm = source.norm("input_layernorm", hidden)
        self.mixer = SelfAttention(source) if source.index in config.windows else GatedDelta(source)
        self.mlp_norm = source.norm("post_attention_layernorm", hidden)
        self.gate_up = source.projection("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = source.projection("mlp", inner, config.mlp_bias, down_proj=hidden)


class Decoder:
    can_share = True

    def __init__(
        self,
        config: DecoderConfig,
        recipe: Recipe,
        kernels: PlainKernels,
        pictures: PictureReader | None,
        candidate_ids: Iterable[int],
    ) -> None:
        """`candidate_ids` are the tokens whose rows of the head `candidate_logits` can multiply alone."""
        self.config, self.kernels, self.device = config, kernels, kernels.device
        self.name = f"{kernels.name} {str(kernels.dtype).removeprefix('torch.')}"
        weights = Weights(recipe.checkpoint, torch.float32 if recipe.precision == "fp32" else torch.bfloat16)
        root = "model.language_model" if "model.language_model.embed_tokens.weight" in weights else "model"
        table_shape = config.vocab_size, config.hidden_size
        self.embeddings = weights.take(f"{root}.embed_tokens.weight", *table_shape).to(self.device)
        self.layers = self._load_layers(recipe, weights, root)
        self.final_norm = weights.take(f"{root}.norm.weight", config.hidden_size).to(self.device, torch.float32)
        self.final_norm += config.norm_offset
        tied = config.tied_head and "lm_head.weight" not in weights
        head = (self.embeddings if tied else weights.take("lm_head.weight", *table_shape)).to(
            self.device, kernels.dtype
        )
        self._head = kernels.linear(head, None)
        self._candidate_rows = {token: head[token].clone() for token in candidate_ids}
        self.tower = VisionTower(config, weights, pictures, kernels) if pictures else None
        if config.output_gate:  # Qwen3.5 ships a draft head, and a vision tower even where it has no image processor.
            weights.skip("mtp.")
            weights.skip("model.visual.")
        weights.refuse_leftovers()

        still = config.head_dim // 2 - len(config.rope_frequencies)
        self._frequencies = torch.tensor(config.rope_frequencies + (0.0,) * still, device=self.device)
        self._axes = torch.tensor(config.rope_axes + (0,) * still, device=self.device)
        self._amplitudes = torch.where(self._frequencies > 0, config.rope_amplitude, 1.0)
        self._stage_bounds = [0, *filter(None, [config.exit_depth]), config.num_layers]
        tapped = [*(layer + 1 for layer in recipe.tap_layers), config.num_layers] if recipe.tap_layers else []
        # The middle layer's states matched sentences best. Every request reaches it, or else the exit.
        self.evidence_depth = min((config.num_layers + 1) // 2, self._stage_bounds[1])
        self._kept_depths = {*tapped, *self._stage_bounds[1:-1], *[self.evidence_depth] * recipe.finds_evidence}
        self.slot_bytes = sum(layer.mixer.slot_bytes for layer in self.layers)
        self.slot_bytes = max(self.slot_bytes + 4 * config.hidden_size * len(self._kept_depths), 1)
        self.state_bytes = sum(layer.mixer.state_bytes for layer in self.layers)

    def _load_layers(self, recipe: Recipe, weights: Weights, root: str) -> list[Layer]:
        adapter = Adapter(recipe.adapter) if recipe.adapter else None
        make_linear = self.kernels.linear
        if recipe.precision == "int8":
            from batchrun.runtime.kernels.int8 import Int8Linears  # torchao is slow to import.

            make_linear = Int8Linears(self.device, self.kernels.dtype).linear
        layers = [
            Layer(
                LayerSource(self.config, self.kernels, weights, adapter, make_linear, f"{root}.layers.{index}", index)
            )
            for index in range(self.config.num_layers)
        ]
        if adapter:
            adapter.refuse_leftovers()
        self._has_adapter = adapter is not None
        return layers

    def new_cache(self, num_slots: int, num_states: int) -> Cache:
        shape = num_slots, self.config.hidden_size
        residuals = {depth: torch.empty(shape, device=self.device) for depth in self._kept_depths}
        return Cache([layer.mixer.new_cache(num_slots, num_states) for layer in self.layers], residuals)

    def workspace_bytes(self, step_tokens: int, max_batch: int) -> int:
        """In fp32 values: the MLP's activations, attention's partial results, and the logits with their copies."""
        config = self.config
        per_token = 3 * config.intermediate_size + 16 * config.num_heads * config.head_dim
        return 4 * (step_tokens * per_token + 3 * max_batch * config.vocab_size)

    def forward(self, step: Step, cache: Cache) -> Tensor:
        """Runs the layers of the step's stage. Returns the final-normed states of `step.logit_rows`."""
        kernels, epsilon = self.kernels, self.config.norm_epsilon
        marked, positions, slots = torch.tensor([step.token_ids, step.positions, step.slots], device=self.device)
        if self.tower:
            angles = rope_positions(step).to(self.device)[:, self._axes] * self._frequencies
        else:
            angles = positions[:, None] * self._frequencies
        placement = Placement(slots, angles.cos() * self._amplitudes, angles.sin() * self._amplitudes)
        adapted = self._adapted_rows(marked)
        at = Pass(self.config, kernels, step, placement, adapted)
        read = torch.tensor(step.logit_rows, dtype=torch.int64, device=self.device)

        first, end = self._stage_bounds[step.stage : step.stage + 2]
        if first == 0:
            update = self.embeddings[marked & marks.ID_BITS].to(kernels.dtype)
            if self.tower:
                self.tower.write_features(step, update)
            residual = torch.zeros_like(update, dtype=torch.float32)
        else:
            residual = cache.residuals[first][slots]
            update = torch.zeros_like(residual, dtype=kernels.dtype)

        for depth in range(first + 1, end + 1):
            layer = self.layers[depth - 1]
            hidden = kernels.add_and_norm(residual, update, layer.mixer_norm, epsilon)
            mixed = layer.mixer(hidden, cache.layers[depth - 1], at)
            if depth == end and depth not in cache.residuals:  # The other rows have left all that is needed of them.
                if not step.logit_rows:
                    return update[:0]
                residual, mixed, adapted = residual[read], mixed[read], self._adapted_rows(marked[read])
            hidden = kernels.add_and_norm(residual, layer.mixer.output(mixed, adapted), layer.mlp_norm, epsilon)
            update = layer.down(kernels.gate(layer.gate_up(hidden, adapted)), adapted)
            if depth in cache.residuals:
                cache.residuals[depth][slots] = residual + update
        if end in cache.residuals:
            residual, update = residual[read], update[read]
        return kernels.add_and_norm(residual, update, self.final_norm, epsilon)

    def logits(self, rows: Tensor) -> Tensor:
        return self._head(rows)

    def candidate_logits(self, row: Tensor, token_ids: list[int]) -> Tensor:
        return F.linear(row, torch.stack([self._candidate_rows[token] for token in token_ids]))

    def final_normed(self, residual: Tensor) -> Tensor:
        return F.rms_norm(residual, self.final_norm.shape, self.final_norm, self.config.norm_epsilon)

    def _adapted_rows(self, marked: Tensor) -> Tensor | None:
        rows = (marked & marks.ADAPTED).nonzero()[:, 0] if self._has_adapter else None
        return rows if rows is not None and len(rows) else None
