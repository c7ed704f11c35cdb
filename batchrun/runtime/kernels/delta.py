"""The gated delta rule, which is the recurrent layer of hybrid models, in plain PyTorch.

Per head and token, with unit-length query q and key k, the state S [key_dim, value_dim] and the output o are:
    S = decay * S;  S += outer(k, strength * (v - k @ S));  o = q @ S / sqrt(key_dim)

A step is one forward pass, with one row for each token. Its rows are divided into spans, which are runs of consecutive
tokens of one sequence. `spans` [spans, 5] has the columns row_start, row_end, source, target and parent (see `Span` in
scheduling/step.py). A span starts from the state in slot `source`, or from zeros if that is -1. It saves its final
state in slot `target`, unless that is -1. `parent` is the span of this step that it continues, or -1.

`in_waves` groups spans by depth: first those without a parent, then their children, and so on. The spans of one wave do
not depend on each other.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import DeltaShape
from batchrun.runtime.scheduling.step import SPAN_PARENT, SPAN_ROW_END, SPAN_ROW_START, expand, in_waves
from batchrun.runtime.transfers import Tables, upload

# A DeltaRule takes these fp32 tensors, and returns the outputs [rows, heads, value_dim]:
#   mixed      [rows, channels], which is q, k and v concatenated, and may be overwritten;
#   log_decay  [rows, heads];
#   strength   [rows, heads];
#   states     [slots, heads, key_dim, value_dim], which is updated in place.
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_CHUNK_TOKENS = 64
_SPANS_PER_GROUP = 32
_NORM_EPSILON = 1e-6


class History:
    """Finds the inputs of the causal convolution that precedes the delta rule.

    Each row reads its own input and those of the previous `kernel_size - 1` tokens of its sequence. All inputs are
    gathered into one table: this step's rows, then a row of zeros, then the saved last inputs of each span that resumes
    from an earlier step. `taps` [rows, kernel_size] holds indices into that table.
    """

    def __init__(self, spans: np.ndarray, kernel_size: int, tables: Tables) -> None:
        """Compute the indices for one step. `tables` uploads them to the device."""
        starts, ends, sources, targets, parents = spans.T
        lengths = ends - starts
        num_recent = kernel_size - 1
        zero_row = ends[-1]  # The row of zeros comes right after this step's rows.

        resumes = (parents < 0) & (sources >= 0)
        first_stored_rows = zero_row + 1 + num_recent * (resumes.cumsum() - 1)
        stored_rows = first_stored_rows[:, None] + np.arange(num_recent)
        # [spans, num_recent]: the table rows of the tokens just before each span.
        preceding_rows = np.where(resumes[:, None], stored_rows, zero_row)

        def rows_at(span_indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            """Return the table's rows at these offsets from the spans' starts. An offset may be negative."""
            # Offset -1 is the last column of `preceding_rows`. The clip only keeps the unused lookups in range.
            columns = (num_recent + offsets).clip(max=num_recent - 1)
            earlier_rows = preceding_rows[span_indices[:, None], columns]
            return np.where(offsets < 0, earlier_rows, starts[span_indices, None] + offsets)

        def last_rows(span_indices: np.ndarray) -> np.ndarray:
            return rows_at(span_indices, lengths[span_indices, None] + np.arange(-num_recent, 0))

        # A span with a parent in this step is preceded by the parent's last rows.
        for wave in in_waves(spans)[1:]:
            preceding_rows[wave] = last_rows(parents[wave])

        # If a span continues in its parent's slot, save only its own last inputs, so that no slot is written twice.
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
    """A set of spans that do not depend on each other, and so can be computed as one batch."""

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
    """Yield groups of spans, with parents before their children.

    To limit padding, the longest span in a group is less than twice as long as the shortest.
    """
    for wave in in_waves(spans):
        lengths = spans[wave, SPAN_ROW_END] - spans[wave, SPAN_ROW_START]
        _, bit_lengths = np.frexp(lengths - 1)  # This buckets the lengths as 1, 2, 3-4, 5-8 and so on.
        for bit_length in np.unique(bit_lengths):
            similar_spans = spans[wave[bit_lengths == bit_length]]
            for first in range(0, len(similar_spans), _SPANS_PER_GROUP):
                yield SpanGroup(similar_spans[first : first + _SPANS_PER_GROUP], device)


def plan_chunked(spans: np.ndarray, shape: DeltaShape, device: torch.device) -> DeltaRule:
    """Return a function that runs the delta rule for one step, on `_CHUNK_TOKENS` tokens of each span at a time."""
    groups = list(groups_of_like_length(spans, device))

    def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
        queries, keys, values = split_heads(mixed, shape)
        spare_row = len(values)  # Padding tokens write their outputs to this extra row, which is dropped.
        outputs = values.new_empty((spare_row + 1, *values.shape[1:]))
        for group in groups:
            state = group.first_states(states)
            for offsets in torch.arange(group.max_length, device=device).split(_CHUNK_TOKENS):
                rows = group.starts[:, None] + offsets
                is_real = rows < group.ends[:, None]
                rows = rows.minimum(group.ends[:, None] - 1)  # Pad shorter spans by repeating their last row.
                chunk_outputs, state = _run_chunk(
                    state,
                    queries=queries[rows].transpose(1, 2),
                    keys=keys[rows].transpose(1, 2),
                    values=values[rows].transpose(1, 2),
                    # With these two set to zero, padding leaves the state unchanged.
                    log_decay=(log_decay[rows] * is_real[..., None]).mT,
                    strength=(strength[rows] * is_real[..., None]).mT,
                )
                outputs[torch.where(is_real, rows, spare_row)] = chunk_outputs.transpose(1, 2)
            group.store(state, states)
        return outputs[:spare_row] * shape.key_dim**-0.5

    return run


def _run_chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's unscaled outputs, and the state after it. Inputs are [spans, heads, tokens, ...].

    A token's "write" is the term `strength * (v - k @ S)` in the update of the state. It depends linearly on the writes
    of the earlier tokens in the chunk, so one triangular solve finds them all.
    """
    total_log_decay = log_decay.cumsum(-1)[..., None]
    decay_since_start = total_log_decay.exp()
    # Entry [i, j] is the decay from token j to token i. The clamp stops the unused upper triangle from overflowing.
    decay_between = (total_log_decay - total_log_decay.mT).clamp(max=0).exp().tril()
    # Entry [i, j] is how much of token j's write is subtracted from token i's. Only j < i is used.
    coupling = strength[..., None] * decay_between * (keys @ keys.mT)
    # These would be the writes if no earlier token in the chunk had written anything.
    independent_writes = strength[..., None] * (values - decay_since_start * (keys @ state))
    writes = torch.linalg.solve_triangular(coupling, independent_writes, upper=False, unitriangular=True)
    outputs = decay_since_start * (queries @ state) + (decay_between * (queries @ keys.mT)) @ writes
    decayed_keys = decay_between[:, :, -1, :, None] * keys  # Each key is decayed to the end of the chunk.
    last_state = decay_since_start[:, :, -1:] * state + decayed_keys.mT @ writes
    return outputs, last_state
