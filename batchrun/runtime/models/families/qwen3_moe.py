"""Qwen3 with a mixture of experts. Some layers may keep a dense MLP."""

from dataclasses import replace
from typing import Any

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family, with_experts


class Qwen3Moe(Family):
    model_types = ("qwen3_moe",)
    # transformers ignores these options for this architecture, so a model must not set them.
    foreign_options = ("mlp_bias", "layer_types")

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = replace(super().describe(hf_config), head_norms=True)
        interval = hf_config.decoder_sparse_step
        # Every `interval`-th layer has experts (2 gives layers 1, 3, 5 and so on), unless mlp_only_layers lists it.
        last_of_each_interval = frozenset(range(interval - 1, config.num_layers, interval))
        sparse_layers = last_of_each_interval - set(hf_config.mlp_only_layers)
        return with_experts(
            config,
            count=hf_config.num_experts,
            size=hf_config.moe_intermediate_size,
            layers=sparse_layers,
            renormalises=hf_config.norm_topk_prob,
        )
