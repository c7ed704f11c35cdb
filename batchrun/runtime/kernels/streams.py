"""Each generation's own random numbers: the raw output of NumPy's PCG64, which is the same in every release.

PCG64 steps a 128-bit state s by s -> a·s + c. With d as the first difference, the state k steps on is s + d·g(k), where
g(k) = 1 + a + ... + a^(k-1). So any number of any stream is one multiplication away, and all are found at once.
A stream is four int64 words: the high and low halves of s, and those of d.
"""

from functools import cache
from itertools import accumulate, repeat
from typing import Any

import numpy as np

from batchrun.core.requests import content_hash

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 1 << 128
_HALF = 0xFFFFFFFF
_SIGN = -(1 << 63)

Wide = tuple[Any, Any]  # The high and low words of 128-bit numbers: int64 arrays or tensors, which wrap around.


def stream_key(seed: int, request_id: str, question_id: str | None, sample: int = 0) -> str:
    return content_hash([seed, request_id, question_id, *[sample] * (sample > 0)])


def seeded(key: str, num_drawn: int = 0) -> np.ndarray:
    generator = np.random.PCG64(int(key, 16)).advance(num_drawn).state["state"]
    return _words([generator["state"], (_MULTIPLIER - 1) * generator["state"] + generator["inc"]]).ravel()


@cache
def jumps(count: int) -> np.ndarray:
    """[count, 2]: g(1) to g(count)."""
    return _words(list(accumulate(repeat(1, count), lambda total, one: (total * _MULTIPLIER + one) % _MODULUS)))


def advanced(streams: np.ndarray, count: int) -> np.ndarray:
    """The streams [rows, 4] after `count` numbers."""
    # The new state and the new difference are both d times a factor, plus a term.
    factors = np.stack([jumps(count)[-1], *_words([pow(_MULTIPLIER, count, _MODULUS)])]).T[..., None]
    terms = np.stack([streams[:, :2], np.zeros_like(streams[:, :2])]).transpose(2, 0, 1)
    high, low = _multiply_add((streams[:, 2], streams[:, 3]), (factors[0], factors[1]), (terms[0], terms[1]))
    return np.column_stack([high[0], low[0], high[1], low[1]])


def next_bits(streams: Any, jump_table: Any) -> Any:
    """[rows, count]: the top 52 bits of each stream's next numbers. It takes arrays, or tensors on any device."""
    state_high, state_low, *difference = streams.T[..., None]
    high, low = _multiply_add((difference[0], difference[1]), tuple(jump_table.T), (state_high, state_low))
    mixed, turn = high ^ low, (high >> 58) & 63
    turned = ((mixed >> turn) & ~(-2 << (63 - turn))) | ((mixed << (63 - turn)) << 1)
    return (turned >> 12) & ((1 << 52) - 1)


def _words(numbers: list[int]) -> np.ndarray:
    return np.array([divmod(number % _MODULUS, 1 << 64) for number in numbers], np.uint64).view(np.int64)


def _multiply_add(left: Wide, right: Wide, term: Wide) -> Wide:
    low = left[1] * right[1] + term[1]
    carry = (low ^ _SIGN) < (term[1] ^ _SIGN)
    return _high_product(left[1], right[1]) + left[0] * right[1] + left[1] * right[0] + term[0] + carry, low


def _high_product(left: Any, right: Any) -> Any:
    """The upper word of the unsigned product."""

    def upper(word: Any) -> Any:
        return (word >> 32) & _HALF

    middle = upper(left) * (right & _HALF) + upper((left & _HALF) * (right & _HALF))
    return upper(left) * upper(right) + upper(middle) + upper((left & _HALF) * upper(right) + (middle & _HALF))
