"""Qwen3's mixture of experts, in which some layers may stay dense."""

from dataclasses import replace
from typing import Any

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family, with_experts


class Qwen3Moe(Family):
    model_types, absent = ("qwen3_moe",), ("mlp_bias", "layer_types")

    @classmethod
    def describe(cls, stock: Any) -> DecoderConfig:
        config, step = replace(super().describe(stock), head_norms=True), stock.decoder_sparse_step
        layers = frozenset(range(step - 1, config.num_layers, step)) - {*stock.mlp_only_layers}
        size = stock.moe_intermediate_size
        return with_experts(config, stock.num_experts, size, layers=layers, renormalises=stock.norm_topk_prob)
