"""Limits that stop a task's Jinja template from exhausting memory or running forever.

Each check raises OverflowError, which `templates.py` reports as an error for the current row.
"""

from collections.abc import Iterable, Sized
from math import prod
from typing import Any

MAX_STEPS = 1_000_000  # This limits one template on one row. A step is a loop iteration or a function call.
STEPS_OF_A_MACRO = 50  # A macro call counts as this many steps, since it takes about as long as that many iterations.
MAX_CHARACTERS = 10_000_000  # This limits the size of a string or a list that is built by repeating or padding.
# This limits the total characters produced inside loops and macros. It is twice the size limit of a document (64 MiB).
_MAX_WRITTEN = 1 << 27
_MAX_BITS = 14_000  # This is just under 4,300 decimal digits, beyond which Python refuses to print an integer.


class Budget:
    """Counts the steps and the characters that one template has used on one row."""

    def __init__(self) -> None:
        self._steps = 0
        self._written = 0
        self._loop_lengths: list[int] = []  # These are the lengths of the running loops, the outermost first.

    def enter_loop(self, items: Iterable[Any], depth: int) -> Iterable[Any]:
        """Count a loop's iterations before it starts, and return its items. `depth` is 0 for an outermost loop."""
        sized = items if isinstance(items, Sized) else list(items)
        del self._loop_lengths[depth:]  # Any loop that was this deep, or deeper, has ended.
        self._loop_lengths.append(len(sized))
        self.take_steps(len(sized))
        # The product predicts the total iterations of the nested loops, so they can fail now instead of running first.
        if prod(self._loop_lengths) > MAX_STEPS:
            self.take_steps(MAX_STEPS)  # This exceeds the budget, and so raises the usual error.
        return sized

    def take_steps(self, count: int) -> None:
        """Count more steps, and raise OverflowError once there have been too many."""
        self._steps += count
        if self._steps > MAX_STEPS:
            raise OverflowError(f"its loops and calls would take over the limit of {MAX_STEPS:,} steps")

    def count_text(self, value: Any) -> Any:
        """Add a string's length to the total, and return the value. Raise OverflowError once the total is too large."""
        if isinstance(value, str):
            self._written += len(value)
        if self._written > _MAX_WRITTEN:
            raise OverflowError(f"it would write over the limit of {_MAX_WRITTEN:,} characters")
        return value


def check_size(characters: int) -> None:
    """Raise OverflowError if a string or a list of this length would be too large to build."""
    if characters > MAX_CHARACTERS:
        raise OverflowError(f"it would make a text or a list of over the limit of {MAX_CHARACTERS:,} characters")


def check_product(left: Any, right: Any) -> None:
    """Raise OverflowError if `left * right` would be too large."""
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    for repeated, count in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(count, int) and count > 1:
            # `str` measures a list by its printed length, which includes the size of its items.
            check_size(len(str(repeated)) * count)


def check_power(base: Any, exponent: Any) -> None:
    """Raise OverflowError if `base ** exponent` would be too large."""
    if isinstance(base, int) and isinstance(exponent, int):
        log2_of_base = abs(base).bit_length() - 1
        _check_bits(log2_of_base * exponent)


def _check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise OverflowError(f"it would make a number of over the limit of {_MAX_BITS:,} bits")
