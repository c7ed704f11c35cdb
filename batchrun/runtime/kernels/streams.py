"""A separate stream of random numbers for each generated sequence.

The numbers are the raw output of NumPy's PCG64, which is the same in every NumPy release.

For each draw, PCG64 updates a 128-bit state by s -> a·s + c. Let the "difference" d be the next state minus the current
one, so d = (a - 1)·s + c. Then the state after k draws is s + d·g(k), where g(k) = 1 + a + ... + a^(k-1). So any future
draw costs one multiplication, and many draws of many streams can be computed in parallel.

A stream is stored as four int64 words: the high and low halves of s, then those of d.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.requests import content_hash

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # The constant `a` in the module docstring.
_MODULUS = 1 << 128
_LOW_32_BITS = 0xFFFFFFFF
_LOW_52_BITS = (1 << 52) - 1
_SIGN_BIT = -(1 << 63)


class _Uint128(NamedTuple):
    """Unsigned 128-bit numbers, as two int64 arrays or tensors, whose arithmetic wraps around."""

    high: Any
    low: Any


def stream_key(seed: int, request_id: str, question_id: str | None, sample: int = 0) -> str:
    """Return the hash that seeds one generated sequence.

    Stored answers depend on this hash, so it must not change. That is why `sample` is left out of it when it is 0.
    """
    parts = [seed, request_id, question_id]
    if sample > 0:
        parts.append(sample)
    return content_hash(parts)


def seeded(key: str, num_drawn: int = 0) -> np.ndarray:
    """Return the stream [4] seeded by a hexadecimal key, after skipping its first `num_drawn` numbers."""
    generator = np.random.PCG64(int(key, 16)).advance(num_drawn)
    internals = generator.state["state"]
    state = internals["state"]
    difference = (_MULTIPLIER - 1) * state + internals["inc"]
    return _to_words([state, difference]).ravel()


@cache
def jumps(count: int) -> np.ndarray:
    """Return the jump table [count, 2]: the high and low words of g(1) to g(count)."""
    factors = []
    factor = 0
    for _ in range(count):
        factor = (factor * _MULTIPLIER + 1) % _MODULUS
        factors.append(factor)
    return _to_words(factors)


def advanced(streams: np.ndarray, count: int) -> np.ndarray:
    """Return the streams [rows, 4] as they will be after drawing `count` numbers each."""
    # The new state is d·g(count) + s, and the new difference is d·a^count + 0. Both are computed in one call,
    # stacked on a first axis whose index 0 is for the state and index 1 for the difference.
    (multiplier_to_count,) = _to_words([pow(_MULTIPLIER, count, _MODULUS)])
    factors = np.stack([jumps(count)[-1], multiplier_to_count])  # [2, high and low]
    states = streams[:, :2]
    terms = np.stack([states, np.zeros_like(states)])  # [2, rows, high and low]
    high, low = _multiply_add(
        _Uint128(streams[:, 2], streams[:, 3]),
        _Uint128(factors[:, 0, None], factors[:, 1, None]),
        _Uint128(terms[..., 0], terms[..., 1]),
    )
    return np.column_stack([high[0], low[0], high[1], low[1]])


def next_bits(streams: Any, jump_table: Any) -> Any:
    """Return the next `count` numbers [rows, count] of each stream, cut to their top 52 bits.

    `jump_table` is `jumps(count)`. The arguments may be NumPy arrays, or tensors on any device.
    """
    state_high, state_low, difference_high, difference_low = streams.T[..., None]
    high, low = _multiply_add(
        _Uint128(difference_high, difference_low),
        _Uint128(*jump_table.T),
        _Uint128(state_high, state_low),
    )
    # PCG64's output is the xor of the two halves, rotated right by the state's top six bits.
    xor_of_halves = high ^ low
    rotation = (high >> 58) & 63
    # `>>` on int64 fills the top with copies of the sign bit, so the mask keeps only the low 64 - rotation bits.
    shifted_down = (xor_of_halves >> rotation) & ~(-2 << (63 - rotation))
    # This shifts left by 64 - rotation in two steps, because a single shift by 64 would be undefined.
    wrapped_around = (xor_of_halves << (63 - rotation)) << 1
    return ((shifted_down | wrapped_around) >> 12) & _LOW_52_BITS


def _to_words(numbers: list[int]) -> np.ndarray:
    """Return the high and low words [numbers, 2] of Python integers, modulo 2^128."""
    words = [divmod(number % _MODULUS, 1 << 64) for number in numbers]
    return np.array(words, np.uint64).view(np.int64)


def _multiply_add(left: _Uint128, right: _Uint128, term: _Uint128) -> _Uint128:
    """Return left * right + term, modulo 2^128."""
    low = left.low * right.low + term.low
    carry = (low ^ _SIGN_BIT) < (term.low ^ _SIGN_BIT)  # Flipping the sign bits compares them as unsigned.
    high = _high_word_of_product(left.low, right.low) + left.high * right.low + left.low * right.high
    return _Uint128(high + term.high + carry, low)


def _high_word_of_product(left: Any, right: Any) -> Any:
    """Return the upper 64 bits of the unsigned product of two words, by long multiplication of their halves."""
    left_upper = _upper_half(left)
    left_lower = left & _LOW_32_BITS
    right_upper = _upper_half(right)
    right_lower = right & _LOW_32_BITS
    first_middle = left_upper * right_lower + _upper_half(left_lower * right_lower)
    second_middle = left_lower * right_upper + (first_middle & _LOW_32_BITS)
    return left_upper * right_upper + _upper_half(first_middle) + _upper_half(second_middle)


def _upper_half(word: Any) -> Any:
    return (word >> 32) & _LOW_32_BITS
