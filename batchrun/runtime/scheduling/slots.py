"""Hands out ranges of cache slots. One slot holds one token's keys and values in every layer."""

from bisect import bisect_left
from itertools import compress, count


class SlotAllocator:
    """First fit from the low end, so that on a CPU the pages above the high-water mark are never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_free = capacity
        # The gaps, in order and never adjacent. Two lists are searched at C speed.
        self._starts, self._sizes = [0], [capacity]

    @property
    def largest_gap(self) -> int:
        return max(self._sizes, default=0)

    def take(self, wanted: int, room_for: int = 0) -> tuple[int, int]:
        """Takes up to `wanted` adjacent slots and returns (start, number taken).

        It prefers a gap of `room_for` slots, so that what is taken next can follow on. It gives fewer than
        `wanted` only when no gap is large enough.
        """
        index = next(compress(count(), map(max(wanted, room_for).__le__, self._sizes)), None)
        if index is None:
            index = self._sizes.index(self.largest_gap)
        start, taken = self._starts[index], min(wanted, self._sizes[index])
        self._starts[index] += taken
        self._sizes[index] -= taken
        if not self._sizes[index]:
            del self._starts[index], self._sizes[index]
        self.num_free -= taken
        return start, taken

    def give_back(self, start: int, size: int) -> None:
        self.num_free += size
        first = last = bisect_left(self._starts, start)
        if last < len(self._starts) and self._starts[last] == start + size:
            size += self._sizes[last]
            last += 1
        if first > 0 and self._starts[first - 1] + self._sizes[first - 1] == start:
            first -= 1
            start, size = self._starts[first], size + self._sizes[first]
        self._starts[first:last], self._sizes[first:last] = [start], [size]
