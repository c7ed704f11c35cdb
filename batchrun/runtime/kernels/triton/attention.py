"""Attention over the token tree: one kernel for the pieces that pieces.py cuts, and one that joins their results."""

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that the difference of two is not NaN.


@triton.jit
def _attend_range(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    own_key: tl.tensor,
    window: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple:
    """Advances an online softmax, in base 2, over the keys from `begin` to `end`."""
    dims = tl.arange(0, DIM_BLOCK)
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        at = key[:, None] * DIM + dims[None, :]
        if MASKED or DIM != DIM_BLOCK:  # A slot past the end may never have been written, and so hold NaN.
            is_stored = (key < end)[:, None] & (dims < DIM)[None, :]
            key_block, value_block = tl.load(keys + at, is_stored, 0.0), tl.load(values + at, is_stored, 0.0)
        else:
            key_block, value_block = tl.load(keys + at), tl.load(values + at)
        scores = tl.dot(query, tl.trans(key_block), input_precision="ieee") * SCALE
        if CAP > 0:
            scores = 2 * CAP * tl.sigmoid(scores * (2 / CAP)) - CAP
        if MASKED:
            distance = own_key[:, None] - key[None, :]
            scores = tl.where((distance >= 0) & (distance < window) & (key < end)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(value_block.dtype), value_block, output * decay[:, None], input_precision="ieee")
    return peak, total, output


@triton.jit(do_not_specialize=["num_slots", "window"])
def attend_pieces(
    queries: tl.tensor,
    all_keys: tl.tensor,
    all_values: tl.tensor,
    positions: tl.tensor,
    pieces: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    num_slots: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The number of pieces is read from the table, so that one captured launch serves any step."""
    kv_head, dims = tl.program_id(1), tl.arange(0, DIM_BLOCK)
    for index in range(tl.program_id(0), tl.load(pieces), tl.num_programs(0)):
        piece = pieces + 6 * (index + 1)
        first_query, end_query, slot = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
        position, length, shift = tl.load(piece + 3), tl.load(piece + 4), tl.load(piece + 5)

        lane = first_query + tl.arange(0, QUERIES)
        real = tl.minimum(lane, end_query - 1)
        row, head = real // GROUP, kv_head * GROUP + real % GROUP
        query_at = (row.to(tl.int64) * HEADS + head)[:, None] * DIM + dims[None, :]
        query = tl.load(queries + query_at, (dims < DIM)[None, :], 0.0)
        start = (kv_head.to(tl.int64) * num_slots + slot) * DIM
        keys, values = all_keys + start, all_values + start

        own_key = tl.load(positions + row) - position
        earliest, latest = tl.min(own_key, 0), tl.max(own_key, 0)
        begin, end = tl.maximum(earliest - window + 1, 0), tl.minimum(latest + 1, length)
        whole_blocks = tl.maximum(tl.minimum(earliest + 1, length) - begin, 0) // KEYS
        clear = begin + tl.where(latest - window < begin, whole_blocks * KEYS, 0)  # Up to here, all see every key.

        peak, total = tl.full([QUERIES], NO_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
        output = tl.zeros([QUERIES, DIM_BLOCK], tl.float32)
        peak, total, output = _attend_range(
            query,
            keys,
            values,
            own_key,
            window,
            begin,
            clear,
            peak,
            total,
            output,
            SCALE,
            CAP,
            DIM,
            DIM_BLOCK,
            KEYS,
            False,
        )
        peak, total, output = _attend_range(
            query,
            keys,
            values,
            own_key,
            window,
            clear,
            end,
            peak,
            total,
            output,
            SCALE,
            CAP,
            DIM,
            DIM_BLOCK,
            KEYS,
            True,
        )

        total = tl.where(total == 0, 1.0, total)  # It saw no key, and its peak gives it no weight.
        partial = (row + shift).to(tl.int64) * HEADS + head
        tl.store(log_sums + partial, (peak + tl.log2(total)) * LN_2, lane < end_query)
        tl.store(
            outputs + partial[:, None] * DIM + dims[None, :],
            (output / total[:, None]).to(outputs.dtype.element_ty),
            (lane < end_query)[:, None] & (dims < DIM)[None, :],
        )


@triton.jit
def merge_partials(
    outputs: tl.tensor,
    log_sums: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    merged: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Row r's partials are `order[bounds[r] : bounds[r + 1]]`. A row with none, which is padding, gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    heads, dims = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, DIM_BLOCK)
    within, is_real = heads[:, None] * DIM + dims[None, :], (heads < HEADS)[:, None] & (dims < DIM)[None, :]
    peak, total = tl.full([HEAD_BLOCK], NO_SCORE, tl.float32), tl.zeros([HEAD_BLOCK], tl.float32)
    output = tl.zeros([HEAD_BLOCK, DIM_BLOCK], tl.float32)
    for index in range(tl.load(bounds + row), tl.load(bounds + row + 1)):
        partial = tl.load(order + index).to(tl.int64) * HEADS
        log_sum = tl.load(log_sums + partial + heads, heads < HEADS, 0.0)
        new_peak = tl.maximum(peak, log_sum)
        weight, decay = tl.exp(log_sum - new_peak), tl.exp(peak - new_peak)
        part = tl.load(outputs + partial * DIM + within, is_real, 0.0).to(tl.float32)
        peak, total, output = new_peak, total * decay + weight, output * decay[:, None] + part * weight[:, None]
    output = output / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(merged + row * HEADS * DIM + within, output.to(merged.dtype.element_ty), is_real)
