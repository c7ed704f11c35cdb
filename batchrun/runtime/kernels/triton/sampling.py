"""Triton kernels for sampling: the filters and the random numbers. See kernels/filters.py and kernels/streams.py.

A token's "weight" is its probability, scaled so that the largest is 1, and "mass" is a sum of weights. Min-p, top-k and
top-p each amount to a cut-off: the smallest weight that is kept. To find it without sorting, the kernel collects the
few weights that are large enough to matter (the "candidates"), and runs a radix search over them.

SIZE is the size of the vocabulary, and `peak` is a row's largest logit.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_TEMPERATURE = tl.constexpr(1e-6)
# Top-k first looks only at weights of at least this much, since there are usually more than top_k of them.
LIKELY_WEIGHT = tl.constexpr(1e-5)
THRESHOLDS_PER_PASS = tl.constexpr(8)  # Testing 8 thresholds in a pass determines 3 bits of the cut-off.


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
    """Copy the weights of at least `min_weight` to the start of `candidates`, and return how many there are."""
    count = tl.zeros([], tl.int32)
    tl.debug_barrier()  # Threads share `candidates`, so they synchronise before and after it is written.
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
    """Return the largest w such that the candidates >= w sum to more than `bound`, or 0 if there is no such w.

    With BY_COUNT, the candidates are counted instead of summed.

    Floats from 0 to 1 use only their low 30 bits, and sort in the same order as those bits. The search finds w in ten
    passes of 3 bits each, starting with bits 27 to 29.
    """
    cutoff_bits = tl.zeros([], tl.int32)
    for digit in range(10):
        thresholds = cutoff_bits + (tl.arange(0, THRESHOLDS_PER_PASS) << (27 - 3 * digit))
        counts_or_masses = tl.zeros([THRESHOLDS_PER_PASS, BLOCK], tl.float32)
        for first in range(0, count, BLOCK):
            indices = first + tl.arange(0, BLOCK)
            weights = tl.load(candidates + indices, indices < count, 0.0)[None, :]
            meets_threshold = weights.to(tl.int32, bitcast=True) >= thresholds[:, None]
            counts_or_masses += tl.where(meets_threshold, 1.0 if BY_COUNT else weights, 0.0)
        # Keep the highest threshold whose count or mass still exceeds the bound.
        cutoff_bits = tl.max(tl.where(tl.sum(counts_or_masses, 1) > bound, thresholds, cutoff_bits), 0)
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
    """Write the filtered weights. Each program handles one row, and uses its output as scratch space for candidates."""
    row = tl.program_id(0).to(tl.int64)
    logits = all_logits + row * SIZE
    output = outputs + row * SIZE
    filters = all_filters + 4 * row
    scale = LOG2_E / tl.maximum(tl.load(filters), MIN_TEMPERATURE)
    min_weight = tl.load(filters + 1)  # The cut-off starts as min-p. Top-k and top-p may raise it.
    top_k = tl.load(filters + 2)
    top_p = tl.load(filters + 3)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, SIZE, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(logits + tokens, tokens < SIZE, float("-inf")).to(tl.float32))
    peak = tl.max(peaks, 0)

    if (top_k > 0) & (top_k < SIZE):
        count = _gather(logits, peak, scale, tl.maximum(min_weight, LIKELY_WEIGHT), output, SIZE, BLOCK)
        if count < top_k:  # There were too few candidates, so take every weight that min-p allows.
            count = _gather(logits, peak, scale, min_weight, output, SIZE, BLOCK)
        # A count above top_k - 0.5 is a count of at least top_k.
        kth_weight = _cutoff(output, count, bound=top_k - 0.5, BY_COUNT=True, BLOCK=CANDIDATE_BLOCK)
        min_weight = tl.maximum(min_weight, kth_weight)

    # The number of tokens to keep among those that weigh exactly `min_weight`, lowest ids first. Only top-p limits it.
    max_tied = tl.full([], SIZE, tl.float32)
    if top_p < 1:
        totals = tl.zeros([BLOCK], tl.float32)
        for first in range(0, SIZE, BLOCK):
            weights = _weights_of(logits, first + tl.arange(0, BLOCK), peak, scale, SIZE)
            totals += tl.where(weights >= min_weight, weights, 0.0)
        total = tl.sum(totals, 0)
        allowed_mass = top_p * total
        # Even SIZE tokens of this weight would hold only half the mass outside the top p, so the cut-off is higher.
        negligible_weight = 0.5 * (total - allowed_mass) / SIZE
        count = _gather(logits, peak, scale, tl.maximum(min_weight, negligible_weight), output, SIZE, BLOCK)
        cutoff = _cutoff(output, count, bound=allowed_mass, BY_COUNT=False, BLOCK=CANDIDATE_BLOCK)
        mass_above = tl.zeros([CANDIDATE_BLOCK], tl.float32)
        for first in range(0, count, CANDIDATE_BLOCK):
            indices = first + tl.arange(0, CANDIDATE_BLOCK)
            candidates = tl.load(output + indices, indices < count, 0.0)
            mass_above += tl.where(candidates > cutoff, candidates, 0.0)
        if cutoff > 0:
            min_weight = cutoff
            # The first tied token is always kept, and one more for each whole `cutoff` that fits in the remaining mass.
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
    """Write the next COUNT numbers [rows, COUNT] of each PCG64 stream, cut to their top 52 bits.

    `streams` [rows, 4] holds each stream's 128-bit state, and the difference between that and its next state. `jumps`
    [COUNT, 2] holds a 128-bit factor for each draw. Each program handles BLOCK draws of one stream.
    """
    row = tl.program_id(0).to(tl.int64)
    draws = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    stream = streams + 4 * row + 0 * draws  # Adding `0 * draws` broadcasts the pointer to the shape of `draws`.
    state_high = _load_unsigned(stream, draws < COUNT)
    state_low = _load_unsigned(stream + 1, draws < COUNT)
    difference_high = _load_unsigned(stream + 2, draws < COUNT)
    difference_low = _load_unsigned(stream + 3, draws < COUNT)
    jump_high = _load_unsigned(jumps + 2 * draws, draws < COUNT)
    jump_low = _load_unsigned(jumps + 2 * draws + 1, draws < COUNT)

    # Each draw's state is difference * jump + state, in 128 bits.
    low = difference_low * jump_low + state_low
    high = tl.umulhi(difference_low, jump_low) + difference_high * jump_low + difference_low * jump_high + state_high
    high += (low < state_low).to(tl.uint64)  # Add the carry from the low word.
    # PCG64's output is the xor of the two halves, rotated right by the state's top six bits.
    xor_of_halves = high ^ low
    rotation = high >> 58
    numbers = (xor_of_halves >> rotation) | (xor_of_halves << ((64 - rotation) & 63))
    tl.store(output + row * COUNT + draws, (numbers >> 12).to(tl.int64), draws < COUNT)


@triton.jit
def _load_unsigned(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(words, mask, 0).to(tl.uint64, bitcast=True)
