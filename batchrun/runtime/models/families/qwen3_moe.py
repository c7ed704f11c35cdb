"""Qwen3's mixture of experts, in which some layers may stay dense."""

from dataclasses import replace
from typing import Any

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family, with_experts


class Qwen3Moe(Family):
    model_types = ("qwen3_moe",)
    foreign_options = ("mlp_bias", "layer_types")

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = replace(super().describe(hf_config), head_norms=True)
        interval = hf_config.decoder_sparse_step
        # The last layer of every `interval` has experts, unless it is listed as dense.
        last_of_each_interval = frozenset(range(interval - 1, config.num_layers, interval))
        sparse_layers = last_of_each_interval - set(hf_config.mlp_only_layers)
        return with_experts(
            config,
            count=hf_config.num_experts,
            size=hf_config.moe_intermediate_size,
            layers=sparse_layers,
            renormalises=hf_config.norm_topk_prob,
        )
