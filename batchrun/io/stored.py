"""An index of the stored rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.errors import FAULT_CODES, ErrorCode, JobError
from batchrun.core.requests import KEY_TYPE, METADATA_TYPE, REQUEST_TYPE, metadata_digest
from batchrun.core.shards import WHOLE, Shard
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.io.folder import DamagedPart, OutputFolder
from batchrun.io.keys import current_and_replaced, keys_of, look_up, request_digests_of, strings_of

ENTRY = np.dtype(
    [
        *[("key", KEY_TYPE), ("request", REQUEST_TYPE), ("metadata", METADATA_TYPE), ("version", "<i4")],
        *[("identity", "<u2"), ("part", "<i4"), ("row", "<i4")],
        *[("is_error", "?"), ("is_fault", "?"), ("is_stand_in", "?")],
    ]
)
# Rows under a key that only stands in for one which could not be read.
_STAND_IN_CODES = (ErrorCode.UNREADABLE_LINE, ErrorCode.BAD_ID, ErrorCode.BAD_QUESTIONS)
_LISTINGS = 20

Result = TypeVar("Result")


@dataclass(frozen=True)
class StoredIndex:
    parts: dict[Path, Stamp | None] = field(default_factory=dict)  # As they were before they were read.
    fingerprints: list[str] = field(default_factory=list)
    current: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))  # In key order.
    replaced: np.ndarray = field(default_factory=lambda: np.zeros(0, ENTRY))
    newest: str | None = None  # The fingerprint of the latest row.
    part_rows: dict[Path, int] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(stamp.size for stamp in self.parts.values() if stamp)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """In `current`, or -1."""
        return look_up(self.current["key"], keys)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each key is stored, and its current entry. That of a key which is not stored is all zeros."""
        places, entries = self.places(keys), np.zeros(len(keys), ENTRY)
        entries[places >= 0] = self.current[places[places >= 0]]
        return places >= 0, entries

    def locate(
        self, folder: OutputFolder, entries: np.ndarray
    ) -> Iterator[tuple[Path, pa.Table, np.ndarray, np.ndarray]]:
        """Per part: its table, the places in `entries` of its rows, and their places in the table, or -1 if gone."""
        by_part, ends = np.argsort(entries["part"]), np.bincount(entries["part"]).cumsum().tolist()
        by_part = by_part.astype(np.min_scalar_type(len(entries)))
        for path, start, end in zip(self.parts, [0, *ends], ends, strict=False):
            if start == end:
                continue
            try:
                table, chosen = folder.read_part(path), by_part[start:end]
            except FileNotFoundError as error:
                raise changed_meanwhile(folder) from error
            if stamp_of(path) == self.parts[path] and len(table) == self.part_rows[path]:
                yield path, table, chosen, entries["row"][chosen]
                continue
            # Another process has rewritten it since it was indexed.
            pairs = zip(keys_of(table).tolist(), table["row_version"].to_numpy().tolist(), strict=True)
            row_of = {pair: row for row, pair in enumerate(pairs)}
            yield (
                path,
                table,
                chosen,
                np.array([row_of.get(x, -1) for x in entries[chosen][["key", "version"]].tolist()]),
            )

    def fetch(
        self, folder: OutputFolder, entries: np.ndarray, columns: list[str] | None = None
    ) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Per part: places in `entries`, and those entries' rows. Both are in the part's own order."""
        for _, whole, chosen, rows in self.locate(folder, entries):
            if (rows < 0).any():
                raise changed_meanwhile(folder)
            order, table = np.argsort(rows), whole if columns is None else whole.select(columns)
            # Without a copy, a few small columns would keep all of the part in memory.
            can_share = len(rows) == len(table) and 8 * table.nbytes >= whole.nbytes
            yield chosen[order], table if can_share else table.take(rows[order])


def changed_meanwhile(folder: OutputFolder) -> JobError:
    return JobError(f"another process changed {folder.path} meanwhile; nothing is lost, so run the same command again")


class RowsMissing(JobError):
    pass


def read_whole(folder: OutputFolder, read: Callable[[], Result], count: Callable[[Result], int] | None) -> Result:
    """Starts `read` again when a part that it listed has gone: its rows are in one that it did not list.

    With a way to count its current rows, raises RowsMissing if the job was marked complete with more.
    """
    short = None
    for _ in range(_LISTINGS):
        promised = folder.success.promised_rows() if count else 0
        try:
            found = read()
        except FileNotFoundError:
            continue
        if count is None or count(found) >= promised:
            return found
        if short == (short := (count(found), promised)):  # Twice, since a run may have begun, or a listing be old.
            raise RowsMissing(
                f"{folder.path} holds {short[0]:,} of the {promised:,} rows that it was finished with, so part files "
                "are missing. Put them back, or run the job again to redo their rows; `batchrun status` has the command"
            )
        del found
    raise changed_meanwhile(folder)


def load_index(
    folder: OutputFolder,
    shard: Shard = WHOLE,
    keys: np.ndarray | None = None,
    on_damage: Callable[[DamagedPart], None] | None = None,
) -> StoredIndex:
    """Of the parts that concern the shard, and only of `keys` if given.

    With `on_damage`, a damaged part is skipped, and it is left to the caller to notice a missing one.
    """
    wanted = None if keys is None else np.sort(keys)

    def read() -> StoredIndex:
        parts, fingerprints, part_rows = folder.parts(shard), dict[str, int](), {}
        packed, newest = bytearray(), (0, -1)  # It grows in place.
        for number, part in enumerate(parts):
            try:
                table = folder.read_part(part)
            except DamagedPart as damage:
                if on_damage is None:
                    raise
                on_damage(damage)
                continue
            part_rows[part], piece = len(table), _entries(table, number, fingerprints)
            piece = piece if wanted is None else piece[look_up(wanted, piece["key"]) >= 0]
            if len(times := table["created_at"].cast(pa.int64()).to_numpy()[piece["row"]]):
                newest = max(newest, (int(times.max()), int(piece["identity"][times.argmax()])))
            packed += piece.tobytes()
        entries, names = np.frombuffer(packed, ENTRY), list(fingerprints)
        current, others = current_and_replaced(entries["key"], entries["version"])
        replaced = entries[np.sort(others)]
        for name in ENTRY.names or ():  # A copy of all at once would double the memory.
            entries[name][: len(current)] = entries[name][current]
        return StoredIndex(
            parts, names, entries[: len(current)], replaced, names[newest[1]] if packed else None, part_rows
        )

    return read_whole(folder, read, None if on_damage else lambda stored: len(stored.current))


def _entries(table: pa.Table, part: int, fingerprints: dict[str, int]) -> np.ndarray:
    def has_code(codes: tuple[ErrorCode, ...]) -> np.ndarray:
        return pc.is_in(table["error_code"], pa.array(map(str, codes))).to_numpy()

    def by_value(name: str, convert: Callable[[str], object], kind: str) -> np.ndarray:
        encoded = table[name].combine_chunks().dictionary_encode()
        return np.array(list(map(convert, strings_of(encoded.dictionary))), kind)[encoded.indices.to_numpy()]

    entries = np.zeros(len(table), ENTRY)
    if not len(table):
        return entries
    entries["key"] = keys_of(table)
    entries["request"] = request_digests_of(table)
    entries["metadata"] = by_value("metadata", metadata_digest, METADATA_TYPE)
    entries["version"] = table["row_version"].to_numpy()
    entries["identity"] = by_value("fingerprint", lambda each: fingerprints.setdefault(each, len(fingerprints)), "<u2")
    entries["part"], entries["row"] = part, np.arange(len(table))
    if table["error_code"].null_count < len(table):
        entries["is_error"] = table["error_code"].is_valid().to_numpy()
        entries["is_fault"], entries["is_stand_in"] = has_code(FAULT_CODES), has_code(_STAND_IN_CODES)
    return entries
