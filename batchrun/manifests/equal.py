"""Finds the requests that repeat an earlier one, with a few bytes of memory for each request."""

from collections.abc import Iterator

import numpy as np

_AT_ONCE = 1 << 18  # Requests.


def equal_requests(digests: np.ndarray, is_chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, in batches, the places of chosen requests that equal an earlier chosen one, and the place of the first."""
    repeated = _repeated(digests[is_chosen].view(np.uint64))
    if not len(repeated):
        return
    first_places = np.full(len(repeated), len(digests), np.uint32)
    for start in range(0, len(digests), _AT_ONCE):
        places = start + np.flatnonzero(is_chosen[start : start + _AT_ONCE]).astype(np.uint32)
        own_digests = digests[places].view(np.uint64)
        groups = repeated.searchsorted(own_digests).clip(max=len(repeated) - 1)
        is_repeated = repeated[groups] == own_digests
        places = places[is_repeated]
        groups = groups[is_repeated]
        np.minimum.at(first_places, groups, places)
        firsts = first_places[groups]
        is_later = places != firsts
        yield places[is_later], firsts[is_later]


def _repeated(numbers: np.ndarray) -> np.ndarray:
    """Return those that occur more than once, in order. It sorts `numbers` in place."""
    numbers.sort()
    equals_previous = numbers[1:] == numbers[:-1]
    is_second = equals_previous.copy()
    is_second[1:] &= ~equals_previous[:-1]
    return numbers[1:][is_second]
