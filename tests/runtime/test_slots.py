"""Tests the KV cache's slot allocator against a plain set of free slots. A slot is the space for one token."""

import random

from batchrun.runtime.scheduling.slots import SlotAllocator


def allocate_random_range(allocator, free_slots, rng):
    """Allocate a range of random size, check that its slots were free, and return its start and size."""
    wanted = rng.randint(1, 25)
    has_large_enough_gap = any(free_slots.issuperset(range(start, start + wanted)) for start in free_slots)
    # `room_for` only makes the allocator prefer a larger free range, so it must not affect how many slots are taken.
    start, num_taken = allocator.take(wanted, room_for=rng.randint(0, 40))
    if has_large_enough_gap:
        assert num_taken == wanted
    else:
        assert 0 < num_taken < wanted
    assert free_slots.issuperset(range(start, start + num_taken))
    return start, num_taken


def test_no_slot_is_allocated_twice_or_lost():
    for seed in range(200):
        rng = random.Random(seed)
        capacity = rng.randint(1, 120)
        allocator = SlotAllocator(capacity)
        free_slots = set(range(capacity))
        allocations = []
        for _ in range(80):
            if free_slots and (not allocations or rng.random() < 0.55):
                start, size = allocate_random_range(allocator, free_slots, rng)
                free_slots -= set(range(start, start + size))
                allocations.append((start, size))
            else:
                start, size = allocations.pop(rng.randrange(len(allocations)))
                allocator.give_back(start, size)
                free_slots |= set(range(start, start + size))
            assert allocator.num_free == len(free_slots)

        for start, size in allocations:
            allocator.give_back(start, size)
        assert allocator.take(capacity) == (0, capacity)  # The freed ranges have merged back into one.
