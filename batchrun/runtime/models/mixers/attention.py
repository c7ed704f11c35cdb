"""Causal self-attention with RoPE, grouped keys and values, and an optional sliding window."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import ATTENTION, DecoderConfig, Heads
from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, HeadNorms, Placement, PlainKernels
from batchrun.runtime.models.mixers.mixer import Mixer, State, StepTables
from batchrun.runtime.models.projections import LayerSource, Project
from batchrun.runtime.scheduling.step import Step, only_rows


class SelfAttention(Mixer):
    """One layer's attention. Its cache is one tensor of keys, then values: [2, KV heads, slots, head_dim]."""

    name = ATTENTION
    state = State.KV_CACHE

    def __init__(self, source: LayerSource, input_size: int) -> None:
        config = source.config
        self._config = config
        self._kernels = source.kernels
        self._index = source.index
        self.query_size = config.num_heads * config.head_dim
        # A hook that receives the queries after RoPE. KV pruning uses it to collect statistics.
        self.observer: Callable[[Tensor, Placement], None] | None = None

        self.has_own_cache = source.index not in config.shared_kv
        self.kv_size = config.num_kv_heads * config.head_dim if self.has_own_cache else 0
        self.slot_bytes = 2 * self.kv_size * self._kernels.dtype.itemsize
        self.project = self.load_projection(source, input_size)
        self.output = source.projection(
            "self_attn", self.query_size, {"o_proj": config.hidden_size}, has_bias=config.output_bias
        )
        self._sinks = source.tensor("self_attn.sinks", config.num_heads) if config.has_sinks else None

        self._norms = None
        if config.head_norms:
            within_head = _order_within_head(config)
            query_norm = source.norm("self_attn.q_norm", config.head_dim)[within_head]
            key_norm = query_norm  # A layer without keys never uses it.
            if self.has_own_cache:
                key_norm = source.norm("self_attn.k_norm", config.head_dim)[within_head]
            self._norms = HeadNorms(query_norm, key_norm, config.norm_epsilon)

    def load_projection(self, source: LayerSource, input_size: int) -> Project:
        """Return the map from the layer's input to its queries, keys, values and gates, side by side."""
        config = source.config
        # With an output gate, the checkpoint's query projection also computes one gate for each query value.
        stored_query_size = 2 * self.query_size if config.output_gate else self.query_size
        order = _output_order(config, stored_query_size, self.kv_size)
        if not self.has_own_cache:
            sizes = {"q_proj": stored_query_size}
        elif config.is_fused:
            sizes = {"qkv_proj": len(order)}
        else:
            sizes = {"q_proj": stored_query_size, "k_proj": self.kv_size, "v_proj": self.kv_size}
        return source.projection("self_attn", input_size, sizes, has_bias=config.qkv_bias, order=order)

    @staticmethod
    def plan(config: DecoderConfig, kernels: PlainKernels, step: Step, layers: list[int]) -> dict[int, Attention]:
        """Return each layer's planned attention. Layers with the same window and heads share one plan."""
        forms = {layer: (config.windows[layer] or NO_WINDOW, config.of_layer(layer).heads) for layer in layers}
        by_form = {form: kernels.plan_attention(step, *form) for form in sorted(set(forms.values()))}
        # `layers` counts through all passes of a model that runs its layers twice, but both passes use the same mixers.
        layers_per_pass = config.num_layers // config.passes
        return {layer % layers_per_pass: by_form[form] for layer, form in forms.items()}

    def new_cache(self, num_slots: int, num_states: int) -> list[Tensor]:
        if not self.has_own_cache:
            return []
        shape = (2, self._config.num_kv_heads, num_slots, self._config.head_dim)
        return [torch.empty(shape, dtype=self._kernels.dtype, device=self._kernels.device)]

    def __call__(self, hidden: Tensor, cache: list[Tensor], tables: StepTables) -> Tensor:
        qkv = self.project(hidden, tables.adapted)
        gates = None
        if self._config.output_gate:
            gates = qkv[:, -self.query_size :]
            qkv = qkv[:, : -self.query_size].contiguous()

        placement = tables.placements[self._config.kind_of(self._index)]
        if self.has_own_cache:
            queries = self._kernels.rotate_and_store(qkv, cache[0], placement, self._norms)
        else:
            queries = self._kernels.rotate_queries(
                qkv.unflatten(1, (-1, self._config.head_dim)), placement, self._norms
            )
        if self.observer:
            self.observer(queries, placement)

        attend = tables.plans[ATTENTION][self._index]
        attended = attend(queries, cache[0], self._sinks).flatten(1)
        if gates is None:
            return attended
        return attended * self._kernels.sigmoid(gates)


def plan_read_rows(kernels: PlainKernels, step: Step, window: int, heads: Heads) -> Attention:
    """Plan attention only for the rows whose logits are read. The output of the other rows is meaningless.

    That is enough for the last layer, where the other rows only have to store their keys and values.
    """
    rows = np.unique(step.logit_rows)
    attend = kernels.plan_attention(only_rows(step, rows), window, heads) if len(rows) else None

    def attend_from_read_rows(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        if attend is None:
            return queries
        indices = torch.from_numpy(rows)
        return queries.index_put((indices,), attend(queries[indices], cache, sinks))

    return attend_from_read_rows


def _order_within_head(config: DecoderConfig) -> Tensor:
    """Return a permutation of a head's dimensions in which RoPE pairs dimension i with i + head_dim / 2.

    It matters when only some dimensions rotate: with 4 of 8 it is [0, 1, 4, 5, 2, 3, 6, 7]. Queries and keys are both
    loaded in this order, so their dot products do not change.
    """
    num_pairs = len(config.rope_frequencies)
    num_unrotated_pairs = config.head_dim // 2 - num_pairs
    first, second, unrotated = torch.arange(config.head_dim).tensor_split([num_pairs, 2 * num_pairs])
    return torch.cat([first, unrotated[:num_unrotated_pairs], second, unrotated[num_unrotated_pairs:]])


def _output_order(config: DecoderConfig, stored_query_size: int, kv_size: int) -> Tensor:
    """Return the permutation from the checkpoint's QKV outputs to the kernels' order: queries, keys, values, gates."""
    stored_outputs = torch.arange(stored_query_size + 2 * kv_size)
    queries_and_gates, keys, values = stored_outputs.split([stored_query_size, kv_size, kv_size])
    # A gated model stores each head's gate right after its query.
    queries, gates = queries_and_gates.view(config.num_heads, -1).tensor_split([config.head_dim], 1)
    within_head = _order_within_head(config)
    queries = queries[:, within_head]
    keys = keys.view(-1, config.head_dim)[:, within_head]
    return torch.cat([queries.flatten(), keys.flatten(), values, gates.flatten()])
