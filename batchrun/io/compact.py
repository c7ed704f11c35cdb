"""Merges the small parts of an output folder into large ones, for `batchrun compact`.

A part is one Arrow file of result rows. The `StoredIndex` has an entry for each row, which says which part holds it.
If a row is stored more than once, one copy is "current" and the others are "replaced", which means they can be removed.

A merged part is written completely before its source parts are deleted, so killing the process at worst leaves two
identical copies of some rows. Among identical copies, the current one is in the part whose name sorts first. A merged
part's name sorts before its sources' names, so no other process removes its rows as replaced.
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

MERGED_BYTES = 128 << 20  # The target size of a merged part.
# Each compaction puts a "generation" number into its parts' names. It counts down, so that newer names sort first.
_FIRST_GENERATION = 999_999


def compact(folder: OutputFolder) -> dict[str, int]:
    """Merge the small parts. Return the number of rows, and the number of files before and after."""
    try:
        stored = load_index(folder)
    except RowsMissing:
        # Hide the _SUCCESS marker, since other tools have no other way to tell that the results are incomplete.
        folder.success.hold()
        raise
    files_before = len(stored.parts)
    folder.restore()  # Rewrite any of the folder's metadata files that have been lost.
    folder.success.hold()  # Hide _SUCCESS while rows are being moved.

    if len(stored.replaced):
        set_aside(folder, stored, stored.replaced)  # This moves the rows to _batchrun/replaced.
        del stored  # Free the old index first, so that two are never in memory at once.
        stored = load_index(folder)
        if len(stored.replaced):
            raise changed_meanwhile(folder)

    # The parts that the folder should hold if no other process changes it, each with its stamp (size and timestamps).
    expected_parts = dict(stored.parts)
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

    for part in outdated_parts(folder, stored):  # Rewrite the remaining parts that have an older file format.
        upgrade(folder, stored, [part])
        expected_parts[part] = stamp_of(part)
    folder.remove_abandoned_files()
    # Restore _SUCCESS, unless another process has changed the parts in the meantime.
    folder.success.release(lambda: folder.parts() == expected_parts)
    return {"rows": len(stored.current), "files_before": files_before, "files_after": len(folder.parts())}


def _next_generation(stored: StoredIndex) -> int:
    """Return this compaction's generation number, which is lower than that of every existing merged part."""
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
    """Yield groups of parts whose total size is at most MERGED_BYTES, as {index in `stored.parts`: path}.

    A part that already has at least half that size is left alone.
    """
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
    if len(group) > 1:  # A single leftover part has nothing to be merged with.
        yield group
