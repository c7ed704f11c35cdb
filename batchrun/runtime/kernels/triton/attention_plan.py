"""Plans and launches the Triton kernels of attention.py.

A step is one forward pass, with a row for each token. Attention is cut into pieces, each a range of queries against a
range of keys (see pieces.py). A piece gives a partial result for each of its rows, and those are then merged. "Wide"
pieces have many queries, and "narrow" ones have few.

While `tables.is_fixed`, the step is being planned for a CUDA graph, so table sizes and grids must not depend on its
contents.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from batchrun.runtime.config import Heads
from batchrun.runtime.kernels.merge import max_partials_in_graph
from batchrun.runtime.kernels.plain import Attention
from batchrun.runtime.kernels.triton import attention, pieces
from batchrun.runtime.kernels.triton.card import MAX_REGISTERS, Card
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import Tables

_LOG2_E = math.log2(math.e)
_MERGED_HEADS = 8  # The number of heads that one program merges.
_MIN_DIM_BLOCK = 16  # The smallest dimension that `tl.dot` accepts.
_PROGRAMS_PER_PROCESSOR = 4  # The number of programs per streaming multiprocessor that keeps a GPU busy.


class AttentionTiling(NamedTuple):
    """The attention kernel's block sizes. They must fit in registers and, except on Hopper, 99 KB of shared memory."""

    queries: int
    keys: int
    warps: int
    stages: int


def wide_tilings(card: Card, dim: int, dtype: torch.dtype) -> list[AttentionTiling]:
    """Return the tilings to try for pieces with many queries. The first is taken if they are not timed."""
    if dtype == torch.float32:
        if dim > 256:
            return [AttentionTiling(queries=16, keys=16, warps=8, stages=1)]
        return [AttentionTiling(queries=32, keys=16 if dim > 64 else 32, warps=4, stages=2)]
    if dim > 256:
        return [AttentionTiling(queries=32, keys=16, warps=8, stages=2)]
    if dim > 128:
        smaller = AttentionTiling(queries=64, keys=32, warps=8, stages=2)
        return [smaller._replace(queries=128), smaller] if card.is_hopper else [smaller]
    stages = 3 if card.is_hopper else 2
    tilings = [
        AttentionTiling(queries=128, keys=32, warps=8, stages=3),
        AttentionTiling(queries=64, keys=64, warps=4, stages=stages),
    ]
    if card.capability in (80, 90):  # On other cards, this one spills registers.
        tilings.insert(0, AttentionTiling(queries=128, keys=64, warps=8, stages=stages))
    return tilings


def _narrow_tiling(dim: int, dtype: torch.dtype) -> AttentionTiling:
    """Return the tiling for pieces with few queries, as in decoding."""
    head_bytes = dim * dtype.itemsize
    if head_bytes <= 256:
        keys = 64
    elif head_bytes <= 512:
        keys = 32
    else:
        keys = 16
    return AttentionTiling(queries=pieces.NARROW, keys=keys, warps=4, stages=2)


class _Launch(NamedTuple):
    piece_table: Tensor
    tiling: AttentionTiling
    num_programs: int  # The number of programs per KV head.


class Merging:
    """The tables that say which partial results belong to each row, and the launch that merges them."""

    def __init__(self, tables: Tables, rows: np.ndarray, num_rows: int, places: np.ndarray | None = None) -> None:
        """`rows` gives each partial's row, and `places` where it is stored, if that is not at its own index."""
        # The partial results of row r are at `order[bounds[r] : bounds[r + 1]]`.
        order = rows.argsort(kind="stable")
        self._bounds = tables.upload(np.append(0, np.bincount(rows, minlength=num_rows).cumsum()), np.int32)
        room = max_partials_in_graph(num_rows)
        self._order = tables.upload(order if places is None else places[order], np.int32, room=room)
        self._has_sole_partials_in_place = places is not None

    def into(self, merged: Tensor, outputs: Tensor, log_sums: Tensor, sinks: Tensor | None) -> Tensor:
        num_rows, heads, dim = merged.shape
        attention.merge_partials[num_rows, cdiv(heads, _MERGED_HEADS)](
            outputs=outputs,
            log_sums=log_sums,
            bounds=self._bounds,
            order=self._order,
            sinks=log_sums if sinks is None else sinks,  # Without sinks, the kernel still needs some pointer.
            merged=merged,
            HAS_SINKS=sinks is not None,
            SKIPS_SOLE=self._has_sole_partials_in_place and sinks is None,
            HEADS=heads,
            HEAD_BLOCK=_MERGED_HEADS,
            DIM=dim,
            DIM_BLOCK=next_power_of_2(dim),
        )
        return merged


class AttentionPlanner:
    """Plans attention for the layers with one shape of heads."""

    def __init__(self, tables: Tables, card: Card, heads: Heads, dtype: torch.dtype, score_cap: float) -> None:
        self._tables = tables
        self._heads = heads
        self._score_cap = score_cap
        self._group = heads.query_heads // heads.kv_heads  # The number of query heads that share a KV head.
        self._dim_block = max(next_power_of_2(heads.dim), _MIN_DIM_BLOCK)
        self.wide_tilings = wide_tilings(card, self._dim_block, dtype)
        self.wide_tiling = self.wide_tilings[0]
        self._narrow_tiling = _narrow_tiling(self._dim_block, dtype)
        # Each piece runs once per KV head, so more KV heads need fewer pieces.
        self._pieces_to_fill_gpu = cdiv(_PROGRAMS_PER_PROCESSOR * card.processors, heads.kv_heads)

    def plan(self, step: Step, window: int) -> Attention:
        tables = self._tables
        query_heads, kv_heads, dim = self._heads
        num_rows = len(step.positions)
        step_pieces = pieces.cut(step.segments, self._group, self.wide_tiling.queries, self._pieces_to_fill_gpu)
        positions = tables.upload(step.positions, np.int32)
        launches = self._launches(step_pieces, num_rows)

        # One tensor holds the rows' results, and then the partials of the rows that have several.
        partial_rows = step_pieces.partial_rows
        is_sole = np.bincount(partial_rows, minlength=num_rows)[partial_rows] == 1
        host_places = np.where(is_sole, partial_rows, num_rows + (~is_sole).cumsum() - 1)
        room = max_partials_in_graph(num_rows)
        places = tables.upload(host_places, np.int32, room=room)
        merging = Merging(tables, partial_rows, num_rows, host_places)
        num_places = num_rows + (room if tables.is_fixed else int((~is_sole).sum()))
        needs_merging = tables.is_fixed or is_sole.sum() < num_rows

        def attend(queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
            outputs = queries.new_empty((num_places, query_heads, dim))
            log_sums = queries.new_empty((num_places, query_heads), dtype=torch.float32)
            for piece_table, tiling, num_programs in launches:
                attention.attend_pieces[num_programs, kv_heads](
                    queries=queries,
                    all_keys=cache[0],
                    all_values=cache[1],
                    positions=positions,
                    pieces=piece_table,
                    places=places,
                    outputs=outputs,
                    log_sums=log_sums,
                    num_slots=cache.shape[2],
                    window=window,
                    # The kernel's softmax uses exp2, so the scores and their cap are multiplied by log2(e).
                    SCALE=_LOG2_E * dim**-0.5,
                    CAP=_LOG2_E * self._score_cap,
                    HEADS=query_heads,
                    GROUP=self._group,
                    DIM=dim,
                    DIM_BLOCK=self._dim_block,
                    QUERIES=tiling.queries,
                    KEYS=tiling.keys,
                    num_warps=tiling.warps,
                    num_stages=tiling.stages,
                    maxnreg=MAX_REGISTERS,
                )
            if needs_merging or sinks is not None:
                merging.into(outputs[:num_rows], outputs, log_sums, sinks)
            return outputs[:num_rows]

        return attend

    def _launches(self, step_pieces: pieces.Pieces, num_rows: int) -> list[_Launch]:
        """Upload the tables of the wide and of the narrow pieces, and return the launches that they need."""
        launches = []
        for table, tiling in ((step_pieces.wide, self.wide_tiling), (step_pieces.narrow, self._narrow_tiling)):
            if self._tables.is_fixed:
                # A CUDA graph always has both launches, and their grids must not depend on one step's pieces. Programs
                # loop over the pieces, so an estimate will do: one per tile of queries, but at most one per row. It is
                # raised if that would not fill the GPU.
                num_query_tiles = num_rows * self._group // max(tiling.queries, self._group)
                num_programs = max(num_query_tiles, self._pieces_to_fill_gpu)
            else:
                num_programs = len(table) - 1  # One per piece. The table's first row holds only the count.
            if num_programs > 0:
                piece_table = self._tables.upload(table, np.int32, room=max_partials_in_graph(num_rows))
                launches.append(_Launch(piece_table, tiling, num_programs))
        return launches
