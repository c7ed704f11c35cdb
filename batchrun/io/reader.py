"""Reads results as one row per key."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.io.folder import OutputFolder, is_output
from batchrun.io.keys import current_and_replaced, keys_of
from batchrun.io.schema import SCHEMA
from batchrun.io.stored import read_whole


def read_current_rows(output: str | os.PathLike[str]) -> pa.Table:
    if not is_output(path := Path(output)):
        raise FileNotFoundError(f"{path} is not a batchrun output folder")
    folder = OutputFolder(path)

    def read() -> pa.Table:
        parts = [SCHEMA.empty_table(), *map(folder.read_part, folder.parts())]
        table, keys = pa.concat_tables(parts), np.concatenate([keys_of(part) for part in parts])
        is_current = np.ones(len(table), bool)
        is_current[current_and_replaced(keys, table["row_version"].to_numpy())[1]] = False
        return table if is_current.all() else table.filter(is_current)

    return read_whole(folder, read, len)
