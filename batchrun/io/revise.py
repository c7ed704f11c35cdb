"""Changes rows that are already stored. If the process is killed at any point, no key loses its current row.

Both `batchrun run` and `batchrun compact` use this module. A key is a row's id and question id, and the key's current
row is its latest version. A part is one Arrow file of rows, and its stamp is its size and timestamps. `entries` are
items of the `StoredIndex`, each of which locates one row.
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

# The most metadata to put in one table. Requests may share one long metadata string, but each row gets its own copy.
_METADATA_BYTES_AT_ONCE = 8 << 20


def with_new_metadata(
    folder: OutputFolder, stored: StoredIndex, entries: np.ndarray, requests: list[Request]
) -> Iterator[pa.Table]:
    """Yield tables with a new version of each entry's row. The row of `entries[i]` gets `requests[i]`'s metadata."""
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
    """Move these entries' rows to _batchrun/replaced. Set `are_current` if they are current rows, not old versions.

    The new files are named by a hash of their rows, so two processes that do this at once write the same files.

    A part that changed after it was indexed is left for a later call, because a live run may be adding to it. A part
    that ends up empty is not deleted, because a reader may have listed it already.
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
        if are_current:
            # Another process may just have written a _SUCCESS that counts these rows. `add_part` removes that file.
            folder.add_part(part, staying)
        else:
            folder.write_part(part, staying)


def outdated_parts(folder: OutputFolder, stored: StoredIndex) -> list[Path]:
    """Return the parts that still have an older schema, in a folder whose format has been upgraded.

    They must be rewritten, because generic Arrow readers need all files to have the same schema.
    """
    if not folder.was_upgraded:
        return []
    outdated = []
    for part in stored.parts:
        with contextlib.suppress(FileNotFoundError):
            if is_outdated(part):
                outdated.append(part)
    return outdated


def upgrade(folder: OutputFolder, stored: StoredIndex, parts: list[Path]) -> None:
    """Rewrite each part in the current format, with the same name and rows. Skip parts changed since indexing."""
    for part in parts:
        with contextlib.suppress(FileNotFoundError):
            table = folder.read_part(part)
            if stamp_of(part) == stored.parts[part]:
                folder.write_part(part, table)
