"""Every operation in plain PyTorch: the definition, the fallback, and the twin that faster kernels must match."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.config import DeltaShape, Nonlinearities
from batchrun.runtime.kernels.delta import DeltaRule, plan_chunked
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.filters import filtered_weights
from batchrun.runtime.kernels.merge import Merge, merge_partials
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.kernels.streams import jumps, next_bits
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import Tables, upload

Linear = Callable[[Tensor], Tensor]
# (queries [rows, heads, dim], one layer's cache [2, kv_heads, slots, dim]) -> [rows, heads, dim]
Attention = Callable[[Tensor, Tensor], Tensor]
# (inputs [rows, size], each row's experts [rows, chosen], their fp32 shares) -> [rows, size]
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
Weight = Tensor | Quantised | DynamicInt8

USUAL = Nonlinearities()
NO_WINDOW = 1 << 30
_PIECE_ROWS = 128
_PIECE_KEYS = 1024
_KEY_PADDING = 32
_BATCH_KEYS = 1 << 14


@dataclass(frozen=True)
class Placement:
    """Where a step's rows go: their slots [rows], and the cosines and sines [rows, dim / 2] of their positions."""

    slots: Tensor
    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class HeadNorms:
    """Weights [dim] of the norm that some families apply to each query and key head."""

    query: Tensor
    key: Tensor
    epsilon: float


class PlainKernels:
    """Products and the cache are in `dtype`. The residual stream, norm weights and softmax are in fp32."""

    name = "plain"
    can_be_captured = False  # Whether the launches of a step depend only on the shapes of its tables.

    def __init__(self, device: torch.device, dtype: torch.dtype, nonlinearities: Nonlinearities = USUAL) -> None:
        self.device, self.dtype, self.nonlinearities = device, dtype, nonlinearities
        self.tables = Tables(device)
        self.failed: list[str] = []  # Fast operations that failed their start-up check.
        self._jump_tables: dict[int, Tensor] = {}

    def twin(self) -> "PlainKernels":
        return PlainKernels(self.device, self.dtype, self.nonlinearities)

    def product(self, weight: Weight, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if isinstance(weight, Tensor):
            return self.linear(weight, bias, is_gated)
        if isinstance(weight, DynamicInt8):
            return self.dynamic_int8_linear(weight, bias, is_gated)
        multiply, columns = self.quantised_linear(replace(weight, columns=None), bias, is_gated), weight.columns
        return multiply if columns is None else lambda inputs: multiply(inputs.index_select(1, columns))

    def linear(self, weight: Tensor, bias: Tensor | None, is_gated: bool = False) -> Linear:
        """`weight` may be of a narrower type than `dtype`. A gated product is followed by `gate`."""
        return self.gated_if(is_gated, partial(F.linear, weight=weight.to(self.dtype), bias=bias))

    def wide_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """In fp32, whatever `dtype` is."""
        return partial(F.linear, weight=weight.float(), bias=bias)

    def quantised_linear(self, weight: Quantised, bias: Tensor | None, is_gated: bool = False) -> Linear:
        def multiply(inputs: Tensor) -> Tensor:
            if not weight.is_by_output:
                return F.linear(inputs, weight.float().to(self.dtype), bias)
            outputs = F.linear(inputs, weight.values().to(self.dtype)).mul_(weight.scales[:, 0])
            return outputs if bias is None else outputs.add_(bias)

        return self.gated_if(is_gated, multiply)

    def dynamic_int8_linear(self, weight: DynamicInt8, bias: Tensor | None, is_gated: bool = False) -> Linear:
        offset = 0 if bias is None else bias
        return self.gated_if(is_gated, lambda inputs: (weight.multiply(inputs) + offset).to(self.dtype))

    def experts(self, weights: Iterable[tuple[Weight, Weight]]) -> Experts:
        """Each has a gated product, and a second that follows it."""
        return in_turn([(self.product(first, None, True), self.product(second, None)) for first, second in weights])

    def gated_if(self, is_gated: bool, product: Linear) -> Linear:
        return (lambda inputs: self.gate(product(inputs))) if is_gated else product

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the RMS norm of the sum."""
        residual += update
        return F.rms_norm(residual, weight.shape, weight, epsilon).to(self.dtype)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return (F.gelu(gate, approximate="tanh") if self.nonlinearities.is_gelu else F.silu(gate)) * up

    def sigmoid(self, values: Tensor) -> Tensor:
        return values.sigmoid()

    def softplus(self, values: Tensor) -> Tensor:
        return F.softplus(values)

    def rotate_and_store(self, qkv: Tensor, cache: Tensor, placement: Placement, norms: HeadNorms | None) -> Tensor:
        """Applies RoPE, writes keys and values to the layer's cache, and returns the queries [rows, heads, dim]."""
        _, kv_heads, _, dim = cache.shape
        heads = qkv.view(len(qkv), -1, dim)
        queries, keys = heads[:, : -2 * kv_heads].float(), heads[:, -2 * kv_heads : -kv_heads].float()
        if norms is not None:
            queries = F.rms_norm(queries, (dim,), norms.query, norms.epsilon)
            keys = F.rms_norm(keys, (dim,), norms.key, norms.epsilon)
        cache[0, :, placement.slots] = self._rotate(keys, placement).transpose(0, 1)
        cache[1, :, placement.slots] = heads[:, -kv_heads:].transpose(0, 1)
        return self._rotate(queries, placement)

    def _rotate(self, heads: Tensor, placement: Placement) -> Tensor:
        first, second = heads.chunk(2, -1)
        cos, sin = placement.cos[:, None], placement.sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(self.dtype)

    def convolve(self, table: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        """SiLU of each channel's convolution [kernel, channels] over the table's rows `taps`, in fp32."""
        total = table[taps[:, 0]] * weight[0]
        for tap in range(1, len(weight)):
            total.addcmul_(table[taps[:, tap]], weight[tap])
        return F.silu(total, inplace=True)

    def plan_delta_rule(self, spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        return plan_chunked(spans, shape, self.device)

    def norm_and_gate(self, heads: Tensor, gates: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """The RMS norm of each of the fp32 heads [rows, heads, dim], times the SiLU of gates [rows, heads * dim]."""
        return (F.rms_norm(heads, weight.shape, weight, epsilon).flatten(1) * F.silu(gates.float())).to(self.dtype)

    def sampling_weights(self, logits: Tensor, filters: np.ndarray) -> Tensor:
        return filtered_weights(logits, filters)

    def random_bits(self, streams: np.ndarray, count: int) -> Tensor:
        """[streams, count]: the top 52 bits of each one's next numbers."""
        return next_bits(upload(streams, self.device), self.jump_table(count))

    def jump_table(self, count: int) -> Tensor:
        if count not in self._jump_tables:
            self._jump_tables[count] = upload(jumps(count), self.device)
        return self._jump_tables[count]

    def plan_attention(self, step: Step, window: int) -> Attention:
        """Plans once for all layers. A row sees the keys of its segments that lie less than `window` before it."""
        batches, rows = _batch_pieces(step, window, self.device)
        merge = PlainKernels.plan_merge(self, rows, len(step.positions))

        def attend(queries: Tensor, cache: Tensor) -> Tensor:
            cap = self.nonlinearities.score_cap
            outputs, log_sums = zip(*(batch.attend(queries, cache, cap) for batch in batches), strict=True)
            return merge(torch.cat(outputs), torch.cat(log_sums))

        return attend

    def plan_merge(self, rows: np.ndarray, num_rows: int) -> Merge:
        """`rows` says which row each partial result belongs to."""
        owners = upload(rows, self.device)
        return lambda outputs, log_sums: merge_partials(outputs, log_sums, owners, num_rows).to(self.dtype)


def in_turn(products: list[tuple[Linear, Linear]]) -> Experts:
    def mix(inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        results = inputs.new_empty((*chosen.shape, inputs.shape[1]))
        for expert in chosen.unique().tolist():
            (first, second), (rows, places) = products[expert], torch.where(chosen == expert)
            results[rows, places] = second(first(inputs[rows]))
        return (results * shares[..., None]).sum(1).to(inputs.dtype)

    return mix


@dataclass(frozen=True)
class _Pieces:
    """Rectangles of one shape, cut from segments: rows [pieces, r], slots [pieces, k] and hidden [pieces, r, k]."""

    rows: Tensor
    slots: Tensor
    hidden: Tensor | None

    def attend(self, queries: Tensor, cache: Tensor, cap: float) -> tuple[Tensor, Tensor]:
        _, kv_heads, _, dim = cache.shape
        pieces, rows = self.rows.shape
        keys, values = cache.index_select(2, self.slots.flatten()).view(2, kv_heads, pieces, -1, dim).float()
        grouped = queries[self.rows].view(pieces, rows, kv_heads, -1, dim).permute(2, 0, 1, 3, 4)
        scores = ((grouped.float() * dim**-0.5).flatten(2, 3) @ keys.mT).unflatten(2, (rows, -1))
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        if self.hidden is not None:
            scores.masked_fill_(self.hidden[:, :, None], -1e30)  # Finite, so a row that sees nothing gives no NaN.
        peaks = scores.amax(-1, keepdim=True)
        totals = scores.sub_(peaks).clamp_(min=-80).exp_().sum(-1, keepdim=True)  # The clamp avoids slow denormals.
        outputs = (scores.flatten(2, 3) @ values).unflatten(2, (rows, -1)) / totals
        log_sums = peaks + totals.log()
        return (
            outputs.permute(1, 2, 0, 3, 4).reshape(pieces * rows, -1, dim),
            log_sums.permute(1, 2, 0, 3, 4).reshape(pieces * rows, -1),
        )


def _batch_pieces(step: Step, window: int, device: torch.device) -> tuple[list[_Pieces], np.ndarray]:
    """Cuts the segments into pieces of bounded size, and groups those of one shape so that they share calls."""
    by_shape: dict[tuple[int, int], list[tuple[int, int, int, int]]] = defaultdict(list)
    listed_positions = step.positions.tolist()
    for segment in step.each_segment():
        for row in range(segment.row_start, segment.row_end, _PIECE_ROWS):
            positions = listed_positions[row : min(row + _PIECE_ROWS, segment.row_end)]
            first = max(min(positions) - window + 1 - segment.position, 0)
            end = min(max(positions) + 1 - segment.position, segment.length)
            for key in range(first, end, _PIECE_KEYS):
                length = min(_PIECE_KEYS, end - key)
                shape = len(positions), length + -length % _KEY_PADDING
                by_shape[shape].append((row, segment.slot + key, segment.position + key, length))

    all_positions = torch.tensor(step.positions)
    batches, all_rows = [], []
    for (num_rows, num_keys), pieces in by_shape.items():
        most = max(_BATCH_KEYS // (num_keys * (1 + num_rows // 8)), 1)
        for batch in torch.tensor(pieces).split(most):
            first_row, slot, position, lengths = batch.T[..., None]
            rows, keys = first_row + torch.arange(num_rows), torch.arange(num_keys)
            distances = all_positions[rows][:, :, None] - (position + keys)[:, None]
            hidden = (distances < 0) | (distances >= window) | (keys >= lengths)[:, None]
            slots = slot + keys.minimum(lengths - 1)  # Padding repeats a real key: an unwritten slot may hold NaN.
            mask = upload(hidden, device, bool) if hidden.any() else None
            batches.append(_Pieces(upload(rows, device), upload(slots, device), mask))
            all_rows.append(rows.flatten())
    return batches, torch.cat(all_rows).numpy()
