"""Gives the tree's runs their cache slots and recurrent states, and takes them back."""

from collections.abc import Container

from batchrun.runtime.scheduling.slots import SlotAllocator
from batchrun.runtime.scheduling.tree import NUM_STAGES, Run


class CacheManager:
    """With states, each placed run holds one, from which its children fork. Such a run is never split over gaps."""

    def __init__(self, num_slots: int, num_states: int) -> None:
        self.slots, self.states = SlotAllocator(num_slots), SlotAllocator(num_states)

    def can_place(self, leaves: list[Run], headroom: int) -> bool:
        """Whether their paths fit, and leave `headroom` slots free."""
        sizes = [run.size for leaf in leaves for run in leaf.lineage() if run.slot is None]
        if self.states.capacity and (len(sizes) > self.states.num_free or sum(sizes) > self.slots.largest_gap):
            return False
        return sum(sizes) + headroom <= self.slots.num_free

    def place(self, leaf: Run) -> int:
        """Gives slots to the runs of its path that lack them. Returns the number of tokens before those."""
        homeless = [run for run in leaf.lineage() if run.slot is None]
        needed, num_cached = sum(run.size for run in homeless), homeless[-1].position
        for run in reversed(homeless):
            while run.slot is None:
                start, taken = self.slots.take(run.size, room_for=needed)
                (run.split(taken) if taken < run.size else run).slot = start
                needed -= taken
            if self.states.capacity:
                run.state, _ = self.states.take(1)
        return num_cached

    def grow(self, leaf: Run, wanted: int) -> Run:
        """Adds up to `wanted` slots to a private run's path. Returns its new leaf, which goes on in the same state."""
        assert leaf.slot is not None
        start, taken = self.slots.take(wanted)
        if start == leaf.slot + leaf.size:
            leaf.size += taken
            return leaf
        position = leaf.position + leaf.size
        return Run(leaf, position, [], taken, leaf.origin, start, leaf.state, num_users=1, num_running=1)

    def release(self, run: Run) -> None:
        """Before its parent."""
        if run.slot is not None:
            self.slots.give_back(run.slot, run.size)
        if run.state is not None and not (run.parent and run.parent.state == run.state):
            self.states.give_back(run.state, 1)
        run.slot, run.state, run.num_computed = None, None, [0] * NUM_STAGES

    def evict(self, top: Run, kept: Container[Run] = ()) -> None:
        """Releases a run, and those below it that waiting sequences hold. They will be computed again."""
        stack = [top]
        while stack:
            run = stack.pop()
            stack += run.waiting
            if run not in kept:
                self.release(run)
