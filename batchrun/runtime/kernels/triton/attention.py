"""Triton kernels for attention over sequences that share prefixes.

A row is one token of the forward pass, and a query is one row under one query head. pieces.py cuts the work into
pieces, each a range of queries against a range of keys in the KV cache. `attend_pieces` computes a partial result (a
"partial") for each row of each piece, with the log-sum-exp of its scores. `merge_partials` then combines each row's
partials. A row that has only one writes it straight to the output, and needs no merging. A size that ends in _BLOCK is
the power of two that Triton works on, and the excess is masked.
"""

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
NO_SCORE = tl.constexpr(-1e30)  # The initial running maximum. With -inf, subtracting two maxima could give NaN.
PIECE_FIELDS = tl.constexpr(6)  # The number of columns in a table of pieces. See `Pieces` in pieces.py.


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
    """Advance an online softmax, in base 2, over the keys from `begin` to `end`, and return its new state.

    The state is each query's largest score `peak`, the `total` of its weights, and its weighted sum of values `output`.
    `own_key` [queries] is each query's position minus that of key 0, so the query may see the keys up to that index.
    MASKED applies the causal mask and the sliding window. Without it, every query must see every key of the range.
    """
    dims = tl.arange(0, DIM_BLOCK)
    for first_key in range(begin, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        offsets = key[:, None] * DIM + dims[None, :]
        if MASKED or DIM != DIM_BLOCK:  # A slot past the end may never have been written, and so hold NaN.
            is_stored = (key < end)[:, None] & (dims < DIM)[None, :]
            key_block = tl.load(keys + offsets, is_stored, 0.0)
            value_block = tl.load(values + offsets, is_stored, 0.0)
        else:
            key_block = tl.load(keys + offsets)
            value_block = tl.load(values + offsets)
        scores = tl.dot(query, tl.trans(key_block), input_precision="ieee") * SCALE
        if CAP > 0:  # This is CAP * tanh(scores / CAP).
            scores = 2 * CAP * tl.sigmoid(scores * (2 / CAP)) - CAP
        if MASKED:
            distance = own_key[:, None] - key[None, :]
            is_seen = (distance >= 0) & (distance < window) & (key < end)[None, :]
            scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(value_block.dtype), value_block, output * decay[:, None], input_precision="ieee")
    return peak, total, output


@triton.jit(do_not_specialize=["num_slots", "window"])
def attend_pieces(
    queries: tl.tensor,  # [rows, HEADS, DIM]
    all_keys: tl.tensor,  # [kv_heads, num_slots, DIM]
    all_values: tl.tensor,  # [kv_heads, num_slots, DIM]
    positions: tl.tensor,  # [rows]
    pieces: tl.tensor,  # [1 + pieces, PIECE_FIELDS]. Row 0 holds the number of pieces.
    places: tl.tensor,  # [partials]: where each partial goes in the next two.
    outputs: tl.tensor,  # [places, HEADS, DIM]
    log_sums: tl.tensor,  # [places, HEADS]
    num_slots: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,  # log2(e) / sqrt(DIM), so that the softmax can use exp2.
    CAP: tl.constexpr,  # The soft cap on scores, also multiplied by log2(e), or 0 for none.
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # The number of query heads that share a KV head.
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,  # The maximum number of queries in a piece.
    KEYS: tl.constexpr,  # The number of keys per loop iteration.
) -> None:
    """Write the partial results of every piece. Each program handles a share of the pieces, for one KV head.

    The number of pieces is read from the table, so that a CUDA graph can replay the launch with any number of them.
    """
    kv_head = tl.program_id(1)
    dims = tl.arange(0, DIM_BLOCK)
    for piece_index in range(tl.program_id(0), tl.load(pieces), tl.num_programs(0)):
        piece = pieces + PIECE_FIELDS * (piece_index + 1)
        first_query = tl.load(piece)
        end_query = tl.load(piece + 1)
        slot = tl.load(piece + 2)
        position = tl.load(piece + 3)
        length = tl.load(piece + 4)

        # Queries are numbered row * GROUP + (index of the head among those that share this KV head).
        query_number = first_query + tl.arange(0, QUERIES)
        real_query = tl.minimum(query_number, end_query - 1)  # Padding repeats the last query.
        row = real_query // GROUP
        head = kv_head * GROUP + real_query % GROUP
        query_offsets = (row.to(tl.int64) * HEADS + head)[:, None] * DIM + dims[None, :]
        query = tl.load(queries + query_offsets, (dims < DIM)[None, :], 0.0)
        partial_shift = tl.load(piece + 5)  # Adding this to a row gives the index of its partial.
        place = tl.load(places + row + partial_shift)
        cache_offset = (kv_head.to(tl.int64) * num_slots + slot) * DIM
        keys = all_keys + cache_offset
        values = all_values + cache_offset

        # Only the keys from `begin` to `end` are visible to any query. Those before `unmasked_end` are visible to all
        # queries, so they need no mask.
        own_key = tl.load(positions + row) - position
        earliest = tl.min(own_key, 0)
        latest = tl.max(own_key, 0)
        begin = tl.maximum(earliest - window + 1, 0)
        end = tl.minimum(latest + 1, length)
        whole_blocks = tl.maximum(tl.minimum(earliest + 1, length) - begin, 0) // KEYS
        # If the latest query's window has already moved past `begin`, every block is masked.
        unmasked_end = begin + tl.where(latest - window < begin, whole_blocks * KEYS, 0)

        peak = tl.full([QUERIES], NO_SCORE, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        output = tl.zeros([QUERIES, DIM_BLOCK], tl.float32)
        peak, total, output = _attend_range(
            query,
            keys,
            values,
            own_key,
            window,
            begin=begin,
            end=unmasked_end,
            peak=peak,
            total=total,
            output=output,
            SCALE=SCALE,
            CAP=CAP,
            DIM=DIM,
            DIM_BLOCK=DIM_BLOCK,
            KEYS=KEYS,
            MASKED=False,
        )
        peak, total, output = _attend_range(
            query,
            keys,
            values,
            own_key,
            window,
            begin=unmasked_end,
            end=end,
            peak=peak,
            total=total,
            output=output,
            SCALE=SCALE,
            CAP=CAP,
            DIM=DIM,
            DIM_BLOCK=DIM_BLOCK,
            KEYS=KEYS,
            MASKED=True,
        )

        # Avoid dividing by zero for a query that saw no key. Its peak is still NO_SCORE, so the merge ignores it.
        total = tl.where(total == 0, 1.0, total)
        partial = place.to(tl.int64) * HEADS + head
        tl.store(log_sums + partial, (peak + tl.log2(total)) * LN_2, query_number < end_query)
        tl.store(
            outputs + partial[:, None] * DIM + dims[None, :],
            (output / total[:, None]).to(outputs.dtype.element_ty),
            (query_number < end_query)[:, None] & (dims < DIM)[None, :],
        )


@triton.jit
def merge_partials(
    outputs: tl.tensor,  # [partials, HEADS, DIM]
    log_sums: tl.tensor,  # [partials, HEADS]
    bounds: tl.tensor,  # [rows + 1]
    order: tl.tensor,  # [partials]
    sinks: tl.tensor,  # [HEADS]
    merged: tl.tensor,  # [rows, HEADS, DIM]. It may be the start of `outputs`.
    HAS_SINKS: tl.constexpr,
    SKIPS_SOLE: tl.constexpr,  # Whether a row with one partial already has it in `merged`.
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Combine each row's partials, as kernels/merge.py does. Each program handles HEAD_BLOCK heads of one row.

    Row r's partials are `order[bounds[r] : bounds[r + 1]]`. A padding row has none, and gets zeros.
    """
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    dims = tl.arange(0, DIM_BLOCK)
    offsets = heads[:, None] * DIM + dims[None, :]
    is_real = (heads < HEADS)[:, None] & (dims < DIM)[None, :]
    first_index = tl.load(bounds + row)
    end_index = tl.load(bounds + row + 1)
    if SKIPS_SOLE:  # noqa: SIM102  Triton decides the outer condition when it compiles.
        if end_index - first_index == 1:
            return
    peak = tl.full([HEAD_BLOCK], NO_SCORE, tl.float32)
    total = tl.zeros([HEAD_BLOCK], tl.float32)
    if HAS_SINKS:  # A sink is like a partial whose output is zero.
        peak = tl.load(sinks + heads, heads < HEADS, 0.0)
        total += 1.0
    output = tl.zeros([HEAD_BLOCK, DIM_BLOCK], tl.float32)
    for index in range(first_index, end_index):
        first_head = tl.load(order + index).to(tl.int64) * HEADS
        log_sum = tl.load(log_sums + first_head + heads, heads < HEADS, 0.0)
        new_peak = tl.maximum(peak, log_sum)
        weight = tl.exp(log_sum - new_peak)
        decay = tl.exp(peak - new_peak)
        partial = tl.load(outputs + first_head * DIM + offsets, is_real, 0.0).to(tl.float32)
        peak = new_peak
        total = total * decay + weight
        output = output * decay[:, None] + partial * weight[:, None]
    output = output / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(merged + row * HEADS * DIM + offsets, output.to(merged.dtype.element_ty), is_real)
