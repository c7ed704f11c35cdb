"""The delta rule on CUDA through flash-linear-attention, which is optional."""

import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor

from batchrun.runtime.config import DeltaShape
from batchrun.runtime.kernels.delta import DeltaRule, SpanGroup, split_heads
from batchrun.runtime.scheduling.step import expand, in_waves
from batchrun.runtime.transfers import upload


class _Call(SpanGroup):
    """Spans packed end to end, as one sequence of variable-length pieces."""

    def __init__(self, spans: np.ndarray, device: torch.device) -> None:
        super().__init__(spans, device)
        lengths = spans[:, 1] - spans[:, 0]
        span, nth = expand(lengths)
        self.rows, self.offsets = upload(spans[span, 0] + nth, device), upload(np.append(0, lengths.cumsum()), device)
        self.kernel = fused_recurrent_gated_delta_rule if self.longest == 1 else chunk_gated_delta_rule


def plan_with_fla(spans: np.ndarray, shape: DeltaShape, device: torch.device) -> DeltaRule:
    calls = [
        _Call(alike, device)
        for wave in in_waves(spans)
        for is_decode in (True, False)
        if len(alike := spans[wave[(spans[wave, 1] - spans[wave, 0] == 1) == is_decode]])
    ]

    def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
        queries, keys, values = split_heads(mixed, shape)
        outputs = values.new_empty(values.shape)
        inputs = {"q": queries, "k": keys, "v": values, "g": log_decay, "beta": strength}
        for call in calls:
            recalled, last_states = call.kernel(
                **{name: each[call.rows][None] for name, each in inputs.items()},
                initial_state=call.first_states(states),
                output_final_state=True,
                cu_seqlens=call.offsets,
            )
            outputs[call.rows] = recalled[0]
            call.store(last_states, states)
        return outputs

    return run
