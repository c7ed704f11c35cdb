"""The two kinds of MLP: a dense one, and a mixture of experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from batchrun.runtime.config import ExpertShape
from batchrun.runtime.kernels.quantised import Quantised, are_alike, joined
from batchrun.runtime.models.projections import LayerSource

Matrix = Tensor | Quantised


class DenseMlp:
    def __init__(self, source: LayerSource, block: str, inner: int) -> None:
        hidden, has_bias = source.config.hidden_size, source.config.mlp_bias
        if source.weights.is_free_form:
            inner = source.weights.outputs_of(f"{source.prefix}.{block}.gate_proj")
        sizes = {"gate_up_proj": 2 * inner} if source.config.is_fused else {"gate_proj": inner, "up_proj": inner}
        self._gated = source.projection(block, hidden, has_bias, None, True, **sizes)
        self._down = source.projection(block, inner, has_bias, down_proj=hidden)

    def __call__(self, hidden: Tensor, adapted: Tensor | None) -> Tensor:
        return self._down(self._gated(hidden, adapted), adapted)


class Mixture:
    """The router is in fp32, since its rounding would swap whole experts."""

    def __init__(self, source: LayerSource, shape: ExpertShape) -> None:
        self._shape, size = shape, source.config.hidden_size
        routers = (
            f"{block}.{name}" for block in ("block_sparse_moe", "mlp") for name in ("router.layer", "router", "gate")
        )
        router = next((each for each in routers if f"{source.prefix}.{each}.weight" in source.weights), "mlp.gate")
        rows = source.tensor(f"{router}.weight", shape.count, size)
        pairs = _expert_weights(source, f"{source.prefix}.{router.split('.')[0]}", shape)
        self._mix = source.kernels.experts((source.linears.prepared(x), source.linears.prepared(y)) for x, y in pairs)
        self._shared = DenseMlp(source, "mlp.shared_expert", shape.shared_size) if shape.shared_size else None
        if self._shared:
            rows = torch.cat([rows, source.tensor("mlp.shared_expert_gate.weight", 1, size)])
        self._router, self._sigmoid = source.kernels.wide_linear(rows), source.kernels.sigmoid

    def __call__(self, hidden: Tensor, adapted: Tensor | None) -> Tensor:
        shape, logits = self._shape, self._router(hidden.float())
        if shape.renormalises:
            best, chosen = logits[:, : shape.count].topk(shape.chosen)
            shares = best.softmax(1)
        else:
            shares, chosen = logits[:, : shape.count].softmax(1).topk(shape.chosen)
        mixed = self._mix(hidden, chosen, shares)
        return mixed.add_(self._shared(hidden, adapted) * self._sigmoid(logits[:, -1:])) if self._shared else mixed


def _expert_weights(source: LayerSource, block: str, shape: ExpertShape) -> Iterator[tuple[Matrix, Matrix]]:
    """Each one's gated matrix and its second, from any of the layouts that transformers has written."""
    weights, size, inner = source.weights, source.config.hidden_size, shape.size
    for first, second in (
        ("experts.gate_up_proj", "experts.down_proj"),
        ("input_linear.weight", "output_linear.weight"),
    ):
        if f"{block}.{first}" in weights:
            firsts = weights.matrices(f"{block}.{first}", shape.count, 2 * inner, size)
            yield from zip(firsts, weights.matrices(f"{block}.{second}", shape.count, size, inner), strict=True)
            return
    *gated, down = (
        ("w1", "w3", "w2") if f"{block}.experts.0.w1.weight" in weights else ("gate_proj", "up_proj", "down_proj")
    )
    for expert in (f"{block}.experts.{index}" for index in range(shape.count)):
        halves = [weights.stored_matrix(f"{expert}.{name}", inner, size) for name in gated]
        if not are_alike(halves):
            raise weights.refuse(f"the two halves of {expert} are quantised in different ways, which is not supported")
        yield joined(halves), weights.stored_matrix(f"{expert}.{down}", size, inner)
