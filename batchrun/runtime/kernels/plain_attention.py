"""Attention for sequences that share prefixes, in plain PyTorch, as `PlainKernels.plan_attention` runs it.

A step is one forward pass, with a row for each token. A segment is a range of slots of the KV cache, together with the
rows that attend to it (see scheduling/step.py). Segments are cut into pieces: rectangles of adjacent rows against
adjacent keys. Pieces of one shape are computed together in a batch, and merge.py then combines each row's results.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload

_MAX_PIECE_ROWS = 128
_MAX_PIECE_KEYS = 1024
_KEY_PADDING = 32  # Pieces are padded to a multiple of this many keys, so that more of them share a shape.
# A batch's memory is budgeted in keys. Each key costs 1, plus 1 for the scores of every 8 rows that attend to it.
_MAX_BATCH_KEYS = 1 << 14
_SCORES_COSTING_ONE_KEY = 8
_MASKED_SCORE = -1e30  # The score of a masked key. With -inf, a row whose keys are all masked would give NaN.
_MIN_EXPONENT = -80  # The exp() of much lower values is a denormal float, which is slow to compute with.


class _Piece(NamedTuple):
    first_row: int
    first_slot: int
    first_position: int  # The position of the first key in its sequence.
    num_keys: int


@dataclass(frozen=True)
class PieceBatch:
    """Pieces with the same numbers of rows and of padded keys, which are computed together."""

    rows: Tensor  # [pieces, rows]
    slots: Tensor  # [pieces, keys]
    is_hidden: Tensor | None  # [pieces, rows, keys]: true where a key is masked. None if no key is.

    def attend(self, queries: Tensor, cache: Tensor, score_cap: float) -> tuple[Tensor, Tensor]:
        """Return the outputs [pieces * rows, heads, dim] and their log-sum-exps [pieces * rows, heads], in fp32."""
        _, kv_heads, _, dim = cache.shape
        num_pieces, num_rows = self.rows.shape
        gathered = cache.index_select(2, self.slots.flatten()).float()
        keys, values = gathered.view(2, kv_heads, num_pieces, -1, dim)
        # [kv_heads, pieces, rows, the query heads that share a KV head, dim]
        grouped_queries = queries[self.rows].view(num_pieces, num_rows, kv_heads, -1, dim).permute(2, 0, 1, 3, 4)
        scaled_queries = grouped_queries.float() * dim**-0.5
        scores = (scaled_queries.flatten(2, 3) @ keys.mT).unflatten(2, (num_rows, -1))
        if score_cap:
            scores.div_(score_cap).tanh_().mul_(score_cap)
        if self.is_hidden is not None:
            scores.masked_fill_(self.is_hidden[:, :, None], _MASKED_SCORE)

        max_scores = scores.amax(-1, keepdim=True)
        weights = scores.sub_(max_scores).clamp_(min=_MIN_EXPONENT).exp_()
        totals = weights.sum(-1, keepdim=True)
        outputs = (weights.flatten(2, 3) @ values).unflatten(2, (num_rows, -1)) / totals
        log_sums = max_scores + totals.log()
        return (
            outputs.permute(1, 2, 0, 3, 4).reshape(num_pieces * num_rows, -1, dim),
            log_sums.permute(1, 2, 0, 3, 4).reshape(num_pieces * num_rows, -1),
        )


def batch_pieces(step: Step, window: int, device: torch.device) -> tuple[list[PieceBatch], np.ndarray]:
    """Return a step's batches of pieces, and the row to which each of their results belongs."""
    positions = torch.tensor(step.positions)
    batches = []
    result_rows = []
    for (num_rows, num_keys), pieces in _pieces_by_shape(step, window).items():
        cost_in_keys = num_keys * (1 + num_rows // _SCORES_COSTING_ONE_KEY)
        batch_size = max(_MAX_BATCH_KEYS // cost_in_keys, 1)
        for batch in torch.tensor(pieces).split(batch_size):
            # Each field of `_Piece` becomes a column [pieces, 1].
            first_rows, first_slots, first_positions, lengths = batch.T[..., None]
            rows = first_rows + torch.arange(num_rows)
            key_offsets = torch.arange(num_keys)
            key_positions = first_positions + key_offsets
            distances = positions[rows][:, :, None] - key_positions[:, None]  # [pieces, rows, keys]
            is_padding = (key_offsets >= lengths)[:, None]
            is_future = distances < 0
            is_outside_window = distances >= window
            is_hidden = is_future | is_outside_window | is_padding
            # Padding repeats a real key, because an unwritten slot may hold NaN.
            slots = first_slots + key_offsets.minimum(lengths - 1)
            mask = upload(is_hidden, device, bool) if is_hidden.any() else None
            batches.append(PieceBatch(upload(rows, device), upload(slots, device), mask))
            result_rows.append(rows.flatten())
    return batches, torch.cat(result_rows).numpy()


def _pieces_by_shape(step: Step, window: int) -> dict[tuple[int, int], list[_Piece]]:
    """Cut the segments into pieces of bounded size, and group them by their numbers of rows and of padded keys."""
    pieces_by_shape = defaultdict(list)
    all_positions = step.positions.tolist()
    for segment in step.segment_list():
        for row in range(segment.row_start, segment.row_end, _MAX_PIECE_ROWS):
            positions = all_positions[row : min(row + _MAX_PIECE_ROWS, segment.row_end)]
            # Skip the keys that are before every row's window, or after every row's position.
            first_key = max(min(positions) - window + 1 - segment.position, 0)
            end_key = min(max(positions) + 1 - segment.position, segment.length)
            for key in range(first_key, end_key, _MAX_PIECE_KEYS):
                num_keys = min(_MAX_PIECE_KEYS, end_key - key)
                num_padding = -num_keys % _KEY_PADDING
                shape = (len(positions), num_keys + num_padding)
                pieces_by_shape[shape].append(_Piece(row, segment.slot + key, segment.position + key, num_keys))
    return pieces_by_shape
