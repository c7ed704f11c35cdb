"""Hands out ranges of cache slots. One slot holds one token's keys and values in every layer."""

from bisect import bisect_left


class SlotAllocator:
    """First fit from the low end, so that on a CPU the pages above the high-water mark are never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_free = capacity
        self._free: list[tuple[int, int]] = [(0, capacity)]  # (start, end): sorted, never adjacent

    @property
    def largest_gap(self) -> int:
        return max((end - start for start, end in self._free), default=0)

    def take(self, count: int, room_for: int = 0) -> tuple[int, int]:
        """Takes up to `count` adjacent slots and returns (start, number taken).

        It prefers a gap of `room_for` slots, so that what is taken next can follow on. It gives fewer than
        `count` only when no gap is large enough.
        """
        wanted = max(count, room_for)
        index = next((i for i, (start, end) in enumerate(self._free) if end - start >= wanted), None)
        if index is None:
            index = max(range(len(self._free)), key=lambda i: self._free[i][1] - self._free[i][0])
        start, end = self._free[index]
        taken = min(count, end - start)
        self._free[index : index + 1] = [(start + taken, end)] if start + taken < end else []
        self.num_free -= taken
        return start, taken

    def give_back(self, start: int, count: int) -> None:
        end = start + count
        first = last = bisect_left(self._free, (start, end))
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        if first > 0 and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        self._free[first:last] = [(start, end)]
        self.num_free += count
