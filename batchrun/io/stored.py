"""Indexes an output's stored rows, so that a job can tell what is done without holding the rows themselves.

The index is a NumPy array with one small entry for each row. Ten million of them must fit in memory.

A "part" is one Arrow file of rows, and its "stamp" is its size and timestamps. A row's "fingerprint" is a hash of its
"identity": the model, software and hardware that produced it. Several rows may have the same key (id and question id).
The one with the highest version is "current", and the others are "replaced".
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.errors import FAULT_CODES, ErrorCode, JobError
from batchrun.core.requests import KEY_TYPE, METADATA_TYPE, REQUEST_TYPE, metadata_digest
from batchrun.core.shards import WHOLE, Shard
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.io.folder import DamagedPart, OutputFolder
from batchrun.io.keys import current_and_replaced, keys_of, look_up, request_digests_of, strings_of

# The types are as narrow as they can be, since memory use is the size of an entry times the number of rows.
ENTRY = np.dtype(
    [
        ("key", KEY_TYPE),  # A digest of the id and the question id.
        ("request", REQUEST_TYPE),  # The start of the request hash.
        ("metadata", METADATA_TYPE),  # A digest of the metadata.
        ("version", "<i4"),  # The column `row_version`.
        ("identity", "<u2"),  # An index into `StoredIndex.fingerprints`.
        ("part", "<i4"),  # An index into `StoredIndex.parts`.
        ("row", "<i4"),  # The row's number in that part.
        ("is_error", "?"),
        ("is_fault", "?"),  # The error is a failure of the machine or the model (one of FAULT_CODES).
        ("is_stand_in", "?"),  # The key is a placeholder, because the record's id or questions could not be read.
    ]
)
_STAND_IN_CODES = (ErrorCode.UNREADABLE_LINE, ErrorCode.BAD_ID, ErrorCode.BAD_QUESTIONS)
_BYTES_MOVED_AT_ONCE = 8
_READ_ATTEMPTS = 20
_COPY_BELOW_SHARE = 1 / 8  # `fetch` copies the selected columns if they are less than this share of a part's bytes.

_Result = TypeVar("_Result")


class RowsMissing(JobError):
    """An output holds fewer rows than it had when it was marked complete."""


class LocatedRows(NamedTuple):
    """The positions, within one part, of the rows that a caller asked for."""

    part: Path
    table: pa.Table  # All of the part's rows.
    entry_indices: np.ndarray  # Which of the caller's entries belong to this part.
    rows: np.ndarray  # The row number in `table` of each of those entries, or -1 if the row is no longer there.


@dataclass(frozen=True)
class StoredIndex:
    """An entry for each row that an output held at one moment."""

    parts: dict[Path, Stamp | None] = field(default_factory=dict)  # Each stamp was taken before the part was read.
    fingerprints: list[str] = field(default_factory=list)  # The distinct fingerprints in the parts.
    current: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # One entry per key, sorted by key.
    replaced: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # The entries of all other rows.
    newest: str | None = None  # The fingerprint of the most recently created row.
    part_rows: dict[Path, int] = field(default_factory=dict)  # How many rows each part had.

    @property
    def size(self) -> int:
        """The size of all parts, in bytes."""
        return sum(stamp.size for stamp in self.parts.values() if stamp)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's index in `current`, or -1 if it is not stored."""
        return look_up(self.current["key"], keys)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each key is stored, and its current entry. A missing key gets an entry of all zeros."""
        indices = self.places(keys)
        is_stored = indices >= 0
        entries = np.zeros(len(keys), ENTRY)
        entries[is_stored] = self.current[indices[is_stored]]
        return is_stored, entries

    def locate(self, folder: OutputFolder, entries: np.ndarray) -> Iterator[LocatedRows]:
        """Read each part that holds any of these entries' rows, and yield it with the positions of those rows."""
        # These indices stay in memory for the whole iteration, so use the narrowest integer type that fits.
        sorted_by_part = np.argsort(entries["part"]).astype(np.min_scalar_type(len(entries)))
        entries_per_part = np.bincount(entries["part"], minlength=len(self.parts)).tolist()
        start = 0
        for part, num_entries in zip(self.parts, entries_per_part, strict=True):
            if not num_entries:
                continue
            entry_indices = sorted_by_part[start : start + num_entries]
            start += num_entries
            try:
                table = folder.read_part(part)
            except FileNotFoundError as error:
                raise changed_meanwhile(folder) from error
            if stamp_of(part) == self.parts[part] and len(table) == self.part_rows[part]:
                rows = entries["row"][entry_indices]
            else:  # Another process has rewritten it since it was indexed.
                rows = _search_rows(table, entries[entry_indices])
            yield LocatedRows(part, table, entry_indices, rows)

    def fetch(
        self, folder: OutputFolder, entries: np.ndarray, columns: list[str] | None = None
    ) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Yield (indices into `entries`, the rows of those entries) for each part, in the part's row order."""
        for located in self.locate(folder, entries):
            if (located.rows < 0).any():
                raise changed_meanwhile(folder)
            order = np.argsort(located.rows)
            table = located.table if columns is None else located.table.select(columns)
            has_other_rows = len(located.rows) != len(table)
            # Selected columns are views that keep the whole part in memory. `take` copies them, so it can be freed.
            is_small_share = table.nbytes < _COPY_BELOW_SHARE * located.table.nbytes
            if has_other_rows or is_small_share:
                table = table.take(located.rows[order])
            yield located.entry_indices[order], table


def _search_rows(table: pa.Table, entries: np.ndarray) -> np.ndarray:
    """Return the row of the table that has each entry's key and version, or -1."""
    keys_and_versions = zip(keys_of(table).tolist(), table["row_version"].to_numpy().tolist(), strict=True)
    row_of = {key_and_version: row for row, key_and_version in enumerate(keys_and_versions)}
    wanted = entries[["key", "version"]].tolist()
    return np.array([row_of.get(key_and_version, -1) for key_and_version in wanted])


def changed_meanwhile(folder: OutputFolder) -> JobError:
    """Return the error for a command that cannot go on, because another process has changed the parts under it."""
    return JobError(f"another process changed {folder.path} meanwhile; nothing is lost, so run the same command again")


def read_consistently(
    folder: OutputFolder, read: Callable[[], _Result], count_rows: Callable[[_Result], int] | None
) -> _Result:
    """Return the result of `read`, retrying if a part disappears between being listed and being read.

    That happens when another process merges parts, so the rows are then in a new part that `read` did not list.

    If `count_rows` is given, it counts the current rows in the result. Raise RowsMissing if there are fewer than the
    job had when it was marked complete.
    """
    previous_shortfall = None
    for _ in range(_READ_ATTEMPTS):
        num_expected = folder.success.promised_rows() if count_rows else 0
        try:
            result = read()
        except FileNotFoundError:
            continue
        if count_rows is None:
            return result
        num_rows = count_rows(result)
        if num_rows >= num_expected:
            return result
        # Raise only on seeing the same shortfall twice. A run may just have started, or the listing may be stale.
        shortfall = (num_rows, num_expected)
        if shortfall == previous_shortfall:
            raise RowsMissing(
                f"{folder.path} holds {num_rows:,} of the {num_expected:,} rows that it was finished with, so part "
                "files are missing. Put them back, or run the job again to redo their rows; `batchrun status` has the "
                "command"
            )
        previous_shortfall = shortfall
        del result  # Free this result before reading the next, or peak memory would double.
    raise changed_meanwhile(folder)


def load_index(
    folder: OutputFolder,
    shard: Shard = WHOLE,
    keys: np.ndarray | None = None,
    on_damage: Callable[[DamagedPart], None] | None = None,
) -> StoredIndex:
    """Index the parts that may hold rows of the shard. If `keys` is given, index only the rows with those keys.

    If `on_damage` is given, damaged parts are passed to it and skipped. The check for missing rows is then skipped too,
    and is left to the caller.
    """
    sorted_keys = None if keys is None else np.sort(keys)
    return read_consistently(
        folder,
        read=lambda: _read_index(folder, shard, sorted_keys, on_damage),
        count_rows=None if on_damage else _num_current_rows,
    )


def _num_current_rows(stored: StoredIndex) -> int:
    return len(stored.current)


def _read_index(
    folder: OutputFolder,
    shard: Shard,
    sorted_keys: np.ndarray | None,
    on_damage: Callable[[DamagedPart], None] | None,
) -> StoredIndex:
    """List the parts once, and read them one at a time."""
    parts = folder.parts(shard)
    part_rows = {}
    identity_numbers: dict[str, int] = {}  # Maps a fingerprint to its index in `StoredIndex.fingerprints`.
    packed_entries = bytearray()  # This grows in place, whereas concatenating arrays would double the memory.
    newest_row = (0, -1)  # The creation time and the identity number of the newest row so far.
    for part_number, part in enumerate(parts):
        try:
            table = folder.read_part(part)
        except DamagedPart as damage:
            if on_damage is None:
                raise
            on_damage(damage)
            continue
        part_rows[part] = len(table)
        entries = _entries_of(table, part_number, identity_numbers)
        if sorted_keys is not None:
            entries = entries[look_up(sorted_keys, entries["key"]) >= 0]
        if len(entries):
            newest_row = max(newest_row, _newest_row(table, entries))
        packed_entries += entries.tobytes()

    fingerprints = list(identity_numbers)
    _, newest_identity = newest_row
    current, replaced = _split_in_place(np.frombuffer(packed_entries, ENTRY))
    return StoredIndex(
        parts=parts,
        fingerprints=fingerprints,
        current=current,
        replaced=replaced,
        newest=fingerprints[newest_identity] if packed_entries else None,
        part_rows=part_rows,
    )


def _newest_row(table: pa.Table, entries: np.ndarray) -> tuple[int, int]:
    """Return the creation time and the identity number of the newest of these entries' rows."""
    times = table["created_at"].cast(pa.int64()).to_numpy()[entries["row"]]
    return int(times.max()), int(entries["identity"][times.argmax()])


def _split_in_place(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the current entries in key order, and the replaced ones. The current ones overwrite `entries`."""
    current_indices, replaced_indices = current_and_replaced(entries["key"], entries["version"])
    replaced = entries[np.sort(replaced_indices)]
    current = entries[: len(current_indices)]
    # Copying whole entries would double the memory, so treat them as rows of bytes, and move a few columns at a time.
    entry_bytes = entries.view(np.uint8).reshape(len(entries), ENTRY.itemsize)
    for start in range(0, ENTRY.itemsize, _BYTES_MOVED_AT_ONCE):
        columns = entry_bytes[:, start : start + _BYTES_MOVED_AT_ONCE]
        columns[: len(current)] = columns[current_indices]
    return current, replaced


def _entries_of(table: pa.Table, part_number: int, identity_numbers: dict[str, int]) -> np.ndarray:
    """Return an entry for each row of a part. New fingerprints are added to `identity_numbers`."""

    def identity_number(fingerprint: str) -> int:
        return identity_numbers.setdefault(fingerprint, len(identity_numbers))

    entries = np.zeros(len(table), ENTRY)
    if not len(table):
        return entries
    entries["key"] = keys_of(table)
    entries["request"] = request_digests_of(table)
    entries["metadata"] = _map_distinct(table["metadata"], metadata_digest, ENTRY["metadata"])
    entries["version"] = table["row_version"].to_numpy()
    entries["identity"] = _map_distinct(table["fingerprint"], identity_number, ENTRY["identity"])
    entries["part"] = part_number
    entries["row"] = np.arange(len(table))
    error_codes = table["error_code"]
    if error_codes.null_count < len(table):
        entries["is_error"] = error_codes.is_valid().to_numpy()
        entries["is_fault"] = _is_among(error_codes, FAULT_CODES)
        entries["is_stand_in"] = _is_among(error_codes, _STAND_IN_CODES)
    return entries


def _map_distinct(column: pa.ChunkedArray, convert: Callable[[str], object], dtype: np.dtype) -> np.ndarray:
    """Apply `convert` to a string column, calling it only once for each distinct value."""
    encoded = column.combine_chunks().dictionary_encode()
    converted = np.array([convert(text) for text in strings_of(encoded.dictionary)], dtype)
    return converted[encoded.indices.to_numpy()]


def _is_among(error_codes: pa.ChunkedArray, wanted_codes: tuple[ErrorCode, ...]) -> np.ndarray:
    return pc.is_in(error_codes, pa.array([str(code) for code in wanted_codes])).to_numpy()
