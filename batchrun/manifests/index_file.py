"""Keeps a manifest's index on disk, so that a large manifest is scanned once and not by every run and shard.

The file has a one-line JSON header, followed by one fixed-size binary entry per request. The entries are sorted by
`shard_hash`. A shard is a range of those hashes, so its entries are contiguous in the file.
"""

import json
import os
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from batchrun.core.shards import Shard
from batchrun.manifests.catalogue import Catalogue
from batchrun.manifests.entries import ENTRY
from batchrun.manifests.index import AT_ONCE, ManifestIndex
from batchrun.manifests.manifest import Manifest


def encode(index: ManifestIndex) -> Iterator[bytes]:
    """Yield the file's content in pieces."""
    header = {
        "digest": index.digest,
        "requests": index.num_requests,
        "records": index.num_records,
        "file_starts": index.file_starts,
        "questions": [index.questions.forms(), index.questions.is_whole],
        "left_out": index.num_left_out,
        "basis": index.basis,
        "warnings": index.manifest.warnings,
        "layouts": index.manifest.layouts,
    }
    yield json.dumps(header).encode() + b"\n"
    order = np.argsort(index.entries["shard_hash"])
    for start in range(0, len(order), AT_ONCE):
        yield index.entries[order[start : start + AT_ONCE]].tobytes()


def read(path: Path, manifest: Manifest, shard: Shard) -> ManifestIndex | None:
    """Return the shard's index, or None if the file is missing, truncated or damaged.

    This also restores to `manifest` what the original scan found: its warnings, and its layouts (facts about each file,
    such as its quoting, that take a full read to learn).
    """
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            entries = _StoredEntries(file, header["requests"]).of_shard(shard)
        index = ManifestIndex(
            manifest=manifest,
            entries=entries,
            digest=header["digest"],
            num_requests=header["requests"],
            num_records=header["records"],
            file_starts=header["file_starts"],
            questions=Catalogue(*header["questions"]),
            num_left_out=header["left_out"],
            basis=header["basis"],
        )
        warnings = header["warnings"]
        layouts = header["layouts"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    # A disk block that was lost reads as zeros, and a valid position is never 0.
    if not entries["position"].all():
        return None
    manifest.layouts.update(layouts)
    for warning in warnings:
        manifest.warn(warning)
    return index


class _StoredEntries:
    """The entries that follow the header of an open file."""

    def __init__(self, file: BinaryIO, count: int) -> None:
        self._file = file
        self._count = count
        self._start = file.tell()
        file_size = file.seek(0, os.SEEK_END)
        if file_size != self._start + count * ENTRY.itemsize:
            raise ValueError("the file is not whole")

    def of_shard(self, shard: Shard) -> np.ndarray:
        """Return a shard's entries, in the manifest's order."""
        first = self._lower_bound(shard.hashes.start)
        end = self._lower_bound(shard.hashes.stop)
        entries = np.zeros(end - first, ENTRY)
        for start in range(first, end, AT_ONCE):
            chunk = self._read(start, min(AT_ONCE, end - start))
            if shard.count == 1:
                # With a single shard, an entry's `number` is its final index. This avoids the copy that sorting makes.
                entries[chunk["number"]] = chunk
            else:
                entries[start - first : start - first + len(chunk)] = chunk
        return entries if shard.count == 1 else entries[np.argsort(entries["number"])]

    def _lower_bound(self, bound: int) -> int:
        """Return the index of the first entry whose shard hash is at least `bound`, by binary search in the file."""
        return bisect_left(range(self._count), bound, key=lambda row: int(self._read(row, 1)["shard_hash"][0]))

    def _read(self, first: int, count: int) -> np.ndarray:
        self._file.seek(self._start + first * ENTRY.itemsize)
        return np.frombuffer(self._file.read(count * ENTRY.itemsize), ENTRY)
