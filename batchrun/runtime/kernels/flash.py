"""Attention on CUDA through PyTorch's variable-length flash attention, which reads the KV cache where it lies.

A segment is a range of the KV cache, with the step's rows that attend to it (see scheduling/step.py). A row gets a
partial result from each of its segments, and merge.py joins them. selection.py decides whether this is used.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, PlainKernels
from batchrun.runtime.scheduling.step import Segment, Step
from batchrun.runtime.transfers import upload


class _Piece(NamedTuple):
    """One sequence of a flash call: adjacent rows of the step against adjacent slots of the KV cache."""

    row_start: int
    row_end: int
    slot: int
    length: int


def plan_flash(kernels: PlainKernels, step: Step, window: int) -> Attention:
    """Plan at most two calls a layer: a causal one for each segment's own rows, and a dense one for its descendants."""
    positions = step.positions.tolist()
    causal_pieces = []
    dense_pieces: list[_Piece] = []
    for segment in step.segment_list():
        if segment.own_end > segment.row_start:
            causal_pieces.append(_Piece(segment.row_start, segment.own_end, segment.slot, segment.length))
        dense_pieces.extend(_dense_pieces(segment, positions, window))

    calls = [_FlashCall(causal_pieces, kernels.device, is_causal=True, window=window)]
    if dense_pieces:
        calls.append(_FlashCall(dense_pieces, kernels.device, is_causal=False))
    merge = kernels.plan_merge(np.concatenate([call.host_rows for call in calls]), len(step.positions))

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        partials = [call.run(queries, cache) for call in calls]
        outputs, log_sums = zip(*partials, strict=True)
        return merge(torch.cat(outputs), torch.cat(log_sums).contiguous())

    return attend


def _dense_pieces(segment: Segment, positions: list[int], window: int) -> Iterator[_Piece]:
    """Yield the keys that all descendants see as one piece, and then, row by row, what a sliding window adds."""
    if segment.own_end == segment.row_end:
        return

    def first_key_seen_from(position: int) -> int:
        return max(position - window + 1 - segment.position, 0)

    latest_position = max(positions[segment.own_end : segment.row_end])
    first_common_key = min(first_key_seen_from(latest_position), segment.length)
    if first_common_key < segment.length:
        num_common_keys = segment.length - first_common_key
        yield _Piece(segment.own_end, segment.row_end, segment.slot + first_common_key, num_common_keys)
    if first_common_key > 0:
        for row in range(segment.own_end, segment.row_end):
            first_key = first_key_seen_from(positions[row])
            if first_key < first_common_key:
                yield _Piece(row, row + 1, segment.slot + first_key, first_common_key - first_key)


class _FlashCall:
    """The tables of one call of flash attention, which every layer repeats on its own KV cache."""

    def __init__(self, pieces: list[_Piece], device: torch.device, is_causal: bool, window: int = NO_WINDOW) -> None:
        row_counts = [piece.row_end - piece.row_start for piece in pieces]
        first_slots = [piece.slot for piece in pieces]
        lengths = [piece.length for piece in pieces]
        self.host_rows = np.concatenate([np.arange(piece.row_start, piece.row_end) for piece in pieces])
        self._rows = upload(self.host_rows, device)
        self._cu_seqlens_q = upload([0, *accumulate(row_counts)], device, np.int32)
        # Given `seqused_k`, the kernel reads these only as starts, so they need not be in order.
        self._cu_seqlens_k = upload([*first_slots, first_slots[-1] + lengths[-1]], device, np.int32)
        self._seqused_k = upload(lengths, device, np.int32)
        # At a maximum of 1 the kernel regroups the heads, and returns the log-sum-exp in another layout.
        self._max_rows = max(2, *row_counts)
        self._max_length = max(lengths)
        self._is_causal = is_causal
        self._window_left = None if window == NO_WINDOW else window - 1

    def run(self, queries: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs [partials, heads, dim] and their log-sum-exps [partials, heads]."""
        # The public wrapper, torch.nn.attention.varlen, has no `seqused_k` in torch 2.11.
        output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
            queries[self._rows],
            cache[0].transpose(0, 1),
            cache[1].transpose(0, 1),
            self._cu_seqlens_q,
            self._cu_seqlens_k,
            self._max_rows,
            self._max_length,
            0.0,  # dropout_p
            self._is_causal,
            False,  # return_debug_mask
            window_size_left=self._window_left,
            window_size_right=None if self._window_left is None else 0,
            seqused_k=self._seqused_k,
        )
        return output, log_sums.T
