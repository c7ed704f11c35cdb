"""An index of the stored rows, and the rule for which row of a key is the current one."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.errors import ErrorCode
from batchrun.io.folder import OutputFolder
from batchrun.requests import key_digest, metadata_digest, request_digest

ENTRY = np.dtype(
    [
        *[("key", "S16"), ("request", "S16"), ("metadata", "S8"), ("version", "<i4"), ("created_at", "<i8")],
        *[("identity", "<i4"), ("part", "<i4"), ("is_error", "?"), ("is_stand_in", "?")],
    ]
)
_COLUMNS = ["id", "question_id", "error_code", "metadata", "request_hash", "fingerprint", "created_at", "row_version"]
# Rows under a key that only stands in for one which could not be read.
_STAND_IN_CODES = [ErrorCode.UNREADABLE_LINE, ErrorCode.BAD_ID, ErrorCode.BAD_QUESTIONS]


def keys_of(table: pa.Table) -> np.ndarray:
    return np.array(list(map(key_digest, table["id"].to_pylist(), table["question_id"].to_pylist())), "S16")


def current_rows(keys: np.ndarray, versions: np.ndarray) -> np.ndarray:
    """Where each key's current row is, in key order, given rows in the order of their parts' names.

    The highest version wins, so no clock is trusted. Among equals the first wins, so a run never displaces what an
    earlier run, perhaps still going, has written.
    """
    order = np.argsort(-versions, kind="stable")
    return order[np.unique(keys[order], return_index=True)[1]]


@dataclass(frozen=True)
class StoredIndex:
    parts: list[Path]
    fingerprints: list[str]
    current: np.ndarray  # ENTRY, in key order
    replaced: np.ndarray  # ENTRY

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each key is stored, and its current entry. That of a key which is not stored is all zeros."""
        if not len(self.current):
            return np.zeros(len(keys), bool), np.zeros(len(keys), ENTRY)
        entries = self.current[np.searchsorted(self.current["key"], keys).clip(max=len(self.current) - 1)]
        found = entries["key"] == keys
        entries[~found] = np.zeros(1, ENTRY)
        return found, entries


def load_index(folder: OutputFolder) -> StoredIndex:
    parts = folder.parts()
    fingerprints: dict[str, int] = {}
    pieces = [np.zeros(0, ENTRY)]
    for number, part in enumerate(parts):
        pieces.append(_entries(folder.read_part(part, _COLUMNS), number, fingerprints))
    entries = np.concatenate(pieces)
    current = current_rows(entries["key"], entries["version"])
    return StoredIndex(parts, list(fingerprints), entries[current], np.delete(entries, current))


def _entries(table: pa.Table, part: int, fingerprints: dict[str, int]) -> np.ndarray:
    entries = np.zeros(len(table), ENTRY)
    entries["key"] = keys_of(table)
    entries["request"] = list(map(request_digest, table["request_hash"].to_pylist()))
    entries["metadata"] = list(map(metadata_digest, table["metadata"].to_pylist()))
    entries["version"] = table["row_version"].to_numpy()
    entries["created_at"] = table["created_at"].cast(pa.int64()).to_numpy()
    entries["identity"] = [
        fingerprints.setdefault(each, len(fingerprints)) for each in table["fingerprint"].to_pylist()
    ]
    entries["part"] = part
    entries["is_error"] = table["error_code"].is_valid().to_numpy()
    entries["is_stand_in"] = pc.is_in(table["error_code"], pa.array(map(str, _STAND_IN_CODES))).to_numpy()
    return entries
