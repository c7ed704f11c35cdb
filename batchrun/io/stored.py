"""An index of the stored rows, and the rule for which row of a key is the current one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.errors import FAULT_CODES, ErrorCode, JobError
from batchrun.io.folder import DamagedPart, OutputFolder
from batchrun.requests import key_digest, metadata_digest, request_digest
from batchrun.shards import WHOLE, Shard
from batchrun.stamps import Stamp

ENTRY = np.dtype(
    [
        *[("key", "S16"), ("request", "S16"), ("metadata", "S8"), ("version", "<i4"), ("created_at", "<i8")],
        *[("identity", "<i4"), ("part", "<i4"), ("is_error", "?"), ("is_fault", "?"), ("is_stand_in", "?")],
    ]
)
# Rows under a key that only stands in for one which could not be read.
_STAND_IN_CODES = (ErrorCode.UNREADABLE_LINE, ErrorCode.BAD_ID, ErrorCode.BAD_QUESTIONS)
_LISTINGS = 20

Result = TypeVar("Result")


def _strings(column: pa.ChunkedArray) -> list[Any]:
    return column.to_numpy().tolist()  # Several times as fast as to_pylist.


def keys_of(table: pa.Table) -> np.ndarray:
    return np.array(list(map(key_digest, _strings(table["id"]), _strings(table["question_id"]))), "S16")


def _leading(keys: np.ndarray) -> np.ndarray:
    """Their first halves as numbers, which sort many times as fast and in the same order."""
    return keys.astype("S8").view(">u8").astype(np.uint64)


def look_up(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each of `keys` is among `sorted_keys`, and if so where."""
    if not len(sorted_keys):
        return np.zeros(len(keys), bool), np.zeros(len(keys), int)
    order, places = np.argsort(_leading(keys)), np.empty(len(keys), int)  # A search in order stays in the cache.
    places[order] = np.searchsorted(np.ascontiguousarray(sorted_keys), keys[order]).clip(max=len(sorted_keys) - 1)
    return sorted_keys[places] == keys, places


def current_rows(keys: np.ndarray, versions: np.ndarray) -> np.ndarray:
    """Where each key's current row is, in key order, given rows in the order of their parts' names.

    The highest version wins, so no clock is trusted. Among equals the first wins, so a run never displaces what an
    earlier run, perhaps still going, has written.
    """
    leading = _leading(keys)
    order = np.argsort(leading)
    if np.diff(leading[order]).all():  # No key has two rows.
        return order
    order = np.argsort(-versions, kind="stable")
    return order[np.unique(keys[order], return_index=True)[1]]


@dataclass(frozen=True)
class StoredIndex:
    parts: dict[Path, Stamp | None]  # As they were before they were read.
    fingerprints: list[str]
    current: np.ndarray  # ENTRY, in key order
    replaced: np.ndarray  # ENTRY

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each key is stored, and its current entry. That of a key which is not stored is all zeros."""
        found, places = look_up(self.current["key"], keys)
        entries = self.current[places] if len(self.current) else np.zeros(len(keys), ENTRY)
        entries[~found] = np.zeros(1, ENTRY)
        return found, entries

    def locate(
        self, folder: OutputFolder, entries: np.ndarray
    ) -> Iterator[tuple[Path, pa.Table, np.ndarray, np.ndarray]]:
        """Per part: its table, the places in `entries` of its rows, and their places in the table, or -1 if gone.

        Rows are found by key and version, since another process may have rewritten the part after it was indexed.
        """
        paths, by_part = list(self.parts), np.argsort(entries["part"], kind="stable")
        numbers, starts = np.unique(entries["part"][by_part], return_index=True)
        for number, chosen in zip(numbers, np.split(by_part, starts[1:]), strict=False):
            try:
                table = folder.read_part(paths[number])
            except FileNotFoundError as error:
                raise changed_meanwhile(folder) from error
            pairs = zip(keys_of(table).tolist(), table["row_version"].to_numpy().tolist(), strict=True)
            row_of = {pair: row for row, pair in enumerate(pairs)}
            rows = [row_of.get(pair, -1) for pair in entries[chosen][["key", "version"]].tolist()]
            yield paths[number], table, chosen, np.array(rows)

    def fetch(self, folder: OutputFolder, entries: np.ndarray) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Per part: places in `entries`, and those entries' rows. Both are in the part's own order."""
        for _, table, chosen, rows in self.locate(folder, entries):
            if (rows < 0).any():
                raise changed_meanwhile(folder)
            order = np.argsort(rows)
            yield chosen[order], table if len(rows) == len(table) else table.take(rows[order])


def changed_meanwhile(folder: OutputFolder) -> JobError:
    return JobError(f"another process changed {folder.path} meanwhile; nothing is lost, so run the same command again")


def despite_merges(folder: OutputFolder, read: Callable[[], Result]) -> Result:
    """Starts `read` again when a part that it listed has gone: its rows are in one that it did not list."""
    for _ in range(_LISTINGS):
        try:
            return read()
        except FileNotFoundError:
            continue
    raise changed_meanwhile(folder)


def load_index(
    folder: OutputFolder,
    shard: Shard = WHOLE,
    keys: np.ndarray | None = None,
    on_damage: Callable[[DamagedPart], None] | None = None,
) -> StoredIndex:
    """Of the parts that concern the shard, and only of `keys` if given. With `on_damage`, a damaged part is skipped."""
    wanted = None if keys is None else np.sort(keys)

    def read() -> StoredIndex:
        parts = folder.parts(shard)
        fingerprints: dict[str, int] = {}
        pieces = [np.zeros(0, ENTRY)]
        for number, part in enumerate(parts):
            try:
                piece = _entries(folder.read_part(part), number, fingerprints)
            except DamagedPart as damage:
                if on_damage is None:
                    raise
                on_damage(damage)
                continue
            pieces.append(piece if wanted is None else piece[look_up(wanted, piece["key"])[0]])
        entries = np.concatenate(pieces)
        del pieces
        current = current_rows(entries["key"], entries["version"])
        return StoredIndex(parts, list(fingerprints), entries[current], np.delete(entries, current))

    return despite_merges(folder, read)


def _entries(table: pa.Table, part: int, fingerprints: dict[str, int]) -> np.ndarray:
    def has_code(codes: tuple[ErrorCode, ...]) -> np.ndarray:
        return pc.is_in(table["error_code"], pa.array(map(str, codes))).to_numpy()

    entries = np.zeros(len(table), ENTRY)
    entries["key"] = keys_of(table)
    entries["request"] = list(map(request_digest, _strings(table["request_hash"])))
    entries["metadata"] = list(map(metadata_digest, _strings(table["metadata"])))
    entries["version"] = table["row_version"].to_numpy()
    entries["created_at"] = table["created_at"].cast(pa.int64()).to_numpy()
    entries["identity"] = [fingerprints.setdefault(each, len(fingerprints)) for each in _strings(table["fingerprint"])]
    entries["part"] = part
    entries["is_error"] = table["error_code"].is_valid().to_numpy()
    entries["is_fault"] = has_code(FAULT_CODES)
    entries["is_stand_in"] = has_code(_STAND_IN_CODES)
    return entries
