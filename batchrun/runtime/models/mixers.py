"""The two ways in which a layer mixes tokens. Each declares what it keeps per token, and per branch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.delta import History
from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, HeadNorms, Placement, PlainKernels
from batchrun.runtime.models.projections import LayerSource
from batchrun.runtime.scheduling.step import Step, only_rows


class StepTables:
    """What the layers on one device have in common in one step. Making it uploads every table that they read."""

    def __init__(self, config: DecoderConfig, kernels: PlainKernels, step: Step, layers: list[int]) -> None:
        self.slots = kernels.tables.upload(step.slots)
        windows = {config.windows[index] or NO_WINDOW for index in layers if index in config.windows}
        planned = {window: kernels.plan_attention(step, window) for window in sorted(windows)}
        depth = config.num_layers // config.passes  # A second pass runs the same layers.
        self.attention = {i % depth: planned[config.windows[i] or NO_WINDOW] for i in layers if i in config.windows}
        if config.delta and not config.windows.keys() >= set(layers):
            self.history = History(step.spans, config.delta.kernel_size, kernels.tables)
            self.delta_rule = kernels.plan_delta_rule(step.spans, config.delta)
        self.placements: list[Placement]
        self.adapted: Tensor | None = None  # Row numbers.


def plan_read_rows(kernels: PlainKernels, step: Step, window: int) -> Attention:
    """For a last layer, which needs only the keys and values of other rows. What it gives for those means nothing."""
    rows = np.unique(step.logit_rows)
    attend = kernels.plan_attention(only_rows(step, rows), window) if len(rows) else None

    def attend_from_read_rows(queries: Tensor, cache: Tensor) -> Tensor:
        at = torch.from_numpy(rows)
        return queries.index_put((at,), attend(queries[at], cache)) if attend else queries

    return attend_from_read_rows


def pair_order(config: DecoderConfig) -> Tensor:
    """An order of a head's dimensions in which i turns with i + dim / 2, even if only some turn.

    Queries and keys are both loaded in it, which leaves their products as they were.
    """
    pairs, half = len(config.rope_frequencies), config.head_dim // 2
    first, second, still = torch.arange(config.head_dim).tensor_split([pairs, 2 * pairs])
    return torch.cat([first, still[: half - pairs], second, still[half - pairs :]])


class SelfAttention:
    state_bytes = 0

    def __init__(self, source: LayerSource, inputs: int) -> None:
        config, self._kernels = source.config, source.kernels
        self.observer: Callable[[Tensor, Placement], None] | None = None  # Sees the rotated queries.
        self._config, self._index = config, source.index
        dim, within = config.head_dim, pair_order(config)
        self._query_size, kv_size = config.num_heads * dim, config.num_kv_heads * dim
        self.slot_bytes = 2 * kv_size * self._kernels.dtype.itemsize

        # A gated model stores each head's gate right after its query. Here all gates come last.
        stored_size = self._query_size * (1 + config.output_gate)
        stored, keys, values = torch.arange(stored_size + 2 * kv_size).split([stored_size, kv_size, kv_size])
        queries, gates = stored.view(config.num_heads, -1).tensor_split([dim], 1)
        order = torch.cat(
            [each.flatten() for each in (queries[:, within], keys.view(-1, dim)[:, within], values, gates)]
        )
        sizes = {"q_proj": stored_size, "k_proj": kv_size, "v_proj": kv_size}
        sizes = {"qkv_proj": len(order)} if config.is_fused else sizes
        self._inputs = source.projection("self_attn", inputs, config.qkv_bias, order, False, **sizes)
        self.output = source.projection("self_attn", self._query_size, config.output_bias, o_proj=config.hidden_size)
        self._norms = None
        if config.head_norms:
            query, key = (source.norm(f"self_attn.{name}_norm", dim)[within] for name in "qk")
            self._norms = HeadNorms(query, key, config.norm_epsilon)

    def new_cache(self, num_slots: int, num_states: int) -> list[Tensor]:
        shape = 2, self._config.num_kv_heads, num_slots, self._config.head_dim
        return [torch.empty(shape, dtype=self._kernels.dtype, device=self._kernels.device)]

    def __call__(self, hidden: Tensor, cache: list[Tensor], at: StepTables) -> Tensor:
        qkv, gates = self._inputs(hidden, at.adapted), None
        if self._config.output_gate:
            qkv, gates = qkv[:, : -self._query_size].contiguous(), qkv[:, -self._query_size :]
        placement = at.placements[self._index in self._config.second_rope_layers]
        queries = self._kernels.rotate_and_store(qkv, cache[0], placement, self._norms)
        if self.observer:
            self.observer(queries, placement)
        attended = at.attention[self._index](queries, cache[0]).flatten(1)
        return attended if gates is None else attended * self._kernels.sigmoid(gates)


class GatedDelta:
    """A short causal convolution, then the gated delta rule, in fp32."""

    slot_bytes = 0

    def __init__(self, source: LayerSource) -> None:
        config, self._kernels = source.config, source.kernels
        assert config.delta is not None
        shape = self._shape = config.delta
        self._epsilon = config.norm_epsilon
        heads, value_size = shape.value_heads, shape.value_heads * shape.value_dim
        self._sizes = {"in_proj_qkv": shape.channels, "in_proj_z": value_size, "in_proj_b": heads, "in_proj_a": heads}
        self._inputs = source.projection("linear_attn", config.hidden_size, False, None, False, **self._sizes)
        self.output = source.projection("linear_attn", value_size, False, out_proj=config.hidden_size)
        taps = source.tensor("linear_attn.conv1d.weight", shape.channels, 1, shape.kernel_size)
        self._convolution = taps[:, 0].T.contiguous()
        self._decay_rate = source.tensor("linear_attn.A_log", heads).exp()
        self._decay_bias = source.tensor("linear_attn.dt_bias", heads)
        self._norm = source.tensor("linear_attn.norm.weight", shape.value_dim)
        self.state_bytes = sum(each.nbytes for each in self.new_cache(0, 1))

    def new_cache(self, num_slots: int, num_states: int) -> list[Tensor]:
        shape, device = self._shape, self._kernels.device
        return [
            torch.empty((num_states, shape.kernel_size - 1, shape.channels), dtype=self._kernels.dtype, device=device),
            torch.empty((num_states, shape.value_heads, shape.key_dim, shape.value_dim), device=device),
        ]

    def __call__(self, hidden: Tensor, cache: list[Tensor], at: StepTables) -> Tensor:
        (recent_inputs, states), history = cache, at.history
        channels, gates, strength, decay = self._inputs(hidden, at.adapted).split([*self._sizes.values()], 1)
        mixed = self._kernels.convolve(history.advance(channels, recent_inputs), history.taps, self._convolution)
        log_decay = -self._decay_rate * self._kernels.softplus(decay.float() + self._decay_bias)
        recalled = at.delta_rule(mixed, log_decay, self._kernels.sigmoid(strength.float()), states)
        return self._kernels.norm_and_gate(recalled, gates.contiguous(), self._norm, self._epsilon)
