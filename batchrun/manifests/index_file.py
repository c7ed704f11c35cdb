"""An index on disk: a line of JSON, then the entries by shard hash, so that any shard is one contiguous read."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from batchrun.manifests.index import ENTRY, ManifestIndex
from batchrun.manifests.manifest import Manifest
from batchrun.shards import Shard

_ENTRIES_AT_ONCE = 1 << 18


def encode(index: ManifestIndex, warnings: list[str]) -> Iterator[bytes]:
    header = {
        "digest": index.digest,
        "requests": index.num_requests,
        "records": index.num_records,
        "warnings": warnings,
    }
    yield json.dumps(header).encode() + b"\n"
    order = np.argsort(index.entries["shard_hash"])
    for start in range(0, len(order), _ENTRIES_AT_ONCE):
        yield index.entries[order[start : start + _ENTRIES_AT_ONCE]].tobytes()


def read(path: Path, manifest: Manifest, shard: Shard) -> tuple[ManifestIndex, list[str]] | None:
    """The shard's index and the scan's warnings. None if the file is absent or not whole."""
    try:
        with path.open("rb") as file:
            header, start = json.loads(file.readline()), file.tell()
            if file.seek(0, 2) != start + header["requests"] * ENTRY.itemsize:
                return None

            def entries(first: int, count: int) -> np.ndarray:
                file.seek(start + first * ENTRY.itemsize)
                return np.frombuffer(file.read(count * ENTRY.itemsize), ENTRY)

            first, end = (
                bisect_left(range(header["requests"]), bound, key=lambda at: int(entries(at, 1)["shard_hash"][0]))
                for bound in (shard.hashes.start, shard.hashes.stop)
            )
            own = entries(first, end - first)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if not own["position"].all():  # A lost block reads as zeros.
        return None
    counts = header["requests"], header["records"]
    return ManifestIndex(manifest, own[np.argsort(own["number"])], header["digest"], *counts), header["warnings"]
