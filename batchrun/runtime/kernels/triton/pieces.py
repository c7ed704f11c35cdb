"""Cuts a step's segments into the pieces that the attention kernel's programs take. It uses only NumPy.

A segment is a range of the KV cache, with the step's rows that attend to it (see scheduling/step.py).

A query is one row under one query head, so the heads that share keys are stacked, and numbered row * group + head.
A segment's keys are split into cuts, and its queries into tiles. A piece is one tile against one cut. Each row of a
segment gets one partial result for each cut.
"""

from typing import Any, NamedTuple

import numpy as np

from batchrun.runtime.scheduling.step import expand

NARROW = 16  # The fewest queries that a matrix instruction takes.
_CUT_UNIT = 256  # Keys are cut at multiples of this.


class Pieces(NamedTuple):
    """A step's pieces, in two tables [1 + pieces, 6], which are launched with different block sizes.

    Each table's first row holds its count. The rest are (first query, end query, slot, position, length, shift). The
    middle three describe the keys, and a row's partial result is number row + shift.
    """

    wide: np.ndarray
    narrow: np.ndarray  # The pieces of at most NARROW queries.
    partial_rows: np.ndarray  # The row to which each partial result belongs.


def cut(segments: np.ndarray, group: int, tile_queries: int, enough_pieces: int) -> Pieces:
    """Cut the segments. Keys are split only while there are too few pieces to fill the device, as in long decodes."""
    row_start, _, row_end, slot, position, length = segments.T
    num_rows = row_end - row_start
    num_tiles = _ceil_div(num_rows * group, tile_queries)
    total_keys = int((num_tiles * length).sum())
    cut_length = max(_ceil_div(total_keys, enough_pieces * _CUT_UNIT), 1) * _CUT_UNIT

    # Partial results are numbered by cut, and then by row.
    segment_of_cut, cut_in_segment = expand(_ceil_div(length, cut_length))
    rows_in_cut = num_rows[segment_of_cut]
    first_row_of_cut = row_start[segment_of_cut]
    shift_of_cut = rows_in_cut.cumsum() - rows_in_cut - first_row_of_cut
    cut_of_partial, row_in_cut = expand(rows_in_cut)
    partial_rows = first_row_of_cut[cut_of_partial] + row_in_cut

    # The remaining arrays have an entry for each piece.
    cut_of_piece, tile = expand(num_tiles[segment_of_cut])
    segment = segment_of_cut[cut_of_piece]
    first_key = cut_in_segment[cut_of_piece] * cut_length
    num_keys = np.minimum(length[segment] - first_key, cut_length)
    first_query = row_start[segment] * group + tile * tile_queries
    end_query = np.minimum(first_query + tile_queries, row_end[segment] * group)
    first_slot = slot[segment] + first_key
    first_position = position[segment] + first_key
    pieces = np.stack([first_query, end_query, first_slot, first_position, num_keys, shift_of_cut[cut_of_piece]], 1)

    order = np.lexsort((-first_query, -num_keys))  # Those with the most keys to read start first.
    is_narrow = (end_query - first_query)[order] <= NARROW
    return Pieces(
        wide=_with_count(pieces[order[~is_narrow]]),
        narrow=_with_count(pieces[order[is_narrow]]),
        partial_rows=partial_rows,
    )


def _ceil_div(dividend: Any, divisor: int) -> Any:
    """Divide an integer, or an array of them, and round up."""
    return -(-dividend // divisor)


def _with_count(pieces: np.ndarray) -> np.ndarray:
    count_row = np.full((1, pieces.shape[1]), len(pieces))
    return np.concatenate([count_row, pieces])
