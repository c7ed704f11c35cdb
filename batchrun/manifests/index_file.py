"""An index on disk: a line of JSON, then the entries by shard hash, so that any shard is one contiguous read."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from batchrun.core.shards import Shard
from batchrun.manifests.catalogue import Catalogue
from batchrun.manifests.index import AT_ONCE, ENTRY, ManifestIndex
from batchrun.manifests.manifest import Manifest


def encode(index: ManifestIndex) -> Iterator[bytes]:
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
    """The shard's index, or None if the file is absent or not whole. It also tells the manifest what the scan found."""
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
            own = np.zeros(end - first, ENTRY)
            for at in range(first, end, AT_ONCE):
                some = entries(at, min(AT_ONCE, end - at))
                own[some["number"] if shard.count == 1 else slice(at - first, at - first + len(some))] = some
        own = own if shard.count == 1 else own[np.argsort(own["number"])]
        index = ManifestIndex(
            manifest,
            own,
            digest=header["digest"],
            num_requests=header["requests"],
            num_records=header["records"],
            file_starts=header["file_starts"],
            questions=Catalogue(*header["questions"]),
            num_left_out=header["left_out"],
            basis=header["basis"],
        )
        warnings, layouts = header["warnings"], header["layouts"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if not own["position"].all():  # A lost block reads as zeros.
        return None
    manifest.layouts.update(layouts)
    for warning in warnings:
        manifest.warn(warning)
    return index
