"""Phi-3 and Phi-4: Llama with fused qkv_proj and gate_up_proj weights. RoPE may rotate only part of each head."""

from dataclasses import replace
from typing import Any

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family, with_any_value_of


class Phi3(Family):
    model_types = ("phi3",)
    # transformers ignores these options for Phi, so a model must not set them.
    foreign_options = ("attention_bias", "mlp_bias", "layer_types")
    supported = with_any_value_of("partial_rotary_factor")

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = replace(super().describe(hf_config), is_fused=True)
        uses_longrope = hf_config.rope_parameters.get("rope_type") == "longrope"
        if not uses_longrope or hf_config.max_position_embeddings <= config.max_length:
            return config

        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        long_frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](hf_config, seq_len=config.max_length + 1)
        return replace(
            config,
            max_length=hf_config.max_position_embeddings,
            long_rope_after=config.max_length,
            long_rope_frequencies=tuple(long_frequencies.tolist()),
        )
