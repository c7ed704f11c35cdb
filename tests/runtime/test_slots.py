"""The allocator of the KV cache's slots, against a plain set of the free ones."""

import random

from batchrun.runtime.scheduling.slots import SlotAllocator


def take_some(allocator, free_slots, rng):
    """Take a random range, check it against the free slots, and return its start and size."""
    wanted = rng.randint(1, 25)
    fits = any(free_slots.issuperset(range(start, start + wanted)) for start in free_slots)
    start, num_taken = allocator.take(wanted, room_for=rng.randint(0, 40))
    if fits:
        assert num_taken == wanted
    else:
        assert 0 < num_taken < wanted
    assert free_slots.issuperset(range(start, start + num_taken))
    return start, num_taken


def test_no_slot_is_lent_twice_or_lost():
    for seed in range(200):
        rng = random.Random(seed)
        capacity = rng.randint(1, 120)
        allocator = SlotAllocator(capacity)
        free_slots = set(range(capacity))
        loans = []
        for _ in range(80):
            if free_slots and (not loans or rng.random() < 0.55):
                start, size = take_some(allocator, free_slots, rng)
                free_slots -= set(range(start, start + size))
                loans.append((start, size))
            else:
                start, size = loans.pop(rng.randrange(len(loans)))
                allocator.give_back(start, size)
                free_slots |= set(range(start, start + size))
            assert allocator.num_free == len(free_slots)

        for start, size in loans:
            allocator.give_back(start, size)
        assert allocator.take(capacity) == (0, capacity)
