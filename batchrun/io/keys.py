"""Holds the keys of rows as arrays that can be sorted and searched, for the indices of outputs and manifests.

A row's key is a digest of its id and its question id.
"""

import binascii
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from batchrun.core.requests import KEY_TYPE, REQUEST_TYPE, key_digests

AT_ONCE = 1 << 18  # The number of rows to process per batch, where copying all rows would take too much memory.
_SHA256_HEX_LENGTH = 64


def strings_of(column: pa.ChunkedArray | pa.Array) -> list[Any]:
    """Return a string column as a list. This is several times faster than `to_pylist`."""
    return column.to_numpy(zero_copy_only=False).tolist()


def keys_for(pairs: Iterable[tuple[str, str | None]]) -> np.ndarray:
    """Return the key of each (id, question id) pair."""
    digests = np.frombuffer(b"".join(key_digests(pairs)), "S16")
    return digests.astype(KEY_TYPE)  # The cast truncates each 16-byte digest to the length of a key.


def keys_of(table: pa.Table) -> np.ndarray:
    """Return the key of each row."""
    return keys_for(zip(strings_of(table["id"]), strings_of(table["question_id"]), strict=True))


def request_digests_of(table: pa.Table) -> np.ndarray:
    """Return each row's request hash, decoded from hexadecimal and truncated to REQUEST_TYPE."""
    if not len(table):
        return np.zeros(0, REQUEST_TYPE)
    # Casting to a fixed-size type puts all the hashes side by side in one buffer, so one call can decode them all.
    hashes = table["request_hash"].combine_chunks().cast(pa.binary(_SHA256_HEX_LENGTH))
    _, data_buffer = hashes.buffers()
    digests = binascii.a2b_hex(data_buffer[: _SHA256_HEX_LENGTH * len(table)])
    return np.frombuffer(digests, "S32").astype(REQUEST_TYPE)


def _prefixes_of(keys: np.ndarray) -> np.ndarray:
    """Return the first eight bytes of each key as an integer. Integers sort in the same order, but much faster."""
    # The byte swap makes the first byte the most significant. Doing it in place avoids a second copy.
    return keys.astype("S8").view("<u8").byteswap(inplace=True)


def look_up(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` in `sorted_keys`, or -1 if it is not there."""
    index_type = np.int32 if len(sorted_keys) <= 2**31 else np.int64  # int32 halves the result's memory.
    indices = np.full(len(keys), -1, index_type)
    if not len(sorted_keys):
        return indices
    sorted_prefixes = _prefixes_of(sorted_keys)
    for start in range(0, len(keys), AT_ONCE):
        batch = slice(start, start + AT_ONCE)
        _look_up_batch(sorted_keys, sorted_prefixes, keys[batch], out=indices[batch])
    return indices


def _look_up_batch(sorted_keys: np.ndarray, sorted_prefixes: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    """Write into `out` the index of each of `keys` that is in `sorted_keys`."""
    last_index = len(sorted_keys) - 1
    prefixes = _prefixes_of(keys)
    # `pending` holds the indices of the keys not yet found, and `candidates` the position in `sorted_keys` to try next
    # for each. Searching in sorted order makes better use of the CPU cache.
    pending = np.argsort(prefixes)
    candidates = np.searchsorted(sorted_prefixes, prefixes[pending])
    while len(pending):  # A second iteration is needed only when different keys share a prefix.
        has_prefix = sorted_prefixes[candidates.clip(max=last_index)] == prefixes[pending]
        has_prefix &= candidates <= last_index
        pending = pending[has_prefix]
        candidates = candidates[has_prefix]

        is_found = sorted_keys[candidates] == keys[pending]
        out[pending[is_found]] = candidates[is_found]
        pending = pending[~is_found]
        candidates = candidates[~is_found] + 1


def _order_by_first_bytes(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in order of their keys' first four bytes, and whether each has the same four as the next.

    `np.argsort` would need 16 bytes a row. This needs about half, by sorting integers that hold both key and row.
    """
    packed = _prefixes_of(keys)
    halves = packed.view("<u4").reshape(-1, 2)  # The second half of each integer is the more significant.
    rows = halves[:, 0]
    first_bytes = halves[:, 1]
    rows[:] = np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    return rows.copy(), first_bytes[1:] == first_bytes[:-1]


def current_and_replaced(keys: np.ndarray, versions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each key's current row, in key order, and the indices of all other rows.

    A key's current row is the one with the highest version, so the result does not depend on any clock. Among equal
    versions the first row wins. The rows must be in file name order, which puts earlier runs first, so that a
    run never displaces a row written by an earlier run that may still be going.
    """
    order, equals_next = _order_by_first_bytes(keys)
    if not equals_next.any():
        return order, order[:0]  # All keys are distinct, so no row is replaced.

    # Only the rows that share a prefix need the slow sort: by whole key, then by descending version, then by row.
    tied_positions = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
    tied_rows = order[tied_positions]
    tied_rows = tied_rows[np.lexsort((tied_rows, -versions[tied_rows], keys[tied_rows]))]
    order[tied_positions] = tied_rows

    # The first row of each key is now its current one, and any rows that follow with the same key are replaced.
    repeats_previous = keys[tied_rows[1:]] == keys[tied_rows[:-1]]
    current = np.delete(order, tied_positions[1:][repeats_previous])
    replaced = tied_rows[1:][repeats_previous]
    return current, replaced
