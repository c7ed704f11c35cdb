"""Divides one forward pass's attention into pieces of work for the Triton kernel. It uses only NumPy.

A row is one token. A segment is a range of the KV cache, together with the rows that attend to it (see
scheduling/step.py). A query is one row under one query head. The `group` query heads that share a KV head are processed
together, so queries are numbered row * group + head.

A segment's keys are split into chunks, and its queries into tiles. A piece is one tile against one chunk. Each row of a
segment gets one partial result per chunk, and another kernel merges those.
"""

from typing import Any, NamedTuple

import numpy as np

from batchrun.runtime.scheduling.step import expand

NARROW = 16  # The maximum number of queries in a narrow piece. It is the smallest size that `tl.dot` accepts.
_CHUNK_MULTIPLE = 256  # The chunk length is a multiple of this many keys.


class Pieces(NamedTuple):
    """The pieces of one forward pass, in two tables [1 + pieces, 6], which are launched with different block sizes.

    A table starts with a header that holds its number of pieces. Each further entry is (first query, end query, KV
    cache slot of the first key, position of the first key, number of keys, shift). The piece's partial result for a
    row is stored at index row + shift.
    """

    wide: np.ndarray  # The pieces of more than NARROW queries.
    narrow: np.ndarray  # The pieces of at most NARROW queries.
    partial_rows: np.ndarray  # The row to which each partial result belongs.


def cut(segments: np.ndarray, group: int, tile_queries: int, enough_pieces: int) -> Pieces:
    """Cut the segments into pieces of at most `tile_queries` queries.

    `enough_pieces` is the number of pieces that fills the GPU. The chunk length is chosen to give about that many, so
    keys are split only when there is little other parallel work, as when decoding a few long sequences.
    """
    row_start, _, row_end, slot, position, length = segments.T
    num_rows = row_end - row_start
    num_tiles = _ceil_div(num_rows * group, tile_queries)
    total_keys = int((num_tiles * length).sum())
    chunk_length = max(_ceil_div(total_keys, enough_pieces * _CHUNK_MULTIPLE), 1) * _CHUNK_MULTIPLE

    # Partial results are numbered by chunk, and then by row. `expand` turns counts into (owner, index within owner):
    # [2, 3] gives [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2].
    segment_of_chunk, chunk_in_segment = expand(_ceil_div(length, chunk_length))
    rows_in_chunk = num_rows[segment_of_chunk]
    first_row_of_chunk = row_start[segment_of_chunk]
    first_partial_of_chunk = rows_in_chunk.cumsum() - rows_in_chunk
    shift_of_chunk = first_partial_of_chunk - first_row_of_chunk
    chunk_of_partial, row_in_chunk = expand(rows_in_chunk)
    partial_rows = first_row_of_chunk[chunk_of_partial] + row_in_chunk

    # The remaining arrays have an entry for each piece.
    chunk_of_piece, tile = expand(num_tiles[segment_of_chunk])
    segment = segment_of_chunk[chunk_of_piece]
    first_key = chunk_in_segment[chunk_of_piece] * chunk_length
    num_keys = np.minimum(length[segment] - first_key, chunk_length)
    first_query = row_start[segment] * group + tile * tile_queries
    end_query = np.minimum(first_query + tile_queries, row_end[segment] * group)
    first_slot = slot[segment] + first_key
    first_position = position[segment] + first_key
    pieces = np.stack([first_query, end_query, first_slot, first_position, num_keys, shift_of_chunk[chunk_of_piece]], 1)

    # Start the longest pieces first: sort by most keys, then by latest queries, which see more under a causal mask.
    order = np.lexsort((-first_query, -num_keys))
    is_narrow = (end_query - first_query)[order] <= NARROW
    return Pieces(
        wide=_with_count_header(pieces[order[~is_narrow]]),
        narrow=_with_count_header(pieces[order[is_narrow]]),
        partial_rows=partial_rows,
    )


def _ceil_div(dividend: Any, divisor: int) -> Any:
    """Divide an integer, or an array of them, and round up."""
    return -(-dividend // divisor)


def _with_count_header(pieces: np.ndarray) -> np.ndarray:
    count_row = np.full((1, pieces.shape[1]), len(pieces))
    return np.concatenate([count_row, pieces])
