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
        return replace(super().describe(hf_config), is_fused=True)
