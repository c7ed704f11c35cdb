"""Merges small parts into large ones."""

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
_FIRST_GENERATION = 999_999


def compact(folder: OutputFolder) -> dict[str, int]:
    """A merged part is whole before its sources go, so a kill leaves at worst two equal copies of some rows.

    Its name sorts before theirs. Its copies are therefore the current ones, which nobody sets aside.
    """
    try:
        stored = load_index(folder)
    except RowsMissing:
        folder.success.hold()  # Plain readers have nothing else to go by.
        raise
    files_before = len(stored.parts)
    folder.restore()
    folder.success.hold()
    if len(stored.replaced):
        set_aside(folder, stored, stored.replaced)
        del stored
        stored = load_index(folder)
        if len(stored.replaced):
            raise changed_meanwhile(folder)
    generations = [int(match[1]) for part in stored.parts if (match := re.match(r"merged-(\d+)", part.name))]
    generation = min(generations, default=_FIRST_GENERATION + 1) - 1
    expected = dict(stored.parts)
    numbers = np.ascontiguousarray(stored.current["part"])
    for group in _groups(stored):
        entries = stored.current[np.isin(np.arange(len(stored.parts)), list(group))[numbers]]
        if tables := [table for _, table in stored.fetch(folder, entries)]:
            merged = folder.path / f"merged-{generation:06}-{unique_name()}.arrow"
            folder.add_part(merged, pa.concat_tables(tables), only_moves_rows=True)
            expected[merged] = stamp_of(merged)
        for part in group.values():
            if stamp_of(part) not in (stored.parts[part], None):
                raise changed_meanwhile(folder)
            part.unlink(missing_ok=True)
            del expected[part]
        sync_folder(folder.path)
    for part in outdated_parts(folder, stored):
        upgrade(folder, stored, [part])
        expected[part] = stamp_of(part)
    folder.remove_abandoned_files()
    folder.success.release(lambda: folder.parts() == expected)
    return {"rows": len(stored.current), "files_before": files_before, "files_after": len(folder.parts())}


def _groups(stored: StoredIndex) -> Iterator[dict[int, Path]]:
    """Parts to merge, by their numbers. One that is at least half full stays as it is."""
    group: dict[int, Path] = {}
    size = 0
    for number, (part, stamp) in enumerate(stored.parts.items()):
        if stamp is not None and stamp.size < MERGED_BYTES // 2:
            if size + stamp.size > MERGED_BYTES:
                yield group
                group, size = {}, 0
            group[number] = part
            size += stamp.size
    if len(group) > 1:
        yield group
