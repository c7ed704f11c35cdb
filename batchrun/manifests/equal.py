"""Finds duplicate requests, so that each answer is computed only once. It needs a few bytes of memory per request."""

from collections.abc import Iterator

import numpy as np

_REQUESTS_AT_ONCE = 1 << 18  # Working in batches of this size keeps the temporary arrays small.


def equal_requests(digests: np.ndarray, is_chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Find the chosen requests that equal an earlier chosen one.

    `digests` holds 8 bytes of each request's hash, and the mask `is_chosen` selects the requests to compare. Yield
    pairs of arrays of equal length: the positions of some duplicates, and the position of each one's first occurrence.
    """
    repeated_digests = _repeated_values(digests[is_chosen].view(np.uint64))
    if not len(repeated_digests):
        return
    # A group is the requests that share one repeated digest. Track the lowest position in each group, starting from a
    # value that is larger than any real position.
    first_of_group = np.full(len(repeated_digests), len(digests), np.uint32)
    for start in range(0, len(digests), _REQUESTS_AT_ONCE):
        is_chosen_in_batch = is_chosen[start : start + _REQUESTS_AT_ONCE]
        positions = start + np.flatnonzero(is_chosen_in_batch).astype(np.uint32)
        batch_digests = digests[positions].view(np.uint64)
        # `searchsorted` returns an insertion point, which may be past the end, even for a digest that is not repeated.
        # So clip it, and keep only the exact matches.
        groups = repeated_digests.searchsorted(batch_digests).clip(max=len(repeated_digests) - 1)
        is_in_group = repeated_digests[groups] == batch_digests
        positions = positions[is_in_group]
        groups = groups[is_in_group]

        np.minimum.at(first_of_group, groups, positions)
        first_positions = first_of_group[groups]
        is_repeat = positions != first_positions
        yield positions[is_repeat], first_positions[is_repeat]


def _repeated_values(numbers: np.ndarray) -> np.ndarray:
    """Return the values that occur more than once, each once and in ascending order. It sorts `numbers` in place."""
    numbers.sort()
    equals_previous = numbers[1:] == numbers[:-1]
    is_second_occurrence = equals_previous.copy()
    is_second_occurrence[1:] &= ~equals_previous[:-1]
    return numbers[1:][is_second_occurrence]
