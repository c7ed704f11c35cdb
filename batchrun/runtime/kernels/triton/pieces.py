"""Cuts a step's segments into the pieces that the attention kernel's programs take. NumPy only.

A query is one row under one query head, so the heads that share keys are stacked, and numbered row * group + head.
A piece is some adjacent queries against some adjacent keys. Each row of a segment gets one partial result for each
cut of its keys.
"""

from typing import NamedTuple

import numpy as np

from batchrun.runtime.scheduling.step import expand

NARROW = 16  # The fewest queries that a matrix instruction takes.
_SHORTEST_CUT = 256


class Pieces(NamedTuple):
    """Each table's first row holds its count. The rest are (first query, end query, slot, position, length, shift),
    where a row's partial result is number row + shift.
    """

    wide: np.ndarray
    narrow: np.ndarray
    partial_rows: np.ndarray


def cut(segments: np.ndarray, group: int, wide: int, enough_pieces: int) -> Pieces:
    """Keys are split only while there are too few pieces to fill the device, as in a few long decodes."""
    row_start, _, row_end, slot, position, length = segments.T
    num_rows = row_end - row_start
    num_tiles = -(-num_rows * group // wide)
    longest = max(-(-int((num_tiles * length).sum()) // (enough_pieces * _SHORTEST_CUT)), 1) * _SHORTEST_CUT

    segment, nth = expand(-(-length // longest))
    first_key, rows_of_cut = nth * longest, num_rows[segment]
    shift = rows_of_cut.cumsum() - rows_of_cut - row_start[segment]
    of_partial, nth_row = expand(rows_of_cut)
    partial_rows = row_start[segment][of_partial] + nth_row

    of_piece, tile = expand(num_tiles[segment])
    segment, first_key = segment[of_piece], first_key[of_piece]
    first_query = row_start[segment] * group + tile * wide
    end_query = np.minimum(first_query + wide, row_end[segment] * group)
    keys = slot[segment] + first_key, position[segment] + first_key, np.minimum(length[segment] - first_key, longest)
    pieces = np.stack([first_query, end_query, *keys, shift[of_piece]], 1)
    pieces = pieces[np.lexsort((-first_query, -pieces[:, 4]))]  # Those with the most keys to read start first.
    is_narrow = pieces[:, 1] - pieces[:, 0] <= NARROW
    return Pieces(_counted(pieces[~is_narrow]), _counted(pieces[is_narrow]), partial_rows)


def _counted(pieces: np.ndarray) -> np.ndarray:
    return np.concatenate([np.full((1, 6), len(pieces)), pieces])
