"""Sampling's filters and random numbers. kernels/filters.py and streams.py say what they mean."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
WAYS = tl.constexpr(8)  # Thresholds tried in one pass, which settles three bits.


@triton.jit
def _weights_at(logits: tl.tensor, at: tl.tensor, peak: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.exp2((tl.load(logits + at, at < SIZE, float("-inf")).to(tl.float32) - peak) * scale)


@triton.jit
def _gather(
    logits: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    least: tl.tensor,
    found: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Copies the weights that reach `least`, and returns their number."""
    count = tl.zeros([], tl.int32)
    tl.debug_barrier()  # Threads read what others have written.
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        weights = _weights_at(logits, at, peak, scale, SIZE)
        is_kept = (weights >= least) & (at < SIZE)
        tl.store(found + count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, weights, is_kept)
        count += tl.sum(is_kept.to(tl.int32), 0)
    tl.debug_barrier()
    return count


@triton.jit
def _cutoff(
    found: tl.tensor, count: tl.tensor, bound: tl.tensor, COUNTS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The largest weight such that the number, or the mass, of those that reach it is over `bound`, or 0.

    Weights from 0 to 1 are ordered as their 30 bits are.
    """
    bits = tl.zeros([], tl.int32)
    for digit in range(10):
        thresholds = bits + (tl.arange(0, WAYS) << (27 - 3 * digit))
        measures = tl.zeros([WAYS, BLOCK], tl.float32)
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            weights = tl.load(found + at, at < count, 0.0)[None, :]
            reaches = weights.to(tl.int32, bitcast=True) >= thresholds[:, None]
            measures += tl.where(reaches, 1.0 if COUNTS else weights, 0.0)
        bits = tl.max(tl.where(tl.sum(measures, 1) > bound, thresholds, bits), 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def sampling_weights(
    all_logits: tl.tensor,
    filters: tl.tensor,
    outputs: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    FOUND_BLOCK: tl.constexpr,
) -> None:
    """A program takes one row. It gathers the few weights that could be a cutoff, in its output, and searches those."""
    row = tl.program_id(0).to(tl.int64)
    logits, output, own = all_logits + row * SIZE, outputs + row * SIZE, filters + 4 * row
    scale = LOG2_E / tl.maximum(tl.load(own), 1e-6)
    least, top_k, top_p = tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(logits + at, at < SIZE, float("-inf")).to(tl.float32))
    peak = tl.max(peaks, 0)

    if (top_k > 0) & (top_k < SIZE):
        count = _gather(logits, peak, scale, tl.maximum(least, 1e-5), output, SIZE, BLOCK)
        if count < top_k:
            count = _gather(logits, peak, scale, least, output, SIZE, BLOCK)
        least = tl.maximum(least, _cutoff(output, count, top_k - 0.5, True, FOUND_BLOCK))

    most_tied = tl.full([], SIZE, tl.float32)
    if top_p < 1:
        totals = tl.zeros([BLOCK], tl.float32)
        for first in range(0, SIZE, BLOCK):
            weights = _weights_at(logits, first + tl.arange(0, BLOCK), peak, scale, SIZE)
            totals += tl.where(weights >= least, weights, 0.0)
        total = tl.sum(totals, 0)
        allowed = top_p * total
        # The tokens below this bound hold too little, all together, to reach into the top p.
        count = _gather(logits, peak, scale, tl.maximum(least, 0.5 * (total - allowed) / SIZE), output, SIZE, BLOCK)
        cutoff = _cutoff(output, count, allowed, False, FOUND_BLOCK)
        before = tl.zeros([FOUND_BLOCK], tl.float32)
        for first in range(0, count, FOUND_BLOCK):
            place = first + tl.arange(0, FOUND_BLOCK)
            found = tl.load(output + place, place < count, 0.0)
            before += tl.where(found > cutoff, found, 0.0)
        if cutoff > 0:
            least, most_tied = cutoff, 1 + tl.maximum(allowed - tl.sum(before, 0), 0.0) / cutoff

    tl.debug_barrier()
    num_tied = tl.zeros([], tl.int32)
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        weights = _weights_at(logits, at, peak, scale, SIZE)
        is_tied = (weights == least).to(tl.int32)
        is_kept = (weights > least) | ((is_tied > 0) & (num_tied + tl.cumsum(is_tied, 0) <= most_tied))
        tl.store(output + at, tl.where(is_kept, weights, 0.0), at < SIZE)
        num_tied += tl.sum(is_tied, 0)


@triton.jit
def random_bits(
    streams: tl.tensor, jumps: tl.tensor, output: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    stream = streams + 4 * row + 0 * at
    state_high, state_low = _unsigned(stream, at < COUNT), _unsigned(stream + 1, at < COUNT)
    step_high, step_low = _unsigned(stream + 2, at < COUNT), _unsigned(stream + 3, at < COUNT)
    jump_high, jump_low = _unsigned(jumps + 2 * at, at < COUNT), _unsigned(jumps + 2 * at + 1, at < COUNT)
    low = step_low * jump_low + state_low
    high = tl.umulhi(step_low, jump_low) + step_high * jump_low + step_low * jump_high + state_high
    high += (low < state_low).to(tl.uint64)
    mixed, turn = high ^ low, high >> 58
    turned = (mixed >> turn) | (mixed << ((64 - turn) & 63))
    tl.store(output + row * COUNT + at, (turned >> 12).to(tl.int64), at < COUNT)


@triton.jit
def _unsigned(words: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    return tl.load(words, is_real, 0).to(tl.uint64, bitcast=True)
