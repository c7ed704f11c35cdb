"""The gated delta rule on CUDA, through the optional library flash-linear-attention. delta.py defines the rule.

A span is a run of consecutive tokens of one sequence, with the recurrent state that it starts from. A span may continue
from a parent span of the same forward pass, so spans run in "waves": first those with no parent, then their children,
and so on (see scheduling/step.py).
"""

from functools import partial

import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor

from batchrun.runtime.config import DeltaShape
from batchrun.runtime.kernels.delta import DeltaRule, SpanGroup, split_heads
from batchrun.runtime.scheduling.step import SPAN_ROW_END, SPAN_ROW_START, expand, in_waves
from batchrun.runtime.transfers import upload

_CHUNK_TOKENS = 64  # The length of the library's chunks.


class _PackedSpans(SpanGroup):
    """Spans that do not depend on each other, packed end to end for one call of the library."""

    def __init__(self, spans: np.ndarray, device: torch.device) -> None:
        super().__init__(spans, device)
        starts = spans[:, SPAN_ROW_START]
        lengths = spans[:, SPAN_ROW_END] - starts
        span_of_row, offset_in_span = expand(lengths)
        self.rows = upload(starts[span_of_row] + offset_in_span, device)
        # The library caches what it derives from this tensor, but only if it was not made in inference mode.
        with torch.inference_mode(False):
            self.cu_seqlens = upload(np.append(0, lengths.cumsum()), device)
        self.kernel = fused_recurrent_gated_delta_rule
        if self.max_length > 1:
            # Without each chunk's span and index within it, the library would wait for the device to work them out.
            chunk_indices = np.stack(expand(-(-lengths // _CHUNK_TOKENS)), 1)
            self.kernel = partial(chunk_gated_delta_rule, chunk_indices=upload(chunk_indices, device))


def plan_with_fla(spans: np.ndarray, shape: DeltaShape, device: torch.device) -> DeltaRule:
    """Plan the delta rule for one forward pass. Each wave makes one call for one-token spans, and one for the rest."""
    calls = []
    for wave in in_waves(spans):
        lengths = spans[wave, SPAN_ROW_END] - spans[wave, SPAN_ROW_START]
        is_decode = lengths == 1
        for span_indices in (wave[is_decode], wave[~is_decode]):
            if len(span_indices):
                calls.append(_PackedSpans(spans[span_indices], device))

    def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
        """Return each row's output and update `states`. `mixed` holds the queries, keys and values side by side."""
        queries, keys, values = split_heads(mixed, shape)
        outputs = values.new_empty(values.shape)
        for call in calls:
            # The library wants a batch dimension, of size 1 for packed sequences.
            call_outputs, last_states = call.kernel(
                q=queries[call.rows][None],
                k=keys[call.rows][None],
                v=values[call.rows][None],
                g=log_decay[call.rows][None],
                beta=strength[call.rows][None],
                initial_state=call.first_states(states),
                output_final_state=True,
                cu_seqlens=call.cu_seqlens,
            )
            outputs[call.rows] = call_outputs[0]
            call.store(last_states, states)
        return outputs

    return run
