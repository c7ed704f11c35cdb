"""Reads results as one row per key."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA
from batchrun.io.stored import current_rows, despite_merges, keys_of


def read_current_rows(output: str | os.PathLike[str]) -> pa.Table:
    path = Path(output)
    if not (path / "_batchrun").is_dir():
        raise FileNotFoundError(f"{path} is not a batchrun output folder")
    folder = OutputFolder(path)
    parts = [SCHEMA.empty_table(), *despite_merges(folder, lambda: list(map(folder.read_part, folder.parts())))]
    table = pa.concat_tables(parts)
    is_current = np.zeros(len(table), bool)
    is_current[current_rows(np.concatenate([keys_of(part) for part in parts]), table["row_version"].to_numpy())] = True
    return table if is_current.all() else table.filter(is_current)
