"""Changes to rows that are already stored. A kill at any point leaves every key's current row in place."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.errors import JobError
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import Row
from batchrun.io.stored import StoredIndex, keys_of
from batchrun.requests import content_hash


def with_new_metadata(
    folder: OutputFolder, stored: StoredIndex, entries: np.ndarray, metadata: list[str]
) -> Iterator[Row]:
    """The next version of each entry's row, equal but for its metadata."""
    for _, table, chosen, rows in _locate(folder, stored, entries):
        if len(rows) < len(chosen):
            raise JobError(f"another run changed {folder.path} meanwhile; run the same command again")
        for index, row in zip(chosen, table.take(rows).to_pylist(), strict=True):
            yield row | {"metadata": metadata[index], "row_version": row["row_version"] + 1}


def set_aside(folder: OutputFolder, stored: StoredIndex, entries: np.ndarray) -> None:
    """Moves these rows under _batchrun/replaced. Two processes that do it at once write the same files.

    A part that ends up empty stays, because a reader may have listed it already.
    """
    for part, table, _, rows in _locate(folder, stored, entries):
        if not rows:
            continue
        leaving = np.zeros(len(table), bool)
        leaving[rows] = True
        moved = table.filter(leaving)
        name = f"{part.stem}-{content_hash(moved.select(['id', 'question_id', 'row_version']).to_pydict())[:16]}.arrow"
        folder.write_part(folder.state / "replaced" / name, moved)
        folder.write_part(part, table.filter(~leaving))


def _locate(
    folder: OutputFolder, stored: StoredIndex, entries: np.ndarray
) -> Iterator[tuple[Path, pa.Table, list[int], list[int]]]:
    """Per part: its table, the entries in it, and those of their rows that are still there.

    Rows are found by key and version, since another process may have rewritten the part after it was indexed.
    """
    for number in np.unique(entries["part"]):
        part = stored.parts[number]
        table = folder.read_part(part)
        versions = table["row_version"].to_pylist()
        row_of = {pair: row for row, pair in enumerate(zip(keys_of(table).tolist(), versions, strict=True))}
        chosen = np.flatnonzero(entries["part"] == number)
        pairs = entries[chosen][["key", "version"]].tolist()
        yield part, table, chosen.tolist(), [row_of[pair] for pair in pairs if pair in row_of]
