"""Attention on CUDA through PyTorch's variable-length flash attention, which reads the KV cache in place.

A step is one forward pass, with a row for each token. A segment is a range of the KV cache, together with the rows that
attend to it (see scheduling/step.py). Its "own" rows are its last tokens, which need a causal mask. Its "descendants"
are the rows that continue it, which come after all of its keys.

A row gets a partial result from each of its segments, and merge.py combines them. selection.py decides whether flash
attention is used.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import Heads
from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, PlainKernels
from batchrun.runtime.scheduling.step import Segment, Step
from batchrun.runtime.transfers import upload


class _Piece(NamedTuple):
    """One sequence of a flash call: adjacent rows of the step against adjacent slots of the KV cache."""

    row_start: int
    row_end: int
    slot: int
    length: int


def plan_flash(kernels: PlainKernels, step: Step, window: int, heads: Heads | None = None) -> Attention:
    """Plan up to two flash calls per layer: a causal one for the segments' own rows, a dense one for descendants."""
    positions = step.positions.tolist()
    causal_pieces = []
    dense_pieces: list[_Piece] = []
    for segment in step.segment_list():
        if segment.own_end > segment.row_start:
            causal_pieces.append(_Piece(segment.row_start, segment.own_end, segment.slot, segment.length))
        dense_pieces.extend(_dense_pieces(segment, positions, window))

    calls = []
    if causal_pieces:
        calls.append(_FlashCall(causal_pieces, kernels.device, is_causal=True, window=window))
    if dense_pieces:
        calls.append(_FlashCall(dense_pieces, kernels.device, is_causal=False))
    merge = kernels.plan_merge(np.concatenate([call.host_rows for call in calls]), len(step.positions))

    def attend(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        partials = [call.run(queries, cache) for call in calls]
        outputs, log_sums = zip(*partials, strict=True)
        return merge(torch.cat(outputs), torch.cat(log_sums).contiguous(), sinks)

    return attend


def _dense_pieces(segment: Segment, positions: list[int], window: int) -> Iterator[_Piece]:
    """Yield the pieces in which a segment's descendants attend to it without a mask.

    One piece covers the keys that every descendant sees. With a sliding window, rows at earlier positions also see some
    older keys, and each such row gets an extra piece for those.
    """
    if segment.own_end == segment.row_end:
        return

    def first_key_seen_from(position: int) -> int:
        """Return the index in the segment of the oldest key in the window of a token at this position."""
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
    """The index tensors of one flash attention call. Every layer reuses them with its own KV cache."""

    def __init__(self, pieces: list[_Piece], device: torch.device, is_causal: bool, window: int = NO_WINDOW) -> None:
        row_counts = [piece.row_end - piece.row_start for piece in pieces]
        first_slots = [piece.slot for piece in pieces]
        lengths = [piece.length for piece in pieces]
        self.host_rows = np.concatenate([np.arange(piece.row_start, piece.row_end) for piece in pieces])
        self._rows = upload(self.host_rows, device)
        self._cu_seqlens_q = upload([0, *accumulate(row_counts)], device, np.int32)
        # These are normally cumulative lengths. Given `seqused_k`, the kernel reads them only as each sequence's first
        # slot, so they need not be in order.
        self._cu_seqlens_k = upload([*first_slots, first_slots[-1] + lengths[-1]], device, np.int32)
        self._seqused_k = upload(lengths, device, np.int32)
        # This is at least 2, because with 1 the kernel regroups the heads and changes the layout of the log-sum-exps.
        self._max_rows = max(2, *row_counts)
        self._max_length = max(lengths)
        self._is_causal = is_causal
        self._window_left = None if window == NO_WINDOW else window - 1

    def run(self, queries: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return a partial result [partials, heads, dim] and log-sum-exp [partials, heads] per row of each piece."""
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
