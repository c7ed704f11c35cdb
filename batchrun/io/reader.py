"""Reads a whole output into one table, for `batchrun.read_results`."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.io.folder import OutputFolder, is_output
from batchrun.io.keys import current_and_replaced, keys_of
from batchrun.io.schema import SCHEMA
from batchrun.io.stored import read_consistently


def read_current_rows(output: str | os.PathLike[str]) -> pa.Table:
    """Return the latest version of the row for each (id, question id) pair in an output folder."""
    path = Path(output)
    if not is_output(path):
        raise FileNotFoundError(f"{path} is not a batchrun output folder")
    folder = OutputFolder(path)
    return read_consistently(folder, read=lambda: _read_once(folder), count_rows=len)


def _read_once(folder: OutputFolder) -> pa.Table:
    """Read all parts (the Arrow files of rows), and drop the rows that a later version has replaced."""
    tables = [SCHEMA.empty_table()]  # Concatenation needs at least one table, and an output may have no parts.
    tables += [folder.read_part(part) for part in folder.parts()]
    keys = np.concatenate([keys_of(table) for table in tables])
    all_rows = pa.concat_tables(tables)
    _, replaced = current_and_replaced(keys, all_rows["row_version"].to_numpy())
    if not len(replaced):  # Skip the filter, which would copy every row.
        return all_rows
    is_current = np.ones(len(all_rows), bool)
    is_current[replaced] = False
    return all_rows.filter(is_current)
