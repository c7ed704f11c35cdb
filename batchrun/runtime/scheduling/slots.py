"""The allocator of the KV cache.

The KV cache is a long row of slots, and one slot holds one token's keys and values in every layer. There are no pages:
slots are handed out as contiguous ranges of any size, so attention can read a range as one slice. The slots of
recurrent states are handed out in the same way, one at a time. A range of free slots is called a gap.

`cache_manager.py` owns the allocators, and decides which radix node gets which slots.
"""

from bisect import bisect_left
from itertools import compress, count


class SlotAllocator:
    """Hands out ranges of slots, and takes them back.

    It picks the lowest gap that fits, so that on a CPU the memory above the highest slot ever used is never touched.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_free = capacity
        # The free ranges, in order and never adjacent. Two plain lists can be searched at C speed.
        self._gap_starts = [0]
        self._gap_sizes = [capacity]

    @property
    def largest_gap(self) -> int:
        return max(self._gap_sizes, default=0)

    def take(self, wanted: int, room_for: int = 0) -> tuple[int, int]:
        """Take up to `wanted` adjacent slots. Return the first of them, and how many were taken.

        A gap of at least `room_for` slots is preferred, so that the caller's next allocations can be adjacent to this
        one. Failing that, the largest gap is used. Fewer than `wanted` are taken only if that gap is too small.
        """
        gap = self._first_gap_of_at_least(max(wanted, room_for))
        if gap is None:
            gap = self._gap_sizes.index(self.largest_gap)

        start = self._gap_starts[gap]
        num_taken = min(wanted, self._gap_sizes[gap])
        self._gap_starts[gap] += num_taken
        self._gap_sizes[gap] -= num_taken
        if not self._gap_sizes[gap]:
            del self._gap_starts[gap]
            del self._gap_sizes[gap]
        self.num_free -= num_taken
        return start, num_taken

    def give_back(self, start: int, size: int) -> None:
        """Free a range of slots, and merge it with the gaps that it touches."""
        self.num_free += size
        starts = self._gap_starts
        sizes = self._gap_sizes

        # The gaps in [first:stop] are replaced by the merged one.
        first = stop = bisect_left(starts, start)
        if stop < len(starts) and starts[stop] == start + size:
            size += sizes[stop]
            stop += 1
        if first > 0 and starts[first - 1] + sizes[first - 1] == start:
            first -= 1
            start = starts[first]
            size += sizes[first]
        starts[first:stop] = [start]
        sizes[first:stop] = [size]

    def _first_gap_of_at_least(self, size: int) -> int | None:
        """Return the index of the first gap with `size` slots or more. `map` and `compress` loop at C speed."""
        is_large_enough = map(size.__le__, self._gap_sizes)  # This yields `size <= gap_size` for each gap.
        large_gap_indices = compress(count(), is_large_enough)
        return next(large_gap_indices, None)
