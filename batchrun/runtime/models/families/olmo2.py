"""OLMo 2: Llama with its norms after attention and the MLP, not before, and with norms on the queries and keys."""

from typing import ClassVar

import torch
from torch import Tensor

from batchrun.runtime.models.families.family import Family
from batchrun.runtime.models.layers import PostNormLayer
from batchrun.runtime.models.mixers.attention import SelfAttention
from batchrun.runtime.models.projections import LayerSource, Project


class _OlmoAttention(SelfAttention):
    """Attention whose queries are normalised across all heads together, and so are its keys."""

    def load_projection(self, source: LayerSource, input_size: int) -> Project:
        project = super().load_projection(source, input_size)
        query_norm = source.norm("self_attn.q_norm", self.query_size)
        key_norm = source.norm("self_attn.k_norm", self.kv_size)
        kernels = source.kernels
        epsilon = source.config.norm_epsilon

        def project_and_norm(hidden: Tensor, adapted: Tensor | None) -> Tensor:
            queries, keys, values = project(hidden, adapted).split([self.query_size, self.kv_size, self.kv_size], 1)
            queries = kernels.norm(queries, query_norm, epsilon)
            keys = kernels.norm(keys, key_norm, epsilon)
            return torch.cat([queries, keys, values], 1)

        return project_and_norm


class _OlmoLayer(PostNormLayer):
    """A layer whose attention and MLP read the residual stream as it is."""

    attention_class = _OlmoAttention

    def load_norms(self, source: LayerSource) -> None:
        """Load nothing, since there is no norm before attention or the MLP."""

    def mixer_input(self, residual: Tensor, update: Tensor) -> Tensor:
        return residual.add_(update).to(self.kernels.dtype)

    def mlp_input(self, residual: Tensor, update: Tensor) -> Tensor:
        return self.mixer_input(residual, update)


class Olmo2(Family):
    model_types: ClassVar[tuple[str, ...]] = ("olmo2",)
    foreign_options = ("mlp_bias", "sliding_window", "layer_types")
    layer_class = _OlmoLayer
