"""Qwen3.5: a hybrid of Gated DeltaNet (linear attention) and gated full-attention layers, with a vision tower."""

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

# In multimodal RoPE (M-RoPE), a token has a position on each of three axes: time, image row and image column.
_NUM_AXES = 3
_TIME_AXIS = 0
_DEFAULT_MROPE_SECTION = (11, 11, 10)  # The number of RoPE frequencies that are assigned to each axis.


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
            norm_offset=1.0,  # The norms multiply by 1 + weight.
            rope_axes=_rope_axes(text_config, len(config.rope_frequencies)),
            head_norms=True,
            output_gate=True,
            reads_images=text_config is not hf_config,  # Only a multimodal config has a separate text config.
        )

    def load_rest(self, weights: Weights, pictures: PictureReader | None) -> None:
        self.tower = VisionTower(self.config, weights, pictures, self.kernels) if pictures else None
        weights.skip("mtp.")  # Speculative decoding loads the multi-token prediction weights itself.
        weights.skip("model.visual.")  # A checkpoint without an image processor may still have the tower's weights.

    def embed(self, step: Step, token_ids: Tensor) -> Tensor:
        embeddings = super().embed(step, token_ids)
        if self.tower:
            # Overwrite the image tokens' embeddings with the vision tower's output.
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
    """Return, for each RoPE frequency, the axis whose position it uses.

    The frequencies cycle through time, row and column: 0, 1, 2, 0, 1, 2 and so on. Once an axis has had its number of
    frequencies from mrope_section, its later turns go to the time axis.
    """
    if config.rope_parameters.get("mrope_interleaved") is False:
        raise ValueError("mrope_interleaved must be true")
    counts = config.rope_parameters.get("mrope_section", _DEFAULT_MROPE_SECTION)
    axes = []
    for index in range(num_frequencies):
        turn, axis = divmod(index, _NUM_AXES)
        axes.append(axis if turn < counts[axis] else _TIME_AXIS)
    return tuple(axes)
