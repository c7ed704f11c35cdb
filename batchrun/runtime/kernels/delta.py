"""The gated delta rule over a step's spans, in plain PyTorch.

Per head and token, with unit-length query q and key k, the state S [key_dim, value_dim] and the output o are:
    S = decay * S;  S += outer(k, strength * (v - k @ S));  o = q @ S / sqrt(key_dim)
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import DeltaShape
from batchrun.runtime.scheduling.step import expand, in_waves
from batchrun.runtime.transfers import Tables, upload

# (q, k and v side by side [rows, channels], log decay and strength [rows, heads], states [slots, heads, key, value])
# -> [rows, heads, value_dim]. All are fp32. The states are updated in place, and the first argument may be too.
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_CHUNK = 64
_SPANS_AT_ONCE = 32


class History:
    """Which inputs each row's convolution reads, along its own path: rows of this step, stored ones, or zeros."""

    def __init__(self, spans: np.ndarray, kernel_size: int, tables: Tables) -> None:
        starts, ends, sources, targets, parents = spans.T
        kept, zero = kernel_size - 1, ends[-1]
        is_stored = (parents < 0) & (sources >= 0)
        stored = zero + 1 + kept * (is_stored.cumsum() - 1)[:, None] + np.arange(kept)
        before = np.where(is_stored[:, None], stored, zero)  # [spans, kept]: the inputs that lead up to each.

        def inputs_at(span: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            earlier = before[span[:, None], (kept + offsets).clip(max=kept - 1)]
            return np.where(offsets < 0, earlier, starts[span, None] + offsets)

        def endings(span: np.ndarray) -> np.ndarray:
            return inputs_at(span, (ends - starts)[span, None] + np.arange(-kept, 0))

        for wave in in_waves(spans)[1:]:
            before[wave] = endings(parents[wave])
        is_kept = targets >= 0
        is_kept[parents[(parents >= 0) & (sources == targets)]] = False  # A child goes on in the same slot.
        span, nth = expand(ends - starts)
        self.taps = tables.upload(inputs_at(span, nth[:, None] + np.arange(-kept, 1)))  # [rows, kernel_size]
        self._sources, self._targets = tables.upload(sources[is_stored]), tables.upload(targets[is_kept])
        self._endings = tables.upload(endings(np.flatnonzero(is_kept)))

    def advance(self, inputs: Tensor, recent_inputs: Tensor) -> Tensor:
        """Returns the rows that `taps` points into, and stores each span's last inputs [slots, kept, channels]."""
        table = torch.cat([inputs, torch.zeros_like(inputs[:1]), recent_inputs[self._sources].flatten(0, 1)])
        if len(self._targets):
            recent_inputs[self._targets] = table[self._endings]
        return table


def split_heads(mixed: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """Unit-length queries and keys, repeated for each value head, and the values: [rows, heads, dim]."""
    pairs, values = mixed.tensor_split([2 * shape.key_heads * shape.key_dim], 1)
    pairs = pairs.unflatten(1, (-1, shape.key_dim))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = pairs.repeat_interleave(shape.value_heads // shape.key_heads, 1).chunk(2, 1)
    return queries, keys, values.unflatten(1, (-1, shape.value_dim))


class SpanGroup:
    """Spans that do not depend on each other."""

    def __init__(self, spans: np.ndarray, device: torch.device) -> None:
        self.starts, self.ends, self._sources, targets = upload(spans[:, :4], device).T
        self._kept = upload(np.flatnonzero(spans[:, 3] >= 0), device)
        self._targets = targets[self._kept]
        self.longest = int((spans[:, 1] - spans[:, 0]).max())

    def first_states(self, states: Tensor) -> Tensor:
        return states[self._sources].masked_fill_((self._sources < 0)[:, None, None, None], 0)

    def store(self, last_states: Tensor, states: Tensor) -> None:
        states[self._targets] = last_states[self._kept]


def groups_of_like_length(spans: np.ndarray, device: torch.device) -> Iterator[SpanGroup]:
    for wave in in_waves(spans):
        kinds = np.frexp(spans[wave, 1] - spans[wave, 0] - 1)[1]  # The number of bits.
        for alike in (spans[wave[kinds == kind]] for kind in np.unique(kinds)):
            yield from (
                SpanGroup(alike[at : at + _SPANS_AT_ONCE], device) for at in range(0, len(alike), _SPANS_AT_ONCE)
            )


def plan_chunked(spans: np.ndarray, shape: DeltaShape, device: torch.device) -> DeltaRule:
    groups = list(groups_of_like_length(spans, device))

    def run(mixed: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor) -> Tensor:
        queries, keys, values = split_heads(mixed, shape)
        outputs = values.new_empty((len(values) + 1, *values.shape[1:]))  # The last row takes the padding's.
        for group in groups:
            state = group.first_states(states)
            for offsets in torch.arange(group.longest, device=device).split(_CHUNK):
                rows = group.starts[:, None] + offsets
                is_real = rows < group.ends[:, None]
                rows = rows.minimum(group.ends[:, None] - 1)
                # Padding neither decays nor writes, so it leaves the state as it is.
                gates = ((each[rows] * is_real[..., None]).mT for each in (log_decay, strength))
                recalled, state = _chunk(
                    state, *(each[rows].transpose(1, 2) for each in (queries, keys, values)), *gates
                )
                outputs[torch.where(is_real, rows, len(values))] = recalled.transpose(1, 2)
            group.store(state, states)
        return outputs[:-1] * shape.key_dim**-0.5

    return run


def _chunk(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """All tokens [spans, heads, tokens, ...] at once. What each one writes depends linearly on the earlier writes."""
    queries, keys, values, log_decay, strength = inputs
    total = log_decay.cumsum(-1)[..., None]
    since_start = total.exp()
    between = (total - total.mT).clamp(max=0).exp().tril()
    coupling = strength[..., None] * between * (keys @ keys.mT)
    unexplained = strength[..., None] * (values - since_start * (keys @ state))
    writes = torch.linalg.solve_triangular(coupling, unexplained, upper=False, unitriangular=True)
    recalled = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ writes
    return recalled, since_start[:, :, -1:] * state + (between[:, :, -1, :, None] * keys).mT @ writes
