"""Changes to rows that are already stored. A kill at any point leaves every key's current row in place."""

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

_METADATA_AT_ONCE = 8 << 20


def with_new_metadata(
    folder: OutputFolder, stored: StoredIndex, entries: np.ndarray, requests: list[Request]
) -> Iterator[pa.Table]:
    """The next version of each entry's row, equal but for its metadata, which is its request's."""
    for chosen, table in stored.fetch(folder, entries):
        own = [requests[at] for at in chosen.tolist()]
        size = max(_METADATA_AT_ONCE // max(len(each.own_metadata) + len(each.shared_metadata) for each in own), 1)
        for start in range(0, len(own), size):
            rows = table.slice(start, size)
            rows = with_column(rows, "metadata", [each.metadata for each in own[start : start + size]])
            yield with_column(rows, "row_version", rows["row_version"].to_numpy() + 1)


def set_aside(folder: OutputFolder, stored: StoredIndex, entries: np.ndarray, are_current: bool = False) -> None:
    """Moves these rows under _batchrun/replaced. Two processes that do it at once write the same files.

    A part that changed after it was indexed is left for a later call: a live run may be adding to it. A part that ends
    up empty stays, because a reader may have listed it already.
    """
    # A rival may just have counted the current rows into _SUCCESS.
    write = folder.add_part if are_current else folder.write_part
    for part, table, _, rows in stored.locate(folder, entries):
        leaving = np.isin(np.arange(len(table)), rows)
        if not leaving.any():
            continue
        moved = table.filter(leaving)
        name = f"{part.stem}-{content_hash(moved.select(['id', 'question_id', 'row_version']).to_pydict())[:16]}.arrow"
        folder.write_part(folder.state / "replaced" / name, moved)
        if stamp_of(part) == stored.parts[part]:
            write(part, table.filter(~leaving))


def outdated_parts(folder: OutputFolder, stored: StoredIndex) -> list[Path]:
    """Those of an earlier format, in a folder that also has later ones. A plain reader needs one schema."""
    found = []
    for part in stored.parts if folder.was_upgraded else ():
        with contextlib.suppress(FileNotFoundError):
            found += [part] * is_outdated(part)
    return found


def upgrade(folder: OutputFolder, stored: StoredIndex, parts: list[Path]) -> None:
    """Writes each again under its own name, with the same rows."""
    for part in parts:
        with contextlib.suppress(FileNotFoundError):
            table = folder.read_part(part)
            if stamp_of(part) == stored.parts[part]:
                folder.write_part(part, table)
