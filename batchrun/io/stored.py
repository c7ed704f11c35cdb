"""Indexes an output's stored rows, so that a job can tell what is done without holding the rows themselves.

The index is a NumPy array with one small entry for each row. Ten million of them must fit in memory.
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

# The types are as narrow as they can be, since every byte is paid for each row.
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
        ("is_fault", "?"),  # Its error is one of FAULT_CODES.
        ("is_stand_in", "?"),  # Its key only stands in for one which could not be read.
    ]
)
_STAND_IN_CODES = (ErrorCode.UNREADABLE_LINE, ErrorCode.BAD_ID, ErrorCode.BAD_QUESTIONS)
_READ_ATTEMPTS = 20
_MIN_SHARE_OF_PART_KEPT = 1 / 8  # Columns that are a smaller share of their part's bytes are copied out of it.

_Result = TypeVar("_Result")


class RowsMissing(JobError):
    """An output holds fewer rows than it had when it was marked complete."""


class LocatedRows(NamedTuple):
    """Where some entries' rows are in one part."""

    part: Path
    table: pa.Table  # All of the part's rows.
    entry_indices: np.ndarray  # Which of the caller's entries belong to this part.
    rows: np.ndarray  # For each of those, its row in the table, or -1 if that is gone.


@dataclass(frozen=True)
class StoredIndex:
    """An entry for each row that an output held at one moment."""

    parts: dict[Path, Stamp | None] = field(default_factory=dict)  # As they were before they were read.
    fingerprints: list[str] = field(default_factory=list)
    current: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # One for each key, in key order.
    replaced: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # The other rows of those keys.
    newest: str | None = None  # The fingerprint of the latest row.
    part_rows: dict[Path, int] = field(default_factory=dict)  # How many rows each part had.

    @property
    def size(self) -> int:
        """The size of all parts, in bytes."""
        return sum(stamp.size for stamp in self.parts.values() if stamp)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's index in `current`, or -1 if it is not stored."""
        return look_up(self.current["key"], keys)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each key is stored, and its current entry. That of a key which is not stored is all zeros."""
        indices = self.places(keys)
        is_stored = indices >= 0
        entries = np.zeros(len(keys), ENTRY)
        entries[is_stored] = self.current[indices[is_stored]]
        return is_stored, entries

    def locate(self, folder: OutputFolder, entries: np.ndarray) -> Iterator[LocatedRows]:
        """Read each part that holds some of these entries' rows, and yield where they are in it."""
        # These indices live as long as the iteration, so they get the narrowest type.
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
        """Yield, for each part, indices into `entries` and those entries' rows. Both are in the part's own order."""
        for located in self.locate(folder, entries):
            if (located.rows < 0).any():
                raise changed_meanwhile(folder)
            order = np.argsort(located.rows)
            table = located.table if columns is None else located.table.select(columns)
            has_other_rows = len(located.rows) != len(table)
            # Without a copy, a few small columns would keep all of the part in memory.
            is_small_share = table.nbytes < _MIN_SHARE_OF_PART_KEPT * located.table.nbytes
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
    """Call `read`, and again whenever a part that it listed has gone: those rows are in a part that it did not list.

    Given a way to count the result's current rows, raise RowsMissing if the job was marked complete with more.
    """
    previous_shortfall = None
    for _ in range(_READ_ATTEMPTS):
        num_promised = folder.success.promised_rows() if count_rows else 0
        try:
            result = read()
        except FileNotFoundError:
            continue
        if count_rows is None:
            return result
        num_rows = count_rows(result)
        if num_rows >= num_promised:
            return result
        # A shortfall counts only when it is seen twice, since a run may have begun, or a listing be old.
        shortfall = (num_rows, num_promised)
        if shortfall == previous_shortfall:
            raise RowsMissing(
                f"{folder.path} holds {num_rows:,} of the {num_promised:,} rows that it was finished with, so part "
                "files are missing. Put them back, or run the job again to redo their rows; `batchrun status` has the "
                "command"
            )
        previous_shortfall = shortfall
        del result  # Two results would take twice the memory.
    raise changed_meanwhile(folder)


def load_index(
    folder: OutputFolder,
    shard: Shard = WHOLE,
    keys: np.ndarray | None = None,
    on_damage: Callable[[DamagedPart], None] | None = None,
) -> StoredIndex:
    """Index the parts that concern the shard, and only the rows of `keys` if those are given.

    With `on_damage`, a damaged part is skipped, and it is left to the caller to notice a missing one.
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
    identity_numbers: dict[str, int] = {}  # By fingerprint.
    packed_entries = bytearray()  # It grows in place, where joining arrays would double the memory.
    newest_row = (0, -1)  # Its time, and its identity's number.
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
    """Return the time and the identity's number of the latest of these entries' rows."""
    times = table["created_at"].cast(pa.int64()).to_numpy()[entries["row"]]
    return int(times.max()), int(entries["identity"][times.argmax()])


def _split_in_place(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the current entries in key order, and the replaced ones. The first overwrite the start of `entries`."""
    current_indices, replaced_indices = current_and_replaced(entries["key"], entries["version"])
    replaced = entries[np.sort(replaced_indices)]
    current = entries[: len(current_indices)]
    for name in ENTRY.names or ():  # One field at a time, since a copy of all at once would double the memory.
        current[name] = entries[name][current_indices]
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
    """Convert every text of a column, with only one call for each distinct text."""
    encoded = column.combine_chunks().dictionary_encode()
    converted = np.array([convert(text) for text in strings_of(encoded.dictionary)], dtype)
    return converted[encoded.indices.to_numpy()]


def _is_among(error_codes: pa.ChunkedArray, wanted_codes: tuple[ErrorCode, ...]) -> np.ndarray:
    return pc.is_in(error_codes, pa.array([str(code) for code in wanted_codes])).to_numpy()
