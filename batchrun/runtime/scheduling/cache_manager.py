"""Allocates KV cache slots to the nodes of the radix tree, and frees them. A slot holds one token's keys and values.

A node is "placed" once it has a contiguous range of slots. A "gap" is a contiguous range of free slots. A node that is
too large for every gap is split into several smaller nodes.

A model with recurrent layers also has a pool of recurrent states. Each placed node then holds one state, which its
children start from. Such a node is never split across gaps, since each part would need a state of its own.
"""

from collections.abc import Container

from batchrun.runtime.scheduling.slots import SlotAllocator
from batchrun.runtime.scheduling.tree import NUM_STAGES, RadixNode


class CacheManager:
    """Tracks which KV cache slots and recurrent states are in use. `num_states` is 0 without recurrent layers."""

    def __init__(self, num_slots: int, num_states: int) -> None:
        self.slots = SlotAllocator(num_slots)
        self.states = SlotAllocator(num_states)

    def can_place(self, leaves: list[RadixNode], headroom: int) -> bool:
        """Return whether the paths to these leaves fit, and leave `headroom` slots free."""
        unplaced_sizes = []
        for leaf in leaves:
            unplaced_sizes += [node.size for node in leaf.lineage() if node.slot is None]
        num_needed = sum(unplaced_sizes)

        if self.states.capacity:  # Each node then needs a state, and cannot be split across gaps.
            lacks_states = len(unplaced_sizes) > self.states.num_free
            if lacks_states or num_needed > self.slots.largest_gap:
                return False
        return num_needed + headroom <= self.slots.num_free

    def place(self, leaf: RadixNode) -> int:
        """Give slots to the nodes on a leaf's path that lack them. Return the number of tokens before those nodes."""
        unplaced = [node for node in leaf.lineage() if node.slot is None]
        num_needed = sum(node.size for node in unplaced)
        num_cached_tokens = unplaced[-1].position  # `lineage` goes upwards, so this is the topmost unplaced node.

        for node in reversed(unplaced):
            while node.slot is None:
                start, num_taken = self.slots.take(node.size, room_for=num_needed)
                if num_taken < node.size:
                    head = node.split(num_taken)
                    head.slot = start
                else:
                    node.slot = start
                num_needed -= num_taken
            if self.states.capacity:
                node.state, _ = self.states.take(1)
        return num_cached_tokens

    def grow(self, leaf: RadixNode, wanted: int) -> RadixNode:
        """Reserve up to `wanted` more slots after an unshared leaf, and return the path's new leaf.

        If the new slots are not adjacent to the leaf's, they become a child node that shares its recurrent state.
        """
        assert leaf.slot is not None
        start, num_taken = self.slots.take(wanted)
        if start == leaf.slot + leaf.size:
            leaf.size += num_taken
            return leaf
        return RadixNode(
            parent=leaf,
            position=leaf.position + leaf.size,
            tokens=[],
            size=num_taken,
            origin=leaf.origin,
            slot=start,
            state=leaf.state,
            num_users=1,
            num_running=1,
        )

    def release(self, node: RadixNode) -> None:
        """Free a node's slots and state. Release a node before its parent, since the two may share a state."""
        if node.slot is not None:
            self.slots.give_back(node.slot, node.size)
        if node.state is not None:
            shares_state_with_parent = node.parent is not None and node.parent.state == node.state
            if not shares_state_with_parent:
                self.states.give_back(node.state, 1)
        node.slot = None
        node.state = None
        node.num_computed = [0] * NUM_STAGES

    def evict(self, top: RadixNode, kept: Container[RadixNode] = ()) -> None:
        """Release `top` and its descendants on the paths of waiting sequences, except for the nodes in `kept`.

        The nodes stay in the tree, and are recomputed when a sequence that needs them is admitted.
        """
        stack = [top]
        while stack:
            node = stack.pop()
            stack.extend(node.waiting)
            if node not in kept:
                self.release(node)
