"""Changes rows that are already stored. A kill at any point leaves every key's current row in place.

Runs and `batchrun compact` call it. A key is a row's id and question id, and its current row is its latest version. A
part is one Arrow file of rows. `entries` are items of the `StoredIndex`, each of which locates one row.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.core.columns import with_column
from batchrun.core.requests import Request, content_hash
from batchrun.core.stamps import stamp_of
from batchrun.io.folder import OutputFolder
from batchrun.io.parts import is_outdated
from batchrun.io.stored import StoredIndex

_METADATA_BYTES_AT_ONCE = 8 << 20  # Requests may share long metadata, of which each row gets a copy.


def with_new_metadata(
    folder: OutputFolder, stored: StoredIndex, entries: np.ndarray, requests: list[Request]
) -> Iterator[pa.Table]:
    """Yield the next version of each entry's row, which has the metadata of the request at the same index."""
    for entry_indices, table in stored.fetch(folder, entries):
        part_requests = [requests[index] for index in entry_indices.tolist()]
        longest_metadata = max(len(request.own_metadata) + len(request.shared_metadata) for request in part_requests)
        rows_at_once = max(_METADATA_BYTES_AT_ONCE // longest_metadata, 1)
        for start in range(0, len(part_requests), rows_at_once):
            batch_requests = part_requests[start : start + rows_at_once]
            rows = table.slice(start, rows_at_once)
            rows = with_column(rows, "metadata", [request.metadata for request in batch_requests])
            yield with_column(rows, "row_version", rows["row_version"].to_numpy() + 1)


def set_aside(folder: OutputFolder, stored: StoredIndex, entries: np.ndarray, are_current: bool = False) -> None:
    """Move these entries' rows under _batchrun/replaced. Two processes that do it at once write the same files.

    A part that changed after it was indexed is left for a later call: a live run may be adding to it. A part that ends
    up empty stays, because a reader may have listed it already.
    """
    for located in stored.locate(folder, entries):
        part = located.part
        is_leaving = np.isin(np.arange(len(located.table)), located.rows)
        if not is_leaving.any():
            continue
        leaving = located.table.filter(is_leaving)
        digest = content_hash(leaving.select(["id", "question_id", "row_version"]).to_pydict())
        folder.write_part(folder.state / "replaced" / f"{part.stem}-{digest[:16]}.arrow", leaving)
        if stamp_of(part) != stored.parts[part]:
            continue
        staying = located.table.filter(~is_leaving)
        if are_current:  # Another process may just have counted these rows into _SUCCESS, which must then go.
            folder.add_part(part, staying)
        else:
            folder.write_part(part, staying)


def outdated_parts(folder: OutputFolder, stored: StoredIndex) -> list[Path]:
    """Return the parts of an earlier format, in a folder that also has later ones. A plain reader needs one schema."""
    if not folder.was_upgraded:
        return []
    outdated = []
    for part in stored.parts:
        with contextlib.suppress(FileNotFoundError):
            if is_outdated(part):
                outdated.append(part)
    return outdated


def upgrade(folder: OutputFolder, stored: StoredIndex, parts: list[Path]) -> None:
    """Write each part again in today's format, under its own name and with the same rows."""
    for part in parts:
        with contextlib.suppress(FileNotFoundError):
            table = folder.read_part(part)
            if stamp_of(part) == stored.parts[part]:
                folder.write_part(part, table)
