"""The Triton kernels behind the common interface: their grids, block sizes and tables."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from batchrun.runtime.config import DeltaShape, Nonlinearities
from batchrun.runtime.kernels.delta import DeltaRule
from batchrun.runtime.kernels.merge import Merge
from batchrun.runtime.kernels.plain import USUAL, Attention, Experts, HeadNorms, Linear, Placement, PlainKernels, Weight
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.kernels.triton import attention, delta, pieces, rowwise, sampling
from batchrun.runtime.kernels.triton.stack import Stack, can_stack
from batchrun.runtime.scheduling.step import Step, in_waves
from batchrun.runtime.transfers import launching_on, upload

_COLUMNS = 1024
_LOGITS_BLOCK = 4096
_HEAD_BLOCK = 8
_PROGRAMS_PER_PROCESSOR = 4
_PREFILL_ROWS_PER_SEGMENT = 16
# What a graph's tables have room for. A step that needs more runs without the graph.
_PARTIALS_PER_ROW = 16
_SPARE_PARTIALS = 2048


class Card(NamedTuple):
    capability: int  # The major version: 8 is Ampere and Ada, and 9 is Hopper.
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.major, properties.multi_processor_count)


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def _tilings(card: Card, dim: int, dtype: torch.dtype) -> tuple[_Tiling, _Tiling]:
    """For wide and for narrow pieces. They fit in the registers, and outside Hopper in 99 KB of shared memory."""
    is_hopper, head_bytes = card.capability == 9, dim * dtype.itemsize
    narrow = _Tiling(pieces.NARROW, 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16, 4, 2)
    if dtype == torch.float32:
        return _Tiling(32, 16 if dim > 64 else 32, 4, 2), narrow
    if dim > 128:
        return _Tiling(128 if is_hopper else 64, 32, 8, 2), narrow
    return _Tiling(128, 64, 8, 3 if is_hopper else 2), narrow


class TritonKernels(PlainKernels):
    """Passes bare pointers: every tensor must be contiguous, and of the type that PlainKernels documents."""

    name = "triton"
    can_be_captured = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        card: Card,
        heads: tuple[int, int, int],
        nonlinearities: Nonlinearities = USUAL,
    ) -> None:
        """`heads` is the number of query heads, that of key-value heads, and their size."""
        super().__init__(device, dtype, nonlinearities)
        self._heads, self._kv_heads, self._dim = heads
        self._dim_block = max(next_power_of_2(self._dim), 16)
        self._tilings = _tilings(card, self._dim_block, dtype)
        self._enough_pieces = cdiv(_PROGRAMS_PER_PROCESSOR * card.processors, self._kv_heads)
        self.prefill_attention: Callable[[Step, int], Attention] | None = None
        self.prefill_delta_rule: Callable[[np.ndarray, DeltaShape], DeltaRule] | None = None

    def quantised_linear(self, weight: Quantised, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if not can_stack([weight]):
            return super().quantised_linear(weight, bias, is_gated)
        stack = Stack([weight], self.dtype)

        def multiply(inputs: Tensor) -> Tensor:
            with launching_on(self.device):  # A head's product is launched from outside the layers.
                return stack.multiply(inputs) if bias is None else stack.multiply(inputs).add_(bias)

        return self.gated_if(is_gated, multiply)

    def experts(self, weights: Iterable[tuple[Weight, Weight]]) -> Experts:
        pairs = list(weights)
        sides = [list(side) for side in zip(*pairs, strict=True)]
        if not all(map(can_stack, sides)):
            self.can_be_captured = False
            return super().experts(pairs)
        first, second = (Stack(side, self.dtype) for side in sides)
        numbers = torch.arange(len(pairs) + 1, device=self.device)

        def mix(inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            experts, order = chosen.flatten().sort(stable=True)
            routes = order, torch.searchsorted(experts, numbers, out_int32=True)
            results = second.multiply(self.gate(first.multiply(inputs, routes)), routes)
            return results.view(*chosen.shape, inputs.shape[1]).mul_(shares[..., None]).sum(1)

        return mix

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, (rows, size) = torch.empty_like(update), residual.shape
        rowwise.add_and_norm[rows,](
            residual, update, weight, output, epsilon, size, next_power_of_2(size), num_warps=4 if size <= 2048 else 8
        )
        return output

    def gate(self, gate_up: Tensor) -> Tensor:
        rows, size = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty((rows, size))
        rowwise.gate[rows, cdiv(size, _COLUMNS)](gate_up, output, size, _COLUMNS, self.nonlinearities.is_gelu)
        return output

    def rotate_and_store(self, qkv: Tensor, cache: Tensor, placement: Placement, norms: HeadNorms | None) -> Tensor:
        _, kv_heads, num_slots, dim = cache.shape
        rows, group = len(qkv), qkv.shape[1] // (dim * kv_heads) - 2
        queries = qkv.new_empty((rows, group * kv_heads, dim))
        weights = (norms.query, norms.key) if norms else (placement.cos, placement.cos)  # The latter are not read.
        rowwise.rotate_and_store[rows, kv_heads](
            *(qkv, queries, cache[0], cache[1], placement.slots, placement.cos, placement.sin, *weights, num_slots),
            norms.epsilon if norms else 0.0,
            *(kv_heads, group, next_power_of_2(group), dim // 2, next_power_of_2(dim // 2), norms is not None),
            num_warps=1,
        )
        return queries

    def convolve(self, table: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        kernel_size, size = weight.shape
        output = weight.new_empty((len(taps), size))
        rowwise.convolve[len(taps), cdiv(size, _COLUMNS)](table, taps, weight, output, kernel_size, size, _COLUMNS)
        return output

    def norm_and_gate(self, heads: Tensor, gates: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, (rows, count, dim) = torch.empty_like(gates), heads.shape
        rowwise.norm_and_gate[rows, cdiv(count, _HEAD_BLOCK)](
            heads, gates, weight, output, epsilon, count, _HEAD_BLOCK, dim, next_power_of_2(dim)
        )
        return output

    def plan_delta_rule(self, spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        if self.prefill_delta_rule and spans[-1, 1] > len(spans):
            return self.prefill_delta_rule(spans, shape)
        waves = [self.tables.upload(spans[wave, :4]) for wave in in_waves(spans)]
        columns = min(next_power_of_2(shape.value_dim), 32)

        def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
            output = mixed.new_empty((len(mixed), shape.value_heads, shape.value_dim))
            for wave in waves:
                delta.delta_rule[len(wave), shape.value_heads, cdiv(shape.value_dim, columns)](
                    *(mixed, log_decay.contiguous(), strength.contiguous(), states, output, wave, shape.key_dim**-0.5),
                    *(shape.key_heads, shape.value_heads, shape.key_dim, next_power_of_2(shape.key_dim)),
                    *(shape.value_dim, columns),
                    num_warps=2,
                )
            return output

        return run

    def sampling_weights(self, logits: Tensor, filters: np.ndarray) -> Tensor:
        output, (rows, size) = logits.new_empty(logits.shape, dtype=torch.float32), logits.shape
        block = min(next_power_of_2(size), _LOGITS_BLOCK)
        with launching_on(self.device):
            sampling.sampling_weights[rows,](
                *(logits.contiguous(), upload(filters, self.device, np.float32), output, size, block, block // 8 or 1),
                num_warps=8,
            )
        return output

    def random_bits(self, streams: np.ndarray, count: int) -> Tensor:
        output = torch.empty((len(streams), count), dtype=torch.int64, device=self.device)
        with launching_on(self.device):
            sampling.random_bits[len(streams), cdiv(count, _COLUMNS)](
                upload(streams, self.device), self.jump_table(count), output, count, _COLUMNS
            )
        return output

    def plan_attention(self, step: Step, window: int) -> Attention:
        rows, group, is_fixed = len(step.positions), self._heads // self._kv_heads, self.tables.is_fixed
        if self.prefill_attention and not is_fixed and rows >= _PREFILL_ROWS_PER_SEGMENT * len(step.segments):
            return self.prefill_attention(step, window)
        wide, narrow, partial_rows = pieces.cut(step.segments, group, self._tilings[0].queries, self._enough_pieces)
        positions, merge = self.tables.upload(step.positions, np.int32), self.plan_merge(partial_rows, rows)
        num_partials = _room(rows) if is_fixed else len(partial_rows)
        launches = [
            (
                self.tables.upload(table, np.int32, _room(rows)),
                tiling,
                max(rows * group // max(tiling.queries, group), self._enough_pieces) if is_fixed else len(table) - 1,
            )
            for table, tiling in zip((wide, narrow), self._tilings, strict=True)
            if is_fixed or len(table) > 1
        ]
        scale, cap = (math.log2(math.e) * each for each in (self._dim**-0.5, self.nonlinearities.score_cap))

        def attend(queries: Tensor, cache: Tensor) -> Tensor:
            outputs = queries.new_empty((num_partials, self._heads, self._dim))
            log_sums = queries.new_empty((num_partials, self._heads), dtype=torch.float32)
            for table, tiling, programs in launches:
                attention.attend_pieces[programs, self._kv_heads](
                    *(queries, cache[0], cache[1], positions, table, outputs, log_sums, cache.shape[2], window),
                    *(scale, cap, self._heads, group, self._dim, self._dim_block, tiling.queries, tiling.keys),
                    num_warps=tiling.warps,
                    num_stages=tiling.stages,
                )
            return merge(outputs, log_sums)

        return attend

    def plan_merge(self, rows: np.ndarray, num_rows: int) -> Merge:
        bounds = self.tables.upload(np.append(0, np.bincount(rows, minlength=num_rows).cumsum()), np.int32)
        order = self.tables.upload(rows.argsort(kind="stable"), np.int32, _room(num_rows))

        def merge(outputs: Tensor, log_sums: Tensor) -> Tensor:
            _, heads, dim = outputs.shape
            merged = outputs.new_empty((num_rows, heads, dim), dtype=self.dtype)
            attention.merge_partials[num_rows, cdiv(heads, _HEAD_BLOCK)](
                outputs, log_sums, bounds, order, merged, heads, _HEAD_BLOCK, dim, next_power_of_2(dim)
            )
            return merged

        return merge


def _room(rows: int) -> int:
    return _PARTIALS_PER_ROW * rows + _SPARE_PARTIALS
