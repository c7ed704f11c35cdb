"""Granite 3 and 4: Llama with multipliers on the embeddings, attention scores, layer outputs and logits."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family, with_experts
from batchrun.runtime.models.layers import Layer
from batchrun.runtime.models.mlps import DenseMlp, Mlp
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
    model_types: ClassVar[tuple[str, ...]] = ("granite", "granitemoe")
    foreign_options: ClassVar[tuple[str, ...]] = ("sliding_window", "layer_types")
    layer_class: type[Layer] = _GraniteLayer

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = super().describe(hf_config)
        # attention_multiplier replaces the usual 1 / sqrt(head_dim). The kernels always apply that, so cancel it here.
        score_scale = hf_config.attention_multiplier * config.head_dim**0.5
        config = replace(config, score_scale=score_scale, embedding_scale=hf_config.embedding_multiplier)
        if hf_config.model_type != "granitemoe":
            return config
        return with_experts(config, count=hf_config.num_local_experts, size=hf_config.intermediate_size)

    def adjusted(self, logits: Tensor) -> Tensor:
        return logits.div_(self.config.hf_config.logits_scaling)


class _Granite4Layer(_GraniteLayer):
    def load_mlp(self, source: LayerSource) -> Mlp:
        size = source.config.intermediate_size
        return DenseMlp(source, "shared_mlp", size, fused_name="input_linear", down_name="output_linear")


class Granite4(Granite):
    """Granite 4.0's dense models. Those with Mamba layers or experts take the general path."""

    model_types = ("granitemoehybrid",)
    foreign_options = ("sliding_window", "mlp_bias")
    layer_class = _Granite4Layer

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = replace(super().describe(hf_config), intermediate_size=hf_config.shared_intermediate_size)
        if hf_config.num_local_experts:
            raise ValueError("it has experts, which the tuned path lacks for this family")
        if hf_config.position_embedding_type == "rope":
            return config
        return replace(config, rope_frequencies=(0.0,) * len(config.rope_frequencies))  # These rotate nothing.
