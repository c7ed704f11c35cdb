"""Merges an output's small parts into large ones, for `batchrun compact`.

A part is one Arrow file of rows. The `StoredIndex` has an entry for each row, which says in which part it is.

A merged part is written whole before its sources are deleted, so a kill leaves at worst two equal copies of some rows.
Its name sorts before theirs. That makes its copies the current ones, so no other process removes them as replaced.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.core.stamps import stamp_of
from batchrun.io.files import sync_folder, unique_name
from batchrun.io.folder import OutputFolder
from batchrun.io.revise import outdated_parts, set_aside, upgrade
from batchrun.io.stored import RowsMissing, StoredIndex, changed_meanwhile, load_index

MERGED_BYTES = 128 << 20
_FIRST_GENERATION = 999_999  # Generations count down, so that each one's names sort before the last one's.


def compact(folder: OutputFolder) -> dict[str, int]:
    """Merge the small parts, and return the number of rows, and of files before and after."""
    try:
        stored = load_index(folder)
    except RowsMissing:
        folder.success.hold()  # Plain readers have nothing else to go by.
        raise
    files_before = len(stored.parts)
    folder.restore()
    folder.success.hold()  # _SUCCESS is hidden while rows are being moved.

    if len(stored.replaced):
        set_aside(folder, stored, stored.replaced)
        del stored  # Two indices would take twice the memory.
        stored = load_index(folder)
        if len(stored.replaced):
            raise changed_meanwhile(folder)

    expected_parts = dict(stored.parts)  # What the folder holds if nobody else changes it.
    generation = _next_generation(stored)
    part_of_entry = np.ascontiguousarray(stored.current["part"])
    for group in _groups_to_merge(stored):
        is_in_group = np.isin(np.arange(len(stored.parts)), list(group))
        is_entry_of_group = is_in_group[part_of_entry]
        merged_part = _write_merged_part(folder, stored, stored.current[is_entry_of_group], generation)
        if merged_part is not None:
            expected_parts[merged_part] = stamp_of(merged_part)
        for part in group.values():
            is_unchanged_or_gone = stamp_of(part) in (stored.parts[part], None)
            if not is_unchanged_or_gone:
                raise changed_meanwhile(folder)
            part.unlink(missing_ok=True)
            del expected_parts[part]
        sync_folder(folder.path)

    for part in outdated_parts(folder, stored):
        upgrade(folder, stored, [part])
        expected_parts[part] = stamp_of(part)
    folder.remove_abandoned_files()
    folder.success.release(lambda: folder.parts() == expected_parts)
    return {"rows": len(stored.current), "files_before": files_before, "files_after": len(folder.parts())}


def _next_generation(stored: StoredIndex) -> int:
    """Return the number for the names of this compaction's parts, which is below that of every earlier one."""
    generation = _FIRST_GENERATION
    for part in stored.parts:
        match = re.match(r"merged-(\d+)", part.name)
        if match:
            generation = min(generation, int(match[1]) - 1)
    return generation


def _write_merged_part(folder: OutputFolder, stored: StoredIndex, entries: np.ndarray, generation: int) -> Path | None:
    """Copy these entries' rows into a new part, and return its path, or None if there are no rows."""
    tables = [table for _, table in stored.fetch(folder, entries)]
    if not tables:
        return None
    merged_part = folder.path / f"merged-{generation:06}-{unique_name()}.arrow"
    folder.add_part(merged_part, pa.concat_tables(tables), only_moves_rows=True)
    return merged_part


def _groups_to_merge(stored: StoredIndex) -> Iterator[dict[int, Path]]:
    """Yield groups of parts that fit into one, by their numbers. A part that is at least half full stays as it is."""
    group: dict[int, Path] = {}
    group_bytes = 0
    for number, (part, stamp) in enumerate(stored.parts.items()):
        if stamp is None or stamp.size >= MERGED_BYTES // 2:
            continue
        if group_bytes + stamp.size > MERGED_BYTES:
            yield group
            group = {}
            group_bytes = 0
        group[number] = part
        group_bytes += stamp.size
    if len(group) > 1:
        yield group
