"""Stops a task's template that would take all memory, or run without end.

Each check raises OverflowError, which `templates` turns into an error of the row at hand.
"""

from collections.abc import Iterable, Sized
from math import prod
from typing import Any

MAX_STEPS = 1_000_000  # Turns of loops, and calls, in one template for one row.
STEPS_OF_A_MACRO = 50  # A call of one takes about as long as this many turns.
MAX_CHARACTERS = 10_000_000  # Of a text that is repeated or padded.
_MAX_WRITTEN = 1 << 27  # Characters that loops and assignments make. Two of the largest documents fit.
_MAX_BITS = 14_000  # Python does not print a larger integer.


class Budget:
    """What one template has used so far on one row."""

    def __init__(self) -> None:
        self._steps = 0
        self._written = 0
        self._loop_lengths: list[int] = []  # Of the loops that are running, the outermost first.

    def enter_loop(self, items: Iterable[Any], depth: int) -> Iterable[Any]:
        """Count a loop's turns before it starts. The product tells at once what nested loops will come to."""
        sized = items if isinstance(items, Sized) else list(items)
        del self._loop_lengths[depth:]  # Any loop that was this deep, or deeper, has ended.
        self._loop_lengths.append(len(sized))
        self.take_steps(len(sized))
        if prod(self._loop_lengths) > MAX_STEPS:
            self.take_steps(MAX_STEPS)  # This raises.
        return sized

    def take_steps(self, count: int) -> None:
        """Count more steps, and raise OverflowError once there have been too many."""
        self._steps += count
        if self._steps > MAX_STEPS:
            raise OverflowError(f"its loops and calls would take over the limit of {MAX_STEPS:,} steps")

    def count_text(self, value: Any) -> Any:
        """Return the value, having counted its characters."""
        if isinstance(value, str):
            self._written += len(value)
        if self._written > _MAX_WRITTEN:
            raise OverflowError(f"it would write over the limit of {_MAX_WRITTEN:,} characters")
        return value


def check_size(characters: int) -> None:
    """Raise OverflowError for a text or a list that is about to be made, if it is too large."""
    if characters > MAX_CHARACTERS:
        raise OverflowError(f"it would make a text or a list of over the limit of {MAX_CHARACTERS:,} characters")


def check_product(left: Any, right: Any) -> None:
    """Raise OverflowError if `left * right` would be too large."""
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    for repeated, count in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(count, int) and count > 1:
            check_size(len(str(repeated)) * count)


def check_power(base: Any, exponent: Any) -> None:
    """Raise OverflowError if `base ** exponent` would be too large."""
    if isinstance(base, int) and isinstance(exponent, int):
        log2_of_base = abs(base).bit_length() - 1
        _check_bits(log2_of_base * exponent)


def _check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise OverflowError(f"it would make a number of over the limit of {_MAX_BITS:,} bits")
