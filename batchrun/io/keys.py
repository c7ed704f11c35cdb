"""The keys of rows, as arrays that can be sorted and searched."""

import binascii
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from batchrun.core.requests import KEY_TYPE, REQUEST_TYPE, key_digests

AT_ONCE = 1 << 18  # Rows, where a copy of all would take too much memory.


def strings_of(column: pa.ChunkedArray | pa.Array) -> list[Any]:
    return column.to_numpy(zero_copy_only=False).tolist()  # Several times as fast as to_pylist.


def keys_for(pairs: Iterable[tuple[str, str | None]]) -> np.ndarray:
    """Of ids and question ids."""
    return np.frombuffer(b"".join(key_digests(pairs)), "S16").astype(KEY_TYPE)


def keys_of(table: pa.Table) -> np.ndarray:
    return keys_for(zip(strings_of(table["id"]), strings_of(table["question_id"]), strict=True))


def request_digests_of(table: pa.Table) -> np.ndarray:
    """Return the start of each row's request hash."""
    if not len(table):
        return np.zeros(0, REQUEST_TYPE)
    hashes = table["request_hash"].combine_chunks().cast(pa.binary(64))
    return np.frombuffer(binascii.a2b_hex(hashes.buffers()[1][: 64 * len(table)]), "S32").astype(REQUEST_TYPE)


def _leading(keys: np.ndarray) -> np.ndarray:
    """Their first bytes as numbers, which sort many times as fast and in the same order."""
    return keys.astype("S8").view("<u8").byteswap(inplace=True)


def look_up(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each of `keys` is among `sorted_keys`, or -1."""
    leading, last = _leading(sorted_keys), len(sorted_keys) - 1
    places = np.full(len(keys), -1, np.int32 if last < 2**31 else np.int64)
    for start in range(0, len(keys) if len(sorted_keys) else 0, AT_ONCE):
        own = _leading(keys[start : start + AT_ONCE])
        rows = np.argsort(own)  # A search in order stays in the cache.
        at = np.searchsorted(leading, own[rows])
        while len(rows):  # Again only for two keys that start alike.
            is_near = (at <= last) & (leading[at.clip(max=last)] == own[rows])
            rows, at = rows[is_near], at[is_near]
            is_same = sorted_keys[at] == keys[start + rows]
            places[start + rows[is_same]] = at[is_same]
            rows, at = rows[~is_same], at[~is_same] + 1
    return places


def current_and_replaced(keys: np.ndarray, versions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's current row is, in key order, and where the others are. Rows come by their parts' names.

    The highest version wins, so no clock is trusted. Among equals the first wins, so a run never displaces what an
    earlier run, perhaps still going, has written.
    """
    leading = _leading(keys)
    order = np.argsort(leading)
    leading.sort()
    is_tied = leading[1:] == leading[:-1]
    if not is_tied.any():
        return order, order[:0]
    tied = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
    rows = order[tied]
    order[tied] = rows = rows[np.lexsort((rows, -versions[rows], keys[rows]))]
    is_later = keys[rows[1:]] == keys[rows[:-1]]
    return np.delete(order, tied[1:][is_later]), rows[1:][is_later]
