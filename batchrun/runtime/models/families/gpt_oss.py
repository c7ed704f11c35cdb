"""gpt-oss: attention with sinks, and experts with biases and a clamped gate. Its experts are published in MXFP4."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batchrun.runtime.config import CLAMPED_GATE_LIMIT, CLAMPED_GATE_SLOPE, DecoderConfig, Nonlinearities
from batchrun.runtime.kernels.plain import ExpertBiases
from batchrun.runtime.models.families.family import SUPPORTED, Family, with_experts
from batchrun.runtime.models.layers import Layer
from batchrun.runtime.models.mlps import Matrix, Mlp, mixing
from batchrun.runtime.models.projections import LayerSource
from batchrun.runtime.models.quantised.schemes import MX_GROUP, mxfp4_matrix


class _GptOssLayer(Layer):
    def load_mlp(self, source: LayerSource) -> Mlp:
        shape = source.config.experts
        assert shape is not None
        hidden_size = source.config.hidden_size
        router = source.kernels.wide_linear(
            source.tensor("mlp.router.weight", shape.count, hidden_size), source.tensor("mlp.router.bias", shape.count)
        )
        # The checkpoint's outputs alternate between gate and up, whereas the kernels take all the gates first.
        gates_first = torch.arange(2 * shape.size).view(-1, 2).T.flatten()
        gate_ups = (matrix[gates_first] for matrix in _matrices(source, "gate_up_proj", 2 * shape.size, hidden_size))
        downs = _matrices(source, "down_proj", hidden_size, shape.size)
        gate_up_biases = source.tensor("mlp.experts.gate_up_proj_bias", shape.count, 2 * shape.size)[:, gates_first]
        down_biases = source.tensor("mlp.experts.down_proj_bias", shape.count, hidden_size)
        biases = ExpertBiases(gate_up_biases.to(source.kernels.dtype), down_biases.to(source.kernels.dtype))
        mix = mixing(source, zip(gate_ups, downs, strict=True), biases)

        def mixture(hidden: Tensor, adapted: Tensor | None) -> Tensor:
            top_logits, expert_ids = router(hidden.float()).topk(shape.chosen)
            return mix(hidden, expert_ids, top_logits.softmax(1))

        return mixture


def _matrices(source: LayerSource, projection: str, outputs: int, inputs: int) -> Iterator[Matrix]:
    """Take one projection's matrix [outputs, inputs] of each expert, in MXFP4 or dense."""
    assert source.config.experts is not None
    count = source.config.experts.count
    name = f"{source.prefix}.mlp.experts.{projection}"
    if name in source.weights:
        return (transposed.T for transposed in source.weights.take(name, count, inputs, outputs))
    groups = inputs // MX_GROUP
    blocks = source.weights.take_exact(f"{name}_blocks", count, outputs, groups, MX_GROUP // 2)
    exponents = source.weights.take_exact(f"{name}_scales", count, outputs, groups)
    if blocks.dtype != torch.uint8 or exponents.dtype != torch.uint8:
        raise source.weights.refuse(f"the blocks and scales of {name} must be bytes, as in MXFP4")
    return map(mxfp4_matrix, blocks, exponents)


class GptOss(Family):
    model_types = ("gpt_oss",)
    foreign_options = ("mlp_bias",)
    supported = SUPPORTED | {"swiglu_limit": (CLAMPED_GATE_LIMIT,), "swiglu_alpha": (CLAMPED_GATE_SLOPE,)}
    layer_class = _GptOssLayer

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = replace(super().describe(hf_config), has_sinks=True, nonlinearities=Nonlinearities(is_clamped=True))
        return with_experts(
            config, count=hf_config.num_local_experts, size=hf_config.intermediate_size, has_biases=True
        )
