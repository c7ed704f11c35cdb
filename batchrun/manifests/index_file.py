"""Keeps a manifest's index on disk, so that a large manifest is scanned once and not by every run and shard.

The file has a line of JSON, and then the entries by their shard hashes. So any shard is one contiguous read.
"""

import json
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
    """Return the shard's index, or None if the file is absent or not whole.

    The manifest also gets the warnings and the layouts that the scan found.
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
    if not entries["position"].all():  # A lost block reads as zeros.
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
        if file.seek(0, 2) != self._start + count * ENTRY.itemsize:
            raise ValueError("the file is not whole")

    def of_shard(self, shard: Shard) -> np.ndarray:
        """Return a shard's entries, in the manifest's order."""
        first = self._first_with_hash_from(shard.hashes.start)
        end = self._first_with_hash_from(shard.hashes.stop)
        entries = np.zeros(end - first, ENTRY)
        for start in range(first, end, AT_ONCE):
            piece = self._read(start, min(AT_ONCE, end - start))
            if shard.count == 1:  # Each goes straight to its place, since sorting them would take a copy of all.
                entries[piece["number"]] = piece
            else:
                entries[start - first : start - first + len(piece)] = piece
        return entries if shard.count == 1 else entries[np.argsort(entries["number"])]

    def _first_with_hash_from(self, bound: int) -> int:
        return bisect_left(range(self._count), bound, key=lambda row: int(self._read(row, 1)["shard_hash"][0]))

    def _read(self, first: int, count: int) -> np.ndarray:
        self._file.seek(self._start + first * ENTRY.itemsize)
        return np.frombuffer(self._file.read(count * ENTRY.itemsize), ENTRY)
