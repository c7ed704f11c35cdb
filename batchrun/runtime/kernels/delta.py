"""The gated delta rule, which is the recurrent layer of hybrid models, in plain PyTorch.

Per head and token, with unit-length query q and key k, the state S [key_dim, value_dim] and the output o are:
    S = decay * S;  S += outer(k, strength * (v - k @ S));  o = q @ S / sqrt(key_dim)

A step gives its rows as spans [spans, 5], with the fields of `Span` in scheduling/step.py. A span starts from the state
in its source slot, or from zeros if that is -1. It leaves its state in its target slot, unless that is -1.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import DeltaShape
from batchrun.runtime.scheduling.step import SPAN_PARENT, SPAN_ROW_END, SPAN_ROW_START, expand, in_waves
from batchrun.runtime.transfers import Tables, upload

# (q, k and v side by side [rows, channels], log decay and strength [rows, heads], states [slots, heads, key, value])
# -> [rows, heads, value_dim]. All are fp32. The states are updated in place, and the first argument may be too.
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_CHUNK_TOKENS = 64
_SPANS_PER_GROUP = 32
_NORM_EPSILON = 1e-6


class History:
    """Says which inputs the causal convolution before the delta rule reads for each row, along the row's own path.

    The inputs are gathered into one table: this step's rows, then a row of zeros, then the stored last inputs of each
    span that goes on from an earlier step. `taps` [rows, kernel_size] points into that table.
    """

    def __init__(self, spans: np.ndarray, kernel_size: int, tables: Tables) -> None:
        starts, ends, sources, targets, parents = spans.T
        lengths = ends - starts
        num_recent = kernel_size - 1
        zero_row = ends[-1]

        resumes = (parents < 0) & (sources >= 0)
        first_stored_rows = zero_row + 1 + num_recent * (resumes.cumsum() - 1)
        stored_rows = first_stored_rows[:, None] + np.arange(num_recent)
        # [spans, num_recent]: the table's rows that lead up to each span.
        preceding_rows = np.where(resumes[:, None], stored_rows, zero_row)

        def rows_at(span_indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            """Return the table's rows at these offsets from the spans' starts. An offset may be negative."""
            columns = (num_recent + offsets).clip(max=num_recent - 1)
            earlier_rows = preceding_rows[span_indices[:, None], columns]
            return np.where(offsets < 0, earlier_rows, starts[span_indices, None] + offsets)

        def last_rows(span_indices: np.ndarray) -> np.ndarray:
            return rows_at(span_indices, lengths[span_indices, None] + np.arange(-num_recent, 0))

        # A span with a parent in this step follows that parent's last rows.
        for wave in in_waves(spans)[1:]:
            preceding_rows[wave] = last_rows(parents[wave])

        is_saved = targets >= 0
        takes_parents_slot = (parents >= 0) & (sources == targets)
        is_saved[parents[takes_parents_slot]] = False

        span_of_row, offset_in_span = expand(lengths)
        tap_offsets = offset_in_span[:, None] + np.arange(-num_recent, 1)
        self.taps = tables.upload(rows_at(span_of_row, tap_offsets))
        self._source_slots = tables.upload(sources[resumes])
        self._target_slots = tables.upload(targets[is_saved])
        self._saved_rows = tables.upload(last_rows(np.flatnonzero(is_saved)))

    def advance(self, inputs: Tensor, recent_inputs: Tensor) -> Tensor:
        """Return the table that `taps` points into, and save each span's last inputs for the next step.

        `inputs` is [rows, channels]. `recent_inputs` [slots, kernel_size - 1, channels] is updated in place.
        """
        zeros = torch.zeros_like(inputs[:1])
        stored = recent_inputs[self._source_slots].flatten(0, 1)
        table = torch.cat([inputs, zeros, stored])
        if len(self._target_slots):
            recent_inputs[self._target_slots] = table[self._saved_rows]
        return table


def split_heads(mixed: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """Split [rows, channels] into queries, keys and values, each [rows, value_heads, dim].

    Queries and keys are scaled to unit length, and repeated for each value head that shares them.
    """
    query_and_key_heads, values = mixed.tensor_split([2 * shape.key_heads * shape.key_dim], 1)
    query_and_key_heads = query_and_key_heads.unflatten(1, (-1, shape.key_dim))
    inverse_lengths = (query_and_key_heads.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    unit_heads = query_and_key_heads * inverse_lengths
    repeated_heads = unit_heads.repeat_interleave(shape.value_heads // shape.key_heads, dim=1)
    queries, keys = repeated_heads.chunk(2, dim=1)
    return queries, keys, values.unflatten(1, (-1, shape.value_dim))


class SpanGroup:
    """Some spans that do not depend on each other, and so can be computed as one batch."""

    def __init__(self, spans: np.ndarray, device: torch.device) -> None:
        starts, ends, _, targets, _ = spans.T
        self.starts, self.ends, self._source_slots, target_slots = upload(spans[:, :SPAN_PARENT], device).T
        self._saved_spans = upload(np.flatnonzero(targets >= 0), device)
        self._target_slots = target_slots[self._saved_spans]
        self.max_length = int((ends - starts).max())

    def first_states(self, states: Tensor) -> Tensor:
        """Return a copy [spans, heads, key_dim, value_dim] of the state that each span starts from."""
        starts_from_zeros = self._source_slots < 0
        return states[self._source_slots].masked_fill_(starts_from_zeros[:, None, None, None], 0)

    def store(self, last_states: Tensor, states: Tensor) -> None:
        """Write the spans' last states into their target slots."""
        states[self._target_slots] = last_states[self._saved_spans]


def groups_of_like_length(spans: np.ndarray, device: torch.device) -> Iterator[SpanGroup]:
    """Yield groups with parents before children. Lengths in a group differ by less than twofold, to limit padding."""
    for wave in in_waves(spans):
        lengths = spans[wave, SPAN_ROW_END] - spans[wave, SPAN_ROW_START]
        _, bit_lengths = np.frexp(lengths - 1)
        for bit_length in np.unique(bit_lengths):
            similar_spans = spans[wave[bit_lengths == bit_length]]
            for first in range(0, len(similar_spans), _SPANS_PER_GROUP):
                yield SpanGroup(similar_spans[first : first + _SPANS_PER_GROUP], device)


def plan_chunked(spans: np.ndarray, shape: DeltaShape, device: torch.device) -> DeltaRule:
    """Return the delta rule for one step, which takes the tokens of each span a chunk at a time."""
    groups = list(groups_of_like_length(spans, device))

    def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
        queries, keys, values = split_heads(mixed, shape)
        spare_row = len(values)  # It takes the outputs of the padding.
        outputs = values.new_empty((spare_row + 1, *values.shape[1:]))
        for group in groups:
            state = group.first_states(states)
            for offsets in torch.arange(group.max_length, device=device).split(_CHUNK_TOKENS):
                rows = group.starts[:, None] + offsets
                is_real = rows < group.ends[:, None]
                rows = rows.minimum(group.ends[:, None] - 1)
                recalled, state = _run_chunk(
                    state,
                    queries=queries[rows].transpose(1, 2),
                    keys=keys[rows].transpose(1, 2),
                    values=values[rows].transpose(1, 2),
                    # Padding neither decays nor writes, so it leaves the state as it is.
                    log_decay=(log_decay[rows] * is_real[..., None]).mT,
                    strength=(strength[rows] * is_real[..., None]).mT,
                )
                outputs[torch.where(is_real, rows, spare_row)] = recalled.transpose(1, 2)
            group.store(state, states)
        return outputs[:spare_row] * shape.key_dim**-0.5

    return run


def _run_chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's unscaled outputs, and the state after it. Inputs are [spans, heads, tokens, ...].

    What each token writes depends linearly on the earlier writes, so one triangular solve finds them all.
    """
    total_log_decay = log_decay.cumsum(-1)[..., None]
    decay_since_start = total_log_decay.exp()
    decay_between = (total_log_decay - total_log_decay.mT).clamp(max=0).exp().tril()
    coupling = strength[..., None] * decay_between * (keys @ keys.mT)
    unexplained = strength[..., None] * (values - decay_since_start * (keys @ state))
    writes = torch.linalg.solve_triangular(coupling, unexplained, upper=False, unitriangular=True)
    recalled = decay_since_start * (queries @ state) + (decay_between * (queries @ keys.mT)) @ writes
    decayed_keys = decay_between[:, :, -1, :, None] * keys
    last_state = decay_since_start[:, :, -1:] * state + decayed_keys.mT @ writes
    return recalled, last_state
