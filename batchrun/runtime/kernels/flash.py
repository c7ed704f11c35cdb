"""Attention on CUDA through PyTorch's variable-length flash attention, reading the cache where it lies."""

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
    """One sequence of a flash call: adjacent rows against adjacent slots."""

    row_start: int
    row_end: int
    slot: int
    length: int


def plan_flash(kernels: PlainKernels, step: Step, window: int) -> Attention:
    """At most two calls a layer: a causal one for each segment's own rows, and a dense one for its descendants."""
    segments, positions = step.each_segment(), step.positions.tolist()
    causal = [_Piece(s.row_start, s.own_end, s.slot, s.length) for s in segments if s.own_end > s.row_start]
    dense = [piece for segment in segments for piece in _dense_pieces(segment, positions, window)]
    calls = [_Call(causal, kernels.device, causal_window=window)]
    if dense:
        calls.append(_Call(dense, kernels.device, causal_window=None))
    merge = kernels.plan_merge(np.concatenate([call.row_numbers for call in calls]), len(step.positions))

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        outputs, log_sums = zip(*(call.run(queries, cache) for call in calls), strict=True)
        return merge(torch.cat(outputs), torch.cat(log_sums).contiguous())

    return attend


def _dense_pieces(segment: Segment, positions: list[int], window: int) -> Iterator[_Piece]:
    """The keys that all descendants see, as one piece; then, row by row, what a sliding window adds to that."""
    if segment.own_end == segment.row_end:
        return
    latest = max(positions[segment.own_end : segment.row_end])
    common = min(max(latest - window + 1 - segment.position, 0), segment.length)
    if common < segment.length:
        yield _Piece(segment.own_end, segment.row_end, segment.slot + common, segment.length - common)
    if common > 0:
        for row in range(segment.own_end, segment.row_end):
            first = max(positions[row] - window + 1 - segment.position, 0)
            if first < common:
                yield _Piece(row, row + 1, segment.slot + first, common - first)


class _Call:
    def __init__(self, pieces: list[_Piece], device: torch.device, causal_window: int | None) -> None:
        def int32(values: list[int]) -> Tensor:
            return upload(values, device, np.int32)

        counts = [piece.row_end - piece.row_start for piece in pieces]
        self.row_numbers = np.concatenate([np.arange(piece.row_start, piece.row_end) for piece in pieces])
        self.rows = upload(self.row_numbers, device)
        self.row_offsets = int32([0, *accumulate(counts)])
        # Given `seqused_k`, the kernel reads these only as starts, so they need not be in order.
        self.first_slots = int32([*(piece.slot for piece in pieces), pieces[-1].slot + pieces[-1].length])
        self.lengths = int32([piece.length for piece in pieces])
        # At a maximum of 1 the kernel regroups the heads, and returns the log-sum-exp in another layout.
        self.max_rows = max(2, *counts)
        self.max_length = max(piece.length for piece in pieces)
        self.causal = causal_window is not None
        self.window_left = None if causal_window is None or causal_window == NO_WINDOW else causal_window - 1

    def run(self, queries: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        # The public wrapper, torch.nn.attention.varlen, has no `seqused_k` in torch 2.11.
        output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
            queries[self.rows],
            cache[0].transpose(0, 1),
            cache[1].transpose(0, 1),
            self.row_offsets,
            self.first_slots,
            self.max_rows,
            self.max_length,
            0.0,
            self.causal,
            False,
            window_size_left=self.window_left,
            window_size_right=None if self.window_left is None else 0,
            seqused_k=self.lengths,
        )
        return output, log_sums.T
