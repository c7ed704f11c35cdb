"""Every model operation in plain PyTorch. This is the reference that faster kernels must match, and their fallback.

Models call only the methods of `PlainKernels`, and do not know whether a faster subclass is running them. Methods that
take weight matrices are called once, at load time, and return a function. Methods named `plan_...` are called once per
step, and return a function that every layer calls.

A step is one forward pass, with a row for each token. A slot is one token's place in the KV cache. A "product" is a
linear layer: a matrix multiplication with an optional bias.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.config import CLAMPED_GATE_LIMIT, CLAMPED_GATE_SLOPE, DeltaShape, Heads, Nonlinearities
from batchrun.runtime.kernels.delta import DeltaRule, plan_chunked
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.filters import filtered_weights
from batchrun.runtime.kernels.greedy import Masks, best_tokens
from batchrun.runtime.kernels.merge import Merge, merge_partials
from batchrun.runtime.kernels.plain_attention import batch_pieces
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.kernels.streams import jumps, next_bits
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import Tables, upload

# [rows, inputs] -> [rows, outputs]
Linear = Callable[[Tensor], Tensor]
# (inputs [rows, size], each row's experts [rows, chosen], their fp32 routing weights [rows, chosen]) -> [rows, size]
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
# A matrix [outputs, inputs], however it is stored.
Weight = Tensor | Quantised | DynamicInt8

# The defaults, which most models use: a SiLU gate, and no cap on attention scores.
DEFAULT_NONLINEARITIES = Nonlinearities()
NO_WINDOW = 1 << 30  # A sliding window that is longer than any sequence.


class Attention(Protocol):
    def __call__(self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Map queries [rows, heads, dim] to outputs, given one layer's KV cache [2, kv_heads, slots, dim].

        `sinks` [heads] are fp32 scores that join each softmax, as if of a key whose value is zero.
        """


class ExpertBiases(NamedTuple):
    """The biases [experts, outputs] of the experts' two products."""

    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Placement:
    """Each row's KV cache slot [rows], and the RoPE cosines and sines [rows, dim / 2] for its position."""

    slots: Tensor
    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class HeadNorms:
    """The weights [dim] of the RMS norm that some model families apply to each query and key head."""

    query: Tensor
    key: Tensor
    epsilon: float


@dataclass(frozen=True)
class LayerNorm:
    """The fp32 weight and bias [size] of an encoder's layer norm."""

    weight: Tensor
    bias: Tensor
    epsilon: float


class PlainKernels:
    """The operations of a step on one device.

    Products and the KV cache are in `dtype`. The residual stream, norm weights and softmax are in fp32.
    """

    name = "plain"
    # Whether a CUDA graph can replay a step. For that, the kernel launches must depend only on the shapes of the step's
    # index tensors, and not on their contents.
    can_be_captured = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, nonlinearities: Nonlinearities = DEFAULT_NONLINEARITIES
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.nonlinearities = nonlinearities
        self.tables = Tables(device)  # Uploads index tensors, into a CUDA graph's static buffers when one is in use.
        self.failed: list[str] = []  # The fast operations that failed their start-up check.
        self.notices: list[str] = []  # What the user has yet to be told.
        self._jump_tables: dict[int, Tensor] = {}

    @property
    def keeps_same_bits(self) -> bool:
        """Whether a row's result is the same, bit for bit, whatever else is in its step."""
        return False

    def twin(self) -> "PlainKernels":
        """Return a plain counterpart with the same device and settings, as a reference or a fallback."""
        return PlainKernels(self.device, self.dtype, self.nonlinearities)

    def fall_back(self, operation: str, fault: str) -> None:
        """Replace an operation with the plain one from now on, with a notice, and note that in `name`."""
        plain = self.twin()
        short_name = operation.removeprefix("plan_")
        own_name, _, _ = self.name.partition("+")
        self.notices.append(f"using the plain {short_name} kernel, which is slower than {own_name}'s: {fault}")
        setattr(self, operation, getattr(plain, operation))
        self.failed.append(operation)
        self.name += f"+plain_{short_name}"
        if operation.startswith("plan_") or operation == "experts":
            # The plain versions launch different kernels depending on the batch, so a CUDA graph cannot replay them.
            self.can_be_captured = False
            self.plan_merge = plain.plan_merge  # type: ignore[method-assign]

    def give_notices(self, notify: Callable[[str], None]) -> None:
        """Pass on each new notice, once however many layers gave rise to it."""
        for notice in dict.fromkeys(self.notices):
            notify(notice)
        self.notices.clear()

    # Matrix products. With `is_gated`, the weight is the gate projection stacked on the up projection, and the returned
    # function also applies `gate`, which halves the number of outputs.

    def product(self, weight: Weight, bias: Tensor | None, is_gated: bool = False) -> Linear:
        """Return the linear layer for a dense, quantised or dynamic int8 weight."""
        if isinstance(weight, Tensor):
            return self.linear(weight, bias, is_gated)
        if isinstance(weight, DynamicInt8):
            return self.dynamic_int8_linear(weight, bias, is_gated)
        # If the weight's columns are permuted, permute the inputs to match, so that the kernel can ignore the order.
        columns = weight.columns
        multiply = self.quantised_linear(replace(weight, columns=None), bias, is_gated)
        if columns is None:
            return multiply
        return lambda inputs: multiply(inputs.index_select(1, columns))

    def linear(self, weight: Tensor, bias: Tensor | None, is_gated: bool = False) -> Linear:
        """Return the product with a dense weight, which may be of a narrower type than `dtype`."""
        return self.gated_if(is_gated, partial(F.linear, weight=weight.to(self.dtype), bias=bias))

    def gelu_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Return the product with a dense weight, followed by the exact GELU."""
        product = self.linear(weight, bias)
        return lambda inputs: F.gelu(product(inputs))

    def wide_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Return a full-precision product, whose inputs and outputs are fp32 whatever `dtype` is."""
        return partial(F.linear, weight=weight.float(), bias=bias)

    def quantised_linear(self, weight: Quantised, bias: Tensor | None, is_gated: bool = False) -> Linear:
        """Return the product with a quantised weight, which is dequantised on every call and not kept."""

        def multiply(inputs: Tensor) -> Tensor:
            if not weight.has_per_output_scale:
                return F.linear(inputs, weight.float().to(self.dtype), bias)
            # Each output has a single scale, so the outputs can be scaled instead of the weights.
            outputs = F.linear(inputs, weight.values().to(self.dtype)).mul_(weight.scales[:, 0])
            return outputs if bias is None else outputs.add_(bias)

        return self.gated_if(is_gated, multiply)

    def dynamic_int8_linear(self, weight: DynamicInt8, bias: Tensor | None, is_gated: bool = False) -> Linear:
        """Return a product that also rounds its inputs to 8 bits."""
        offset = 0 if bias is None else bias

        def multiply(inputs: Tensor) -> Tensor:
            return (weight.multiply(inputs) + offset).to(self.dtype)

        return self.gated_if(is_gated, multiply)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], biases: ExpertBiases | None = None) -> Experts:
        """Return a mixture-of-experts layer, given each expert's stacked gate and up weight and its down weight."""
        products = []
        for expert, (gate_up, down) in enumerate(weights):
            gate_up_product = self.product(gate_up, biases.gate_up[expert] if biases else None, is_gated=True)
            down_product = self.product(down, biases.down[expert] if biases else None)
            products.append((gate_up_product, down_product))
        return mix_one_expert_at_a_time(products)

    def gated_if(self, is_gated: bool, product: Linear) -> Linear:
        """Return the product, followed by `gate` if it is gated."""
        if not is_gated:
            return product
        return lambda inputs: self.gate(product(inputs))

    # Row-wise operations.

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `residual` [rows, size] in place, and return the RMS norm of the sum."""
        residual += update
        return F.rms_norm(residual, weight.shape, weight, epsilon).to(self.dtype)

    def norm(self, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Return the RMS norm of each run of `len(weight)` adjacent values, in the shape of `values`."""
        runs = values.reshape(-1, len(weight)).contiguous()
        zeros = torch.zeros_like(runs, dtype=torch.float32)  # The fast kernels offer only a fused add-and-norm.
        return self.add_and_norm(zeros, runs, weight, epsilon).view(values.shape)

    def add_and_layer_norm(self, residual: Tensor, update: Tensor, norm: LayerNorm) -> Tensor:
        """Replace `residual` [rows, size] by the layer norm of its sum with `update`, and return that in `dtype`."""
        residual += update
        residual.copy_(F.layer_norm(residual, norm.weight.shape, norm.weight, norm.bias, norm.epsilon))
        return residual.to(self.dtype)

    def gate(self, gate_up: Tensor) -> Tensor:
        """Return the activation of the first half of each row [rows, 2 * size], times its second half."""
        gate, up = gate_up.chunk(2, -1)
        if self.nonlinearities.is_gelu:
            return F.gelu(gate, approximate="tanh") * up
        if self.nonlinearities.is_clamped:
            gate = gate.float().clamp(max=CLAMPED_GATE_LIMIT)
            up = up.float().clamp(-CLAMPED_GATE_LIMIT, CLAMPED_GATE_LIMIT)
            return (gate * (CLAMPED_GATE_SLOPE * gate).sigmoid() * (up + 1)).to(gate_up.dtype)
        return F.silu(gate) * up

    def sigmoid(self, values: Tensor) -> Tensor:
        return values.sigmoid()

    def softplus(self, values: Tensor) -> Tensor:
        return F.softplus(values)

    # Attention layers.

    def rotate_and_store(self, qkv: Tensor, cache: Tensor, placement: Placement, norms: HeadNorms | None) -> Tensor:
        """Apply RoPE, write keys and values to the layer's KV cache, and return the queries [rows, heads, dim].

        A row of `qkv` holds the query heads, then the key heads, then the value heads.
        """
        _, kv_heads, _, dim = cache.shape
        heads = qkv.view(len(qkv), -1, dim)
        keys = heads[:, -2 * kv_heads : -kv_heads].float()
        values = heads[:, -kv_heads:]
        if norms is not None:
            keys = F.rms_norm(keys, (dim,), norms.key, norms.epsilon)
        cache[0, :, placement.slots] = self._rotate(keys, placement).transpose(0, 1)
        cache[1, :, placement.slots] = values.transpose(0, 1)
        return self.rotate_queries(heads[:, : -2 * kv_heads], placement, norms)

    def rotate_queries(self, queries: Tensor, placement: Placement, norms: HeadNorms | None) -> Tensor:
        """Apply RoPE to queries [rows, heads, dim] alone, as in a layer that reads another layer's cache."""
        queries = queries.float()
        if norms is not None:
            queries = F.rms_norm(queries, norms.query.shape, norms.query, norms.epsilon)
        return self._rotate(queries, placement)

    def _rotate(self, heads: Tensor, placement: Placement) -> Tensor:
        first, second = heads.chunk(2, -1)
        cos = placement.cos[:, None]
        sin = placement.sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(self.dtype)

    def plan_attention(self, step: Step, window: int, heads: Heads | None = None) -> Attention:
        """Plan one step's attention, for all layers with this sliding window.

        A row attends to the keys of its own sequence that are fewer than `window` positions back, its own included.
        `heads` is needed only if these layers' heads differ from those that the kernels were chosen for.
        """
        batches, rows = batch_pieces(step, window, self.device)
        # Naming the class bypasses any subclass's faster merge, so that this stays plain PyTorch throughout.
        merge = PlainKernels.plan_merge(self, rows, len(step.positions))

        def attend(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
            partials = [batch.attend(queries, cache, self.nonlinearities.score_cap) for batch in batches]
            outputs, log_sums = zip(*partials, strict=True)
            return merge(torch.cat(outputs), torch.cat(log_sums), sinks)

        return attend

    def plan_merge(self, rows: np.ndarray, num_rows: int) -> Merge:
        """Plan how to combine attention results over separate sets of keys. `rows` gives the row of each result."""
        device_rows = upload(rows, self.device)

        def merge(outputs: Tensor, log_sums: Tensor, sinks: Tensor | None) -> Tensor:
            return merge_partials(outputs, log_sums, device_rows, num_rows, sinks).to(self.dtype)

        return merge

    # Recurrent layers. See delta.py.

    def convolve(self, table: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        """Return the SiLU [rows, channels] of each channel's convolution, in fp32.

        `table` [any, channels] holds the current and earlier inputs, and `weight` is [kernel_size, channels]. Output
        row r is the SiLU of the sum over k of `table[taps[r, k]] * weight[k]`.
        """
        total = table[taps[:, 0]] * weight[0]
        for tap in range(1, len(weight)):
            total.addcmul_(table[taps[:, tap]], weight[tap])
        return F.silu(total, inplace=True)

    def plan_delta_rule(self, spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        """Plan one step's gated delta rule, for all layers. Each span is a run of tokens of one sequence."""
        return plan_chunked(spans, shape, self.device)

    def norm_and_gate(self, heads: Tensor, gates: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Return the RMS norm of each fp32 head [rows, heads, dim], times the SiLU of the gates [rows, heads * dim]."""
        normed = F.rms_norm(heads, weight.shape, weight, epsilon).flatten(1)
        return (normed * F.silu(gates.float())).to(self.dtype)

    # Sampling. See filters.py and streams.py.

    def best_tokens(self, logits: Tensor, masks: Masks | None = None) -> tuple[Tensor, Tensor]:
        """Return the maximum of each row of `logits` [rows, vocabulary], and its best token that `masks` allows."""
        return best_tokens(logits, masks)

    def sampling_weights(self, logits: Tensor, filters: np.ndarray) -> Tensor:
        """Return unnormalised fp32 probabilities [rows, vocabulary], with zeros for filtered tokens."""
        return filtered_weights(logits, filters)

    def random_bits(self, streams: np.ndarray, count: int) -> Tensor:
        """Return the next `count` numbers [streams, count] of each random stream, cut to their top 52 bits."""
        return next_bits(upload(streams, self.device), self.jump_table(count))

    def jump_table(self, count: int) -> Tensor:
        """Return the factors that advance a random stream by 1 to `count` draws, cached on the device."""
        if count not in self._jump_tables:
            self._jump_tables[count] = upload(jumps(count), self.device)
        return self._jump_tables[count]


def mix_one_expert_at_a_time(products: list[tuple[Linear, Linear]]) -> Experts:
    """Return a mixture that runs each expert's two products on the rows that chose it."""

    def mix(inputs: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
        results = inputs.new_empty((*chosen.shape, inputs.shape[1]))
        for expert in chosen.unique().tolist():
            gate_up, down = products[expert]
            rows, ranks = torch.where(chosen == expert)
            results[rows, ranks] = down(gate_up(inputs[rows]))
        return (results * routing_weights[..., None]).sum(1).to(inputs.dtype)

    return mix
