"""Qwen3.5: gated-delta layers among gated attention, and images."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from batchrun.runtime.config import DecoderConfig, DeltaShape
from batchrun.runtime.models.families.family import HONOURED, Family, without
from batchrun.runtime.models.vision import VisionTower, rope_positions, write_features
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.prompts.pictures import PictureReader
from batchrun.runtime.scheduling.step import Step


class Qwen35(Family):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    absent = ("mlp_bias", "sliding_window")
    honoured = without(HONOURED, "partial_rotary_factor") | {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
    }
    has_recurrence = may_exit_early = True
    may_take_general_path = False

    @classmethod
    def describe(cls, stock: Any) -> DecoderConfig:
        dense, config = super().describe(stock), stock.get_text_config()
        return replace(
            dense,
            delta=_delta_shape(config) if len(dense.windows) < dense.num_layers else None,
            norm_offset=1.0,
            rope_axes=_rope_axes(config, len(dense.rope_frequencies)),
            head_norms=True,
            output_gate=True,
            reads_images=config is not stock,
        )

    def load_rest(self, weights: Weights, pictures: PictureReader | None) -> None:
        self.tower = VisionTower(self.config, weights, pictures, self.kernels) if pictures else None
        weights.skip("mtp.")
        weights.skip("model.visual.")  # It ships a tower even where it has no image processor.

    def embed(self, step: Step, token_ids: Tensor) -> Tensor:
        embedded = super().embed(step, token_ids)
        if self.tower:
            write_features(step, embedded, self.config.stock.image_token_id, self.tower.features)
        return embedded

    def positions(self, step: Step) -> Any:
        return rope_positions(step) if self.tower else step.positions


def _delta_shape(config: Any) -> DeltaShape:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    return DeltaShape(*heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim)


def _rope_axes(config: Any, count: int) -> tuple[int, ...]:
    """The axes take turns, until row and column have each had their share."""
    if config.rope_parameters.get("mrope_interleaved") is False:
        raise ValueError("mrope_interleaved must be true")
    shares = config.rope_parameters.get("mrope_section", [11, 11, 10])
    return tuple(index % 3 if index < 3 * shares[index % 3] else 0 for index in range(count))
