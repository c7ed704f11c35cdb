"""The two kinds of MLP that a decoder layer can have: a dense one, and a mixture of experts.

Both are called with `hidden` [rows, hidden size], and with `adapted`, the indices of the rows that use a LoRA adapter.
"""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor

from batchrun.runtime.config import ExpertShape
from batchrun.runtime.kernels.plain import ExpertBiases, Experts
from batchrun.runtime.kernels.quantised import Quantised, are_alike, joined
from batchrun.runtime.models.projections import LayerSource, Project

Matrix = Tensor | Quantised
Mlp = Project

# The names that different checkpoints give to the block of experts, and to the router inside it.
_EXPERT_BLOCKS = ("block_sparse_moe", "mlp")
_ROUTER_NAMES = ("router.layer", "router", "gate")
# The names of the gate-and-up and the down matrices, in checkpoints that stack all experts in one tensor.
_STACKED_NAMES = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


class DenseMlp:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    def __init__(
        self,
        source: LayerSource,
        block: str,
        intermediate_size: int,
        *,
        fused_name: str = "gate_up_proj",
        down_name: str = "down_proj",
    ) -> None:
        hidden_size = source.config.hidden_size
        has_bias = source.config.mlp_bias
        if source.weights.layout_follows_tensors:  # The tensors, and not the config, decide each layer's size.
            intermediate_size = source.weights.outputs_of(f"{source.prefix}.{block}.gate_proj")
        if f"{source.prefix}.{block}.{fused_name}.weight" in source.weights:
            sizes = {fused_name: 2 * intermediate_size}
        else:
            sizes = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        self._gate_up = source.projection(block, hidden_size, sizes, has_bias=has_bias, is_gated=True)
        self._down = source.projection(block, intermediate_size, {down_name: hidden_size}, has_bias=has_bias)

    def __call__(self, hidden: Tensor, adapted: Tensor | None) -> Tensor:
        return self._down(self._gate_up(hidden, adapted), adapted)


class Mixture:
    """A mixture of experts. The router runs in fp32, because a rounding error there can select a different expert."""

    def __init__(self, source: LayerSource, shape: ExpertShape) -> None:
        self._shape = shape
        self._sigmoid = source.kernels.sigmoid
        hidden_size = source.config.hidden_size
        block, router_name = _find_router(source)
        router = source.tensor(f"{block}.{router_name}.weight", shape.count, hidden_size)

        self._mix = mixing(source, expert_matrices(source, f"{source.prefix}.{block}", shape))

        self._shared_expert = None
        if shape.shared_size:
            self._shared_expert = DenseMlp(source, "mlp.shared_expert", shape.shared_size)
            # Append the shared expert's gate to the router, so that one matrix product computes both.
            router = torch.cat([router, source.tensor("mlp.shared_expert_gate.weight", 1, hidden_size)])
        self._router = source.kernels.wide_linear(router)

    def __call__(self, hidden: Tensor, adapted: Tensor | None) -> Tensor:
        shape = self._shape
        logits = self._router(hidden.float())
        expert_logits = logits[:, : shape.count]
        # `shape.chosen` is the number of experts that each token uses.
        if shape.renormalises:
            top_logits, expert_ids = expert_logits.topk(shape.chosen)
            routing_weights = top_logits.softmax(1)
        else:
            routing_weights, expert_ids = expert_logits.softmax(1).topk(shape.chosen)
        mixed = self._mix(hidden, expert_ids, routing_weights)
        if self._shared_expert:
            shared_output = self._shared_expert(hidden, adapted)
            shared_gate = self._sigmoid(logits[:, -1:])
            mixed.add_(shared_output * shared_gate)
        return mixed


def mixing(
    source: LayerSource, matrices: Iterable[tuple[Matrix, Matrix]], biases: ExpertBiases | None = None
) -> Experts:
    """Return the function that runs a layer's chosen experts, given each one's gate-and-up and down matrices."""
    prepare = source.linears.prepared  # It moves a matrix to the device, and quantises it if required.
    return source.kernels.experts(((prepare(gate_up), prepare(down)) for gate_up, down in matrices), biases)


def _find_router(source: LayerSource) -> tuple[str, str]:
    """Return the names of the block of experts and of its router, or the usual ones if the router is missing."""
    for block, name in product(_EXPERT_BLOCKS, _ROUTER_NAMES):
        if f"{source.prefix}.{block}.{name}.weight" in source.weights:
            return block, name
    return "mlp", "gate"


def expert_matrices(source: LayerSource, block: str, shape: ExpertShape) -> Iterator[tuple[Matrix, Matrix]]:
    """Yield each expert's gate-and-up matrix and its down matrix, from any layout that transformers has written."""
    weights = source.weights
    hidden_size = source.config.hidden_size
    for gate_up_name, down_name in _STACKED_NAMES:
        if f"{block}.{gate_up_name}" in weights:
            gate_ups = weights.matrices(f"{block}.{gate_up_name}", shape.count, 2 * shape.size, hidden_size)
            downs = weights.matrices(f"{block}.{down_name}", shape.count, hidden_size, shape.size)
            yield from zip(gate_ups, downs, strict=True)
            return

    has_mixtral_names = f"{block}.experts.0.w1.weight" in weights
    gate, up, down = ("w1", "w3", "w2") if has_mixtral_names else ("gate_proj", "up_proj", "down_proj")
    for index in range(shape.count):
        expert = f"{block}.experts.{index}"
        halves = [weights.stored_matrix(f"{expert}.{name}", shape.size, hidden_size) for name in (gate, up)]
        if not are_alike(halves):
            raise weights.refuse(f"the two halves of {expert} are quantised in different ways, which is not supported")
        yield joined(halves), weights.stored_matrix(f"{expert}.{down}", hidden_size, shape.size)
