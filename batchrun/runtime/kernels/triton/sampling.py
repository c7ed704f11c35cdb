"""Sampling's filters and random numbers. kernels/filters.py and kernels/streams.py define them.

A token's weight is its probability, scaled so that the largest is 1. Each filter comes down to a least weight. That is
searched for among the few candidates that could be it, so nothing is sorted.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_TEMPERATURE = tl.constexpr(1e-6)
LIKELY_WEIGHT = tl.constexpr(1e-5)  # Usually, more than top_k tokens weigh as much as this.
THRESHOLDS_PER_PASS = tl.constexpr(8)  # Trying so many settles three bits.


@triton.jit
def _weights_of(
    logits: tl.tensor, tokens: tl.tensor, peak: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Return the weights of these tokens, with zeros past the end of the vocabulary."""
    return tl.exp2((tl.load(logits + tokens, tokens < SIZE, float("-inf")).to(tl.float32) - peak) * scale)


@triton.jit
def _gather(
    logits: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    min_weight: tl.tensor,
    candidates: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Copy the weights that reach `min_weight` to `candidates`, and return their number."""
    count = tl.zeros([], tl.int32)
    tl.debug_barrier()  # Threads read what others have written.
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        weights = _weights_of(logits, tokens, peak, scale, SIZE)
        is_kept = (weights >= min_weight) & (tokens < SIZE)
        tl.store(candidates + count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, weights, is_kept)
        count += tl.sum(is_kept.to(tl.int32), 0)
    tl.debug_barrier()
    return count


@triton.jit
def _cutoff(
    candidates: tl.tensor, count: tl.tensor, bound: tl.tensor, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the largest weight such that the number, or else the mass, of those that reach it is over `bound`, or 0.

    Weights from 0 to 1 are ordered as their 30 bits are. Those are found as ten digits of three bits, from the top.
    """
    cutoff_bits = tl.zeros([], tl.int32)
    for digit in range(10):
        thresholds = cutoff_bits + (tl.arange(0, THRESHOLDS_PER_PASS) << (27 - 3 * digit))
        measures = tl.zeros([THRESHOLDS_PER_PASS, BLOCK], tl.float32)
        for first in range(0, count, BLOCK):
            indices = first + tl.arange(0, BLOCK)
            weights = tl.load(candidates + indices, indices < count, 0.0)[None, :]
            reaches = weights.to(tl.int32, bitcast=True) >= thresholds[:, None]
            measures += tl.where(reaches, 1.0 if BY_COUNT else weights, 0.0)
        cutoff_bits = tl.max(tl.where(tl.sum(measures, 1) > bound, thresholds, cutoff_bits), 0)
    return cutoff_bits.to(tl.float32, bitcast=True)


@triton.jit
def sampling_weights(
    all_logits: tl.tensor,  # [rows, SIZE]
    all_filters: tl.tensor,  # [rows, 4]: temperature, min-p, top-k and top-p.
    outputs: tl.tensor,  # [rows, SIZE]
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CANDIDATE_BLOCK: tl.constexpr,
) -> None:
    """Write the filtered weights. A program takes one row, and keeps its candidates in its output until the end."""
    row = tl.program_id(0).to(tl.int64)
    logits = all_logits + row * SIZE
    output = outputs + row * SIZE
    filters = all_filters + 4 * row
    scale = LOG2_E / tl.maximum(tl.load(filters), MIN_TEMPERATURE)
    min_weight = tl.load(filters + 1)
    top_k = tl.load(filters + 2)
    top_p = tl.load(filters + 3)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(logits + tokens, tokens < SIZE, float("-inf")).to(tl.float32))
    peak = tl.max(peaks, 0)

    if (top_k > 0) & (top_k < SIZE):
        count = _gather(logits, peak, scale, tl.maximum(min_weight, LIKELY_WEIGHT), output, SIZE, BLOCK)
        if count < top_k:
            count = _gather(logits, peak, scale, min_weight, output, SIZE, BLOCK)
        kth_weight = _cutoff(output, count, bound=top_k - 0.5, BY_COUNT=True, BLOCK=CANDIDATE_BLOCK)
        min_weight = tl.maximum(min_weight, kth_weight)

    max_tied = tl.full([], SIZE, tl.float32)  # Of the tokens that weigh exactly `min_weight`, so many are kept.
    if top_p < 1:
        totals = tl.zeros([BLOCK], tl.float32)
        for first in range(0, SIZE, BLOCK):
            weights = _weights_of(logits, first + tl.arange(0, BLOCK), peak, scale, SIZE)
            totals += tl.where(weights >= min_weight, weights, 0.0)
        total = tl.sum(totals, 0)
        allowed_mass = top_p * total
        # The tokens below this bound hold too little, all together, to reach into the top p.
        bound = 0.5 * (total - allowed_mass) / SIZE
        count = _gather(logits, peak, scale, tl.maximum(min_weight, bound), output, SIZE, BLOCK)
        cutoff = _cutoff(output, count, bound=allowed_mass, BY_COUNT=False, BLOCK=CANDIDATE_BLOCK)
        mass_above = tl.zeros([CANDIDATE_BLOCK], tl.float32)
        for first in range(0, count, CANDIDATE_BLOCK):
            indices = first + tl.arange(0, CANDIDATE_BLOCK)
            candidates = tl.load(output + indices, indices < count, 0.0)
            mass_above += tl.where(candidates > cutoff, candidates, 0.0)
        if cutoff > 0:
            min_weight = cutoff
            max_tied = 1 + tl.maximum(allowed_mass - tl.sum(mass_above, 0), 0.0) / cutoff

    tl.debug_barrier()  # The candidates are overwritten next.
    num_tied = tl.zeros([], tl.int32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        weights = _weights_of(logits, tokens, peak, scale, SIZE)
        is_tied = (weights == min_weight).to(tl.int32)
        is_above = weights > min_weight
        is_kept_tie = (is_tied > 0) & (num_tied + tl.cumsum(is_tied, 0) <= max_tied)
        is_kept = is_above | is_kept_tie
        tl.store(output + tokens, tl.where(is_kept, weights, 0.0), tokens < SIZE)
        num_tied += tl.sum(is_tied, 0)


@triton.jit
def random_bits(
    streams: tl.tensor, jumps: tl.tensor, output: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write the top 52 bits [rows, COUNT] of the next numbers of streams [rows, 4]. A program takes BLOCK of a row."""
    row = tl.program_id(0).to(tl.int64)
    draws = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    stream = streams + 4 * row + 0 * draws  # The last term makes this a block, with the same pointer for each draw.
    state_high = _load_unsigned(stream, draws < COUNT)
    state_low = _load_unsigned(stream + 1, draws < COUNT)
    difference_high = _load_unsigned(stream + 2, draws < COUNT)
    difference_low = _load_unsigned(stream + 3, draws < COUNT)
    jump_high = _load_unsigned(jumps + 2 * draws, draws < COUNT)
    jump_low = _load_unsigned(jumps + 2 * draws + 1, draws < COUNT)

    # Each draw's state is difference * jump + state, in 128 bits.
    low = difference_low * jump_low + state_low
    high = tl.umulhi(difference_low, jump_low) + difference_high * jump_low + difference_low * jump_high + state_high
    high += (low < state_low).to(tl.uint64)
    # PCG64's output is the xor of the two halves, rotated right by the state's top six bits.
    folded = high ^ low
    rotation = high >> 58
    numbers = (folded >> rotation) | (folded << ((64 - rotation) & 63))
    tl.store(output + row * COUNT + draws, (numbers >> 12).to(tl.int64), draws < COUNT)


@triton.jit
def _load_unsigned(words: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    return tl.load(words, is_real, 0).to(tl.uint64, bitcast=True)
