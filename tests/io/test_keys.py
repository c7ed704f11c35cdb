import numpy as np

from batchrun.io.keys import current_and_replaced, look_up


def test_keys_that_start_alike_are_told_apart():
    chance = np.random.default_rng(0)
    pool = np.array([bytes([x, *[0] * 7, y, 0, 0, z]) for x in (0, 9, 255) for y in (0, 1) for z in (0, 200)], "S12")
    keys, versions = chance.choice(pool[:-2], 60), chance.integers(1, 4, 60)
    current, replaced = current_and_replaced(keys, versions)
    best = {key: max(np.flatnonzero(keys == key), key=lambda at: (versions[at], -at)) for key in keys.tolist()}
    assert current.tolist() == [best[key] for key in sorted(best)] and sorted([*current, *replaced]) == [*range(60)]
    assert look_up(keys[current], pool).tolist() == [*range(10), -1, -1]
