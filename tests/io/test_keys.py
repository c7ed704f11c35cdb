"""Tests sorting and searching row keys that share their first eight bytes, which are all that the fast sort compares.

A key is a 12-byte hash of a row's id and question id. If several stored rows have the same key, the one with the
highest version is "current", and the others are "replaced".
"""

import itertools

import numpy as np

from batchrun.io.keys import current_and_replaced, look_up


def make_key(first_byte, ninth_byte, last_byte):
    return bytes([first_byte, 0, 0, 0, 0, 0, 0, 0, ninth_byte, 0, 0, last_byte])


# These twelve keys are in sorted order, and have only three distinct 8-byte prefixes.
ALL_KEYS = np.array([make_key(*values) for values in itertools.product((0, 9, 255), (0, 1), (0, 200))], "S12")


def random_rows():
    """Return the keys and versions of 60 rows. They use each of ALL_KEYS except the last two."""
    rng = np.random.default_rng(0)
    keys = rng.choice(ALL_KEYS[:-2], 60)
    versions = rng.integers(1, 4, 60)
    return keys, versions


def test_each_keys_current_row_is_the_first_of_its_highest_version():
    keys, versions = random_rows()
    expected = []
    for key in sorted(set(keys.tolist())):
        rows = np.flatnonzero(keys == key)
        expected.append(rows[versions[rows].argmax()])
    current, _ = current_and_replaced(keys, versions)
    assert current.tolist() == expected


def test_every_row_is_either_current_or_replaced():
    current, replaced = current_and_replaced(*random_rows())
    assert sorted([*current, *replaced]) == list(range(60))


def test_a_search_tells_apart_keys_that_start_alike():
    keys, versions = random_rows()
    current, _ = current_and_replaced(keys, versions)
    assert look_up(keys[current], ALL_KEYS).tolist() == [*range(10), -1, -1]  # -1 stands for an absent key.
