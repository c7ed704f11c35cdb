"""Implements the interface of `PlainKernels` with the Triton kernels, and chooses their grids and block sizes.

A step is one forward pass, with a row for each token. A segment is a range of the KV cache, together with the rows that
attend to it. Attention is cut into pieces, each a range of queries against a range of keys (see pieces.py). A piece
gives a partial result for each of its rows, and those are then merged. "Wide" pieces have many queries, and "narrow"
ones have few.

"Tables" are the index tensors that describe a step. While `self.tables.is_fixed`, the step is being planned for a CUDA
graph, so table sizes and grids must not depend on its contents.
"""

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
from batchrun.runtime.kernels.plain import (
    DEFAULT_NONLINEARITIES,
    Attention,
    Experts,
    HeadNorms,
    Linear,
    Placement,
    PlainKernels,
    Weight,
)
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.kernels.triton import attention, delta, pieces, rowwise, sampling
from batchrun.runtime.kernels.triton.stack import Routes, Stack, can_stack
from batchrun.runtime.scheduling.step import SPAN_PARENT, SPAN_ROW_END, Step, in_waves
from batchrun.runtime.transfers import launching_on, upload

_HOPPER = 9  # The major compute capability of the H100 and H200.
_LOG2_E = math.log2(math.e)
# The numbers of columns, logits, heads and recurrent state columns that one Triton program handles at a time.
_COLUMN_BLOCK = 1024
_LOGITS_BLOCK = 4096
_HEAD_BLOCK = 8
_STATE_COLUMN_BLOCK = 32
_MIN_DIM_BLOCK = 16  # The smallest dimension that `tl.dot` accepts.
_PROGRAMS_PER_PROCESSOR = 4  # The number of programs per streaming multiprocessor that keeps a GPU busy.
_PREFILL_ROWS_PER_SEGMENT = 16  # A step counts as a prefill if it averages at least this many rows per segment.
_CUTOFFS_PER_PASS = 8  # This matches THRESHOLDS_PER_PASS in sampling.py.
# A CUDA graph reserves room for 16 partial attention results per row, plus 2048. A step that needs more runs without
# the graph.
_PARTIALS_PER_ROW = 16
_SPARE_PARTIALS = 2048


class Card(NamedTuple):
    """The properties of a GPU that determine grids and block sizes."""

    capability: int  # The major version: 8 is Ampere and Ada, and 9 is Hopper.
    processors: int  # The number of streaming multiprocessors.

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.major, properties.multi_processor_count)


class _Tiling(NamedTuple):
    """The attention kernel's block sizes. They must fit in registers and, except on Hopper, 99 KB of shared memory."""

    queries: int
    keys: int
    warps: int
    stages: int


def _wide_tiling(card: Card, dim: int, dtype: torch.dtype) -> _Tiling:
    """Return the tiling for pieces with many queries."""
    is_hopper = card.capability == _HOPPER
    if dtype == torch.float32:
        return _Tiling(queries=32, keys=16 if dim > 64 else 32, warps=4, stages=2)
    if dim > 128:
        return _Tiling(queries=128 if is_hopper else 64, keys=32, warps=8, stages=2)
    return _Tiling(queries=128, keys=64, warps=8, stages=3 if is_hopper else 2)


def _narrow_tiling(dim: int, dtype: torch.dtype) -> _Tiling:
    """Return the tiling for pieces with few queries, as in decoding."""
    head_bytes = dim * dtype.itemsize
    if head_bytes <= 256:
        keys = 64
    elif head_bytes <= 512:
        keys = 32
    else:
        keys = 16
    return _Tiling(queries=pieces.NARROW, keys=keys, warps=4, stages=2)


class _AttentionLaunch(NamedTuple):
    piece_table: Tensor
    tiling: _Tiling
    num_programs: int  # The number of programs per KV head.


def _max_partials(num_rows: int) -> int:
    """Return the number of partial results, and also of pieces, that a CUDA graph of `num_rows` rows has room for."""
    return _PARTIALS_PER_ROW * num_rows + _SPARE_PARTIALS


class TritonKernels(PlainKernels):
    """Runs the operations that `PlainKernels` describes in Triton. Dense matrix products still use PyTorch.

    It passes bare pointers, so every tensor must be contiguous, and of the type that `PlainKernels` documents.
    """

    name = "triton"
    can_be_captured = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        card: Card,
        heads: tuple[int, int, int],
        nonlinearities: Nonlinearities = DEFAULT_NONLINEARITIES,
    ) -> None:
        """Choose the block sizes for a model. `heads` is (number of query heads, number of KV heads, head size)."""
        super().__init__(device, dtype, nonlinearities)
        self._heads, self._kv_heads, self._dim = heads
        self._group = self._heads // self._kv_heads  # The number of query heads that share a KV head.
        self._dim_block = max(next_power_of_2(self._dim), _MIN_DIM_BLOCK)
        self._wide_tiling = _wide_tiling(card, self._dim_block, dtype)
        self._narrow_tiling = _narrow_tiling(self._dim_block, dtype)
        # Each piece runs once per KV head, so more KV heads need fewer pieces.
        self._pieces_to_fill_gpu = cdiv(_PROGRAMS_PER_PROCESSOR * card.processors, self._kv_heads)
        # selection.py sets these if flash attention or flash-linear-attention should handle prefill steps.
        self.prefill_attention: Callable[[Step, int], Attention] | None = None
        self.prefill_delta_rule: Callable[[np.ndarray, DeltaShape], DeltaRule] | None = None

    def quantised_linear(self, weight: Quantised, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if not can_stack([weight]):
            return super().quantised_linear(weight, bias, is_gated)
        stack = Stack([weight], self.dtype)

        def multiply(inputs: Tensor) -> Tensor:
            # The decoder selects the GPU only around its layers, and the output head calls this from outside them.
            with launching_on(self.device):
                outputs = stack.multiply(inputs)
                return outputs if bias is None else outputs.add_(bias)

        return self.gated_if(is_gated, multiply)

    def experts(self, weights: Iterable[tuple[Weight, Weight]]) -> Experts:
        expert_weights = list(weights)
        gate_up_weights = [gate_up for gate_up, _ in expert_weights]
        down_weights = [down for _, down in expert_weights]
        if not can_stack(gate_up_weights) or not can_stack(down_weights):
            self.can_be_captured = False  # The fallback's launches depend on which experts are chosen.
            return super().experts(expert_weights)
        gate_up = Stack(gate_up_weights, self.dtype)
        down = Stack(down_weights, self.dtype)
        # The extra number makes `searchsorted` below also find where the last expert's rows end.
        expert_numbers = torch.arange(len(expert_weights) + 1, device=self.device)

        def mix(inputs: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
            sorted_experts, order = chosen.flatten().sort(stable=True)
            routes = Routes(order, bounds=torch.searchsorted(sorted_experts, expert_numbers, out_int32=True))
            activations = self.gate(gate_up.multiply(inputs, routes))
            results = down.multiply(activations, routes).view(*chosen.shape, inputs.shape[1])
            return results.mul_(routing_weights[..., None]).sum(1)

        return mix

    def add_and_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        num_rows, size = residual.shape
        output = torch.empty_like(update)
        num_warps = 4 if size <= 2048 else 8
        rowwise.add_and_norm[num_rows,](
            residual, update, weight, output, epsilon, SIZE=size, BLOCK=next_power_of_2(size), num_warps=num_warps
        )
        return output

    def gate(self, gate_up: Tensor) -> Tensor:
        num_rows = len(gate_up)
        size = gate_up.shape[1] // 2
        output = gate_up.new_empty((num_rows, size))
        rowwise.gate[num_rows, cdiv(size, _COLUMN_BLOCK)](
            gate_up, output, SIZE=size, BLOCK=_COLUMN_BLOCK, IS_GELU=self.nonlinearities.is_gelu
        )
        return output

    def rotate_and_store(self, qkv: Tensor, cache: Tensor, placement: Placement, norms: HeadNorms | None) -> Tensor:
        _, kv_heads, num_slots, dim = cache.shape
        num_rows = len(qkv)
        # For each KV head, `qkv` holds `group` query heads, one key head and one value head.
        group = qkv.shape[1] // (dim * kv_heads) - 2
        queries = qkv.new_empty((num_rows, group * kv_heads, dim))
        dummy_pointer = placement.cos  # Without norms, the kernel still needs some pointer for their weights.
        rowwise.rotate_and_store[num_rows, kv_heads](
            qkv=qkv,
            queries=queries,
            keys=cache[0],
            values=cache[1],
            slots=placement.slots,
            all_cos=placement.cos,
            all_sin=placement.sin,
            query_norm=norms.query if norms else dummy_pointer,
            key_norm=norms.key if norms else dummy_pointer,
            num_slots=num_slots,
            epsilon=norms.epsilon if norms else 0.0,
            KV_HEADS=kv_heads,
            GROUP=group,
            GROUP_BLOCK=next_power_of_2(group),
            HALF=dim // 2,
            HALF_BLOCK=next_power_of_2(dim // 2),
            NORMED=norms is not None,
            num_warps=1,
        )
        return queries

    def plan_attention(self, step: Step, window: int) -> Attention:
        num_rows = len(step.positions)
        is_for_graph = self.tables.is_fixed
        is_prefill = num_rows >= _PREFILL_ROWS_PER_SEGMENT * len(step.segments)
        if self.prefill_attention and is_prefill and not is_for_graph:
            return self.prefill_attention(step, window)

        step_pieces = pieces.cut(step.segments, self._group, self._wide_tiling.queries, self._pieces_to_fill_gpu)
        positions = self.tables.upload(step.positions, np.int32)
        merge = self.plan_merge(step_pieces.partial_rows, num_rows)
        launches = self._attention_launches(step_pieces, num_rows)
        num_partials = _max_partials(num_rows) if is_for_graph else len(step_pieces.partial_rows)
        # The kernel's softmax uses exp2, so the scores and their cap are multiplied by log2(e).
        scale = _LOG2_E * self._dim**-0.5
        cap = _LOG2_E * self.nonlinearities.score_cap

        def attend(queries: Tensor, cache: Tensor) -> Tensor:
            outputs = queries.new_empty((num_partials, self._heads, self._dim))
            log_sums = queries.new_empty((num_partials, self._heads), dtype=torch.float32)
            for piece_table, tiling, num_programs in launches:
                attention.attend_pieces[num_programs, self._kv_heads](
                    queries=queries,
                    all_keys=cache[0],
                    all_values=cache[1],
                    positions=positions,
                    pieces=piece_table,
                    outputs=outputs,
                    log_sums=log_sums,
                    num_slots=cache.shape[2],
                    window=window,
                    SCALE=scale,
                    CAP=cap,
                    HEADS=self._heads,
                    GROUP=self._group,
                    DIM=self._dim,
                    DIM_BLOCK=self._dim_block,
                    QUERIES=tiling.queries,
                    KEYS=tiling.keys,
                    num_warps=tiling.warps,
                    num_stages=tiling.stages,
                )
            return merge(outputs, log_sums)

        return attend

    def _attention_launches(self, step_pieces: pieces.Pieces, num_rows: int) -> list[_AttentionLaunch]:
        """Upload the tables of the wide and of the narrow pieces, and return the launches that they need."""
        launches = []
        for table, tiling in ((step_pieces.wide, self._wide_tiling), (step_pieces.narrow, self._narrow_tiling)):
            if self.tables.is_fixed:
                # A CUDA graph always has both launches, and their grids must not depend on one step's pieces. Programs
                # loop over the pieces, so an estimate will do: one per tile of queries, but at most one per row. It is
                # raised if that would not fill the GPU.
                num_query_tiles = num_rows * self._group // max(tiling.queries, self._group)
                num_programs = max(num_query_tiles, self._pieces_to_fill_gpu)
            else:
                num_programs = len(table) - 1  # One per piece. The table's first row holds only the count.
            if num_programs > 0:
                piece_table = self.tables.upload(table, np.int32, room=_max_partials(num_rows))
                launches.append(_AttentionLaunch(piece_table, tiling, num_programs))
        return launches

    def plan_merge(self, rows: np.ndarray, num_rows: int) -> Merge:
        # The partial results of row r are `order[bounds[r] : bounds[r + 1]]`.
        partials_per_row = np.bincount(rows, minlength=num_rows)
        bounds = self.tables.upload(np.append(0, partials_per_row.cumsum()), np.int32)
        order = self.tables.upload(rows.argsort(kind="stable"), np.int32, room=_max_partials(num_rows))

        def merge(outputs: Tensor, log_sums: Tensor) -> Tensor:
            _, heads, dim = outputs.shape
            merged = outputs.new_empty((num_rows, heads, dim), dtype=self.dtype)
            attention.merge_partials[num_rows, cdiv(heads, _HEAD_BLOCK)](
                outputs=outputs,
                log_sums=log_sums,
                bounds=bounds,
                order=order,
                merged=merged,
                HEADS=heads,
                HEAD_BLOCK=_HEAD_BLOCK,
                DIM=dim,
                DIM_BLOCK=next_power_of_2(dim),
            )
            return merged

        return merge

    def convolve(self, table: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        kernel_size, channels = weight.shape
        output = weight.new_empty((len(taps), channels))
        rowwise.convolve[len(taps), cdiv(channels, _COLUMN_BLOCK)](
            table, taps, weight, output, KERNEL_SIZE=kernel_size, CHANNELS=channels, BLOCK=_COLUMN_BLOCK
        )
        return output

    def plan_delta_rule(self, spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        if self.prefill_delta_rule:
            num_rows = spans[-1, SPAN_ROW_END]
            if num_rows > len(spans):  # Some span has more than one token.
                return self.prefill_delta_rule(spans, shape)
        # A span is a run of tokens of one sequence, and may continue from a parent span. Each wave is one launch: first
        # the spans with no parent, then their children, and so on. So the last column, the parent, can be dropped.
        waves = [self.tables.upload(spans[wave, :SPAN_PARENT]) for wave in in_waves(spans)]
        value_block = min(next_power_of_2(shape.value_dim), _STATE_COLUMN_BLOCK)

        def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
            output = mixed.new_empty((len(mixed), shape.value_heads, shape.value_dim))
            for wave in waves:
                delta.delta_rule[len(wave), shape.value_heads, cdiv(shape.value_dim, value_block)](
                    mixed=mixed,
                    log_decay=log_decay.contiguous(),
                    strength=strength.contiguous(),
                    states=states,
                    output=output,
                    spans=wave,
                    SCALE=shape.key_dim**-0.5,
                    KEY_HEADS=shape.key_heads,
                    VALUE_HEADS=shape.value_heads,
                    KEY_DIM=shape.key_dim,
                    KEY_BLOCK=next_power_of_2(shape.key_dim),
                    VALUE_DIM=shape.value_dim,
                    VALUE_BLOCK=value_block,
                    num_warps=2,
                )
            return output

        return run

    def norm_and_gate(self, heads: Tensor, gates: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        num_rows, num_heads, dim = heads.shape
        output = torch.empty_like(gates)
        rowwise.norm_and_gate[num_rows, cdiv(num_heads, _HEAD_BLOCK)](
            heads=heads,
            gates=gates,
            weight=weight,
            output=output,
            epsilon=epsilon,
            HEADS=num_heads,
            HEAD_BLOCK=_HEAD_BLOCK,
            DIM=dim,
            DIM_BLOCK=next_power_of_2(dim),
        )
        return output

    def sampling_weights(self, logits: Tensor, filters: np.ndarray) -> Tensor:
        num_rows, vocab_size = logits.shape
        output = logits.new_empty(logits.shape, dtype=torch.float32)
        block = min(next_power_of_2(vocab_size), _LOGITS_BLOCK)
        with launching_on(self.device):
            sampling.sampling_weights[num_rows,](
                all_logits=logits.contiguous(),
                all_filters=upload(filters, self.device, np.float32),
                outputs=output,
                SIZE=vocab_size,
                BLOCK=block,
                # The top-k/top-p search tests 8 cut-offs per pass, so its block is an eighth the size.
                CANDIDATE_BLOCK=max(block // _CUTOFFS_PER_PASS, 1),
                num_warps=8,
            )
        return output

    def random_bits(self, streams: np.ndarray, count: int) -> Tensor:
        output = torch.empty((len(streams), count), dtype=torch.int64, device=self.device)
        with launching_on(self.device):
            sampling.random_bits[len(streams), cdiv(count, _COLUMN_BLOCK)](
                upload(streams, self.device), self.jump_table(count), output, COUNT=count, BLOCK=_COLUMN_BLOCK
            )
        return output
