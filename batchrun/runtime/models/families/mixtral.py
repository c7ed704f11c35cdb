"""Mixtral: Mistral with a mixture of experts in place of every MLP."""

from typing import Any

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family, with_experts


class Mixtral(Family):
    model_types = ("mixtral",)
    # transformers ignores these options for Mixtral, so a model must not set them.
    foreign_options = ("attention_bias", "mlp_bias", "layer_types")

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = super().describe(hf_config)
        return with_experts(config, count=hf_config.num_local_experts, size=hf_config.intermediate_size)
