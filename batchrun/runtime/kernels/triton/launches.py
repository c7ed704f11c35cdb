"""Implements the interface of `PlainKernels` with the Triton kernels, and chooses their grids and block sizes.

A step is one forward pass, with a row for each token. A segment is a range of the KV cache, together with the rows that
attend to it. attention_plan.py launches attention, and ways.py chooses how matrices are multiplied.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from batchrun.runtime.config import DeltaShape, Heads, Nonlinearities
from batchrun.runtime.kernels.delta import DeltaRule
from batchrun.runtime.kernels.merge import Merge
from batchrun.runtime.kernels.plain import (
    DEFAULT_NONLINEARITIES,
    Attention,
    ExpertBiases,
    Experts,
    HeadNorms,
    Linear,
    Placement,
    PlainKernels,
    Weight,
)
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.kernels.triton import delta, rowwise, sampling
from batchrun.runtime.kernels.triton.attention_plan import AttentionPlanner, Merging
from batchrun.runtime.kernels.triton.card import Card
from batchrun.runtime.kernels.triton.stack import Routes, can_stack
from batchrun.runtime.kernels.triton.ways import Ways, WrongProduct
from batchrun.runtime.scheduling.step import SPAN_PARENT, Step, in_waves, split_off_lone_tokens
from batchrun.runtime.transfers import launching_on, upload

# The numbers of columns, logits, heads and recurrent state columns that one Triton program handles at a time.
_COLUMN_BLOCK = 1024
_LOGITS_BLOCK = 4096
_HEAD_BLOCK = 8
_STATE_COLUMN_BLOCK = 32
_PREFILL_ROWS_PER_SEGMENT = 16  # A step counts as a prefill if it averages at least this many rows per segment.
_CUTOFFS_PER_PASS = 8  # This matches THRESHOLDS_PER_PASS in sampling.py.
_EXPERTS_IN_TURN = (
    "the experts run one after another and without CUDA graphs, which is several times slower, because {}; "
    "--engine vllm may be faster"
)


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
        self._card = card
        self._heads = Heads(*heads)
        self._planners: dict[Heads, AttentionPlanner] = {}
        self.ways = Ways(device, dtype, card.has_fp8)
        # selection.py sets these if flash attention or flash-linear-attention should handle prefill steps.
        self.prefill_attention: Callable[[Step, int], Attention] | None = None
        self.prefill_delta_rule: Callable[[np.ndarray, DeltaShape], DeltaRule] | None = None

    def quantised_linear(self, weight: Quantised, bias: Tensor | None, is_gated: bool = False) -> Linear:
        if not can_stack([weight]):
            return super().quantised_linear(weight, bias, is_gated)
        try:
            with launching_on(self.device):
                product = self.ways.product([weight], None if bias is None else bias[None], has_experts=False)
        except WrongProduct as fault:
            self.fall_back("quantised_linear", str(fault))
            return super().quantised_linear(weight, bias, is_gated)

        def multiply(inputs: Tensor) -> Tensor:
            # The decoder selects the GPU only around its layers, and the output head calls this from outside them.
            with launching_on(self.device):
                return product(inputs)

        return self.gated_if(is_gated, multiply)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], biases: ExpertBiases | None = None) -> Experts:
        expert_weights = list(weights)
        gate_up_weights = [gate_up for gate_up, _ in expert_weights]
        down_weights = [down for _, down in expert_weights]
        if not can_stack(gate_up_weights) or not can_stack(down_weights):
            self.can_be_captured = False  # The fallback's launches depend on which experts are chosen.
            cause = "they are quantised in activation order, in tiny groups or in unlike ways"
            self.notices.append(_EXPERTS_IN_TURN.format(cause))
            return super().experts(expert_weights, biases)
        try:
            with launching_on(self.device):
                gate_up = self.ways.product(gate_up_weights, biases.gate_up if biases else None, has_experts=True)
                down = self.ways.product(down_weights, biases.down if biases else None, has_experts=True)
        except WrongProduct as fault:
            self.fall_back("experts", str(fault))
            return super().experts(expert_weights, biases)
        num_experts = len(expert_weights)

        def mix(inputs: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
            routes = Routes.of(chosen.flatten(), num_experts)
            activations = self.gate(gate_up(inputs, routes))
            results = down(activations, routes).view(*chosen.shape, inputs.shape[1])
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
            gate_up,
            output,
            SIZE=size,
            BLOCK=_COLUMN_BLOCK,
            IS_GELU=self.nonlinearities.is_gelu,
            IS_CLAMPED=self.nonlinearities.is_clamped,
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

    def attention_planner(self, heads: Heads) -> AttentionPlanner:
        if heads not in self._planners:
            score_cap = self.nonlinearities.score_cap
            self._planners[heads] = AttentionPlanner(self.tables, self._card, heads, self.dtype, score_cap)
        return self._planners[heads]

    def plan_attention(self, step: Step, window: int, heads: Heads | None = None) -> Attention:
        is_prefill = len(step.positions) >= _PREFILL_ROWS_PER_SEGMENT * len(step.segments)
        if self.prefill_attention and is_prefill and not self.tables.is_fixed:
            return self.prefill_attention(step, window)
        return self.attention_planner(heads or self._heads).plan(step, window)

    def plan_merge(self, rows: np.ndarray, num_rows: int) -> Merge:
        merging = Merging(self.tables, rows, num_rows)

        def merge(outputs: Tensor, log_sums: Tensor, sinks: Tensor | None) -> Tensor:
            merged = outputs.new_empty((num_rows, *outputs.shape[1:]), dtype=self.dtype)
            return merging.into(merged, outputs, log_sums, sinks)

        return merge

    def convolve(self, table: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        kernel_size, channels = weight.shape
        output = weight.new_empty((len(taps), channels))
        rowwise.convolve[len(taps), cdiv(channels, _COLUMN_BLOCK)](
            table, taps, weight, output, KERNEL_SIZE=kernel_size, CHANNELS=channels, BLOCK=_COLUMN_BLOCK
        )
        return output

    def plan_delta_rule(self, spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        prompt_rule = None
        if self.prefill_delta_rule:
            # The library is fast on prompts, but it copies each state in and out. So decoding stays with our kernel.
            prompt_spans, spans = split_off_lone_tokens(spans)
            prompt_rule = self.prefill_delta_rule(prompt_spans, shape) if len(prompt_spans) else None
        # A span is a run of tokens of one sequence, and may continue from a parent span. Each wave is one launch: first
        # the spans with no parent, then their children, and so on. So the last column, the parent, can be dropped.
        waves = [self.tables.upload(spans[wave, :SPAN_PARENT]) for wave in in_waves(spans)]
        value_block = min(next_power_of_2(shape.value_dim), _STATE_COLUMN_BLOCK)

        def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
            if prompt_rule:
                output = prompt_rule(mixed, log_decay, strength, states)
            else:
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
