"""Qwen3.5: gated-delta layers among gated attention layers, and a vision tower for images."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from batchrun.runtime.config import DecoderConfig, DeltaShape
from batchrun.runtime.models.families.family import Family, with_any_value_of
from batchrun.runtime.models.mixers.gated_delta import GatedDelta
from batchrun.runtime.models.vision import VisionTower, rope_positions, write_features
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.prompts.pictures import PictureReader
from batchrun.runtime.scheduling.step import Step

_NUM_AXES = 3  # Time, row and column.
_DEFAULT_MROPE_SECTION = (11, 11, 10)  # The number of frequencies that follow each axis.


class Qwen35(Family):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    foreign_options = ("mlp_bias", "sliding_window")
    supported = with_any_value_of("partial_rotary_factor") | {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
    }
    mixers: ClassVar[dict[str, str]] = {"linear_attention": GatedDelta.name}
    may_exit_early = True
    may_take_general_path = False

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = super().describe(hf_config)
        text_config = hf_config.get_text_config()
        return replace(
            config,
            delta=_delta_shape(text_config) if GatedDelta.name in config.mixer_names else None,
            norm_offset=1.0,
            rope_axes=_rope_axes(text_config, len(config.rope_frequencies)),
            head_norms=True,
            output_gate=True,
            reads_images=text_config is not hf_config,
        )

    def load_rest(self, weights: Weights, pictures: PictureReader | None) -> None:
        self.tower = VisionTower(self.config, weights, pictures, self.kernels) if pictures else None
        weights.skip("mtp.")  # Speculation loads these itself.
        weights.skip("model.visual.")  # It ships a tower even where it has no image processor.

    def embed(self, step: Step, token_ids: Tensor) -> Tensor:
        embeddings = super().embed(step, token_ids)
        if self.tower:
            write_features(step, embeddings, self.config.hf_config.image_token_id, self.tower.features)
        return embeddings

    def positions(self, step: Step) -> Any:
        return rope_positions(step) if self.tower else step.positions


def _delta_shape(config: Any) -> DeltaShape:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    return DeltaShape(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        kernel_size=config.linear_conv_kernel_dim,
    )


def _rope_axes(config: Any, num_frequencies: int) -> tuple[int, ...]:
    """Return the axis that each frequency follows.

    The axes take turns until row and column have each had their number of frequencies. The rest follow time.
    """
    if config.rope_parameters.get("mrope_interleaved") is False:
        raise ValueError("mrope_interleaved must be true")
    counts = config.rope_parameters.get("mrope_section", _DEFAULT_MROPE_SECTION)
    axes = []
    for index in range(num_frequencies):
        turn, axis = divmod(index, _NUM_AXES)
        axes.append(axis if turn < counts[axis] else 0)
    return tuple(axes)
