import random

from batchrun.runtime.scheduling.slots import SlotAllocator


def test_no_slot_is_lent_twice_or_lost():
    for seed in range(200):
        chance = random.Random(seed)
        capacity = chance.randint(1, 120)
        allocator, loans, free = SlotAllocator(capacity), [], set(range(capacity))
        for _ in range(80):
            if free and (not loans or chance.random() < 0.55):
                wanted = chance.randint(1, 25)
                fits = any(free.issuperset(range(start, start + wanted)) for start in free)
                start, taken = allocator.take(wanted, room_for=chance.randint(0, 40))
                assert taken == wanted if fits else 0 < taken < wanted
                assert free.issuperset(range(start, start + taken))
                free -= set(range(start, start + taken))
                loans.append((start, taken))
            else:
                start, taken = loans.pop(chance.randrange(len(loans)))
                allocator.give_back(start, taken)
                free |= set(range(start, start + taken))
            assert allocator.num_free == len(free)
        for loan in loans:
            allocator.give_back(*loan)
        assert allocator.take(capacity) == (0, capacity)
