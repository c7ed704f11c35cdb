"""Granite and Granite MoE: Llama with multipliers on the embeddings, attention scores, layer outputs and logits."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.decoder import Layer
from batchrun.runtime.models.families.family import Family, with_experts
from batchrun.runtime.models.projections import LayerSource


class _GraniteLayer(Layer):
    """A layer that scales the outputs of attention (`update`) and the MLP before adding them to the residual stream."""

    def __init__(self, source: LayerSource) -> None:
        super().__init__(source)
        self._multiplier = source.config.hf_config.residual_multiplier

    def feed_forward(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        mlp_update = super().feed_forward(residual, update.mul_(self._multiplier), adapted)
        return mlp_update.mul_(self._multiplier)


class Granite(Family):
    model_types = ("granite", "granitemoe")
    foreign_options = ("sliding_window", "layer_types")
    layer_class = _GraniteLayer

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = super().describe(hf_config)
        # attention_multiplier replaces the usual 1 / sqrt(head_dim). The kernels always apply that, so cancel it here.
        score_scale = hf_config.attention_multiplier * config.head_dim**0.5
        config = replace(config, score_scale=score_scale, embedding_scale=hf_config.embedding_multiplier)
        if hf_config.model_type == "granite":
            return config
        return with_experts(config, count=hf_config.num_local_experts, size=hf_config.intermediate_size)

    def adjusted(self, logits: Tensor) -> Tensor:
        return logits.div_(self.config.hf_config.logits_scaling)
