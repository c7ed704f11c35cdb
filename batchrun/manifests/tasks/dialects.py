"""Tells from a table's file how the numbers in its cells may be written."""

import csv
from pathlib import Path

from batchrun.errors import Refusal
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import Source
from batchrun.manifests.tasks.cells import Dialect


def dialect_of(source: Source, num_columns: int, encoding: str | None) -> Dialect:
    """Look at the start of the source's file. Rows that come from no text file are plain."""
    path = source.folder / Path(source.name).name
    if source.unit == "row" or not path.is_file():
        return Dialect.PLAIN
    try:
        opening = TextFile(path, encoding).opening
    except (OSError, Refusal):
        return Dialect.PLAIN
    if opening.lstrip("\ufeff \t\r\n[").startswith("{"):
        return Dialect.JSON
    for line in opening.splitlines():
        # The first line that is as wide as the table is its header.
        for delimiter in ";,\t|":
            if len(next(csv.reader([line], delimiter=delimiter), [])) >= max(num_columns, 2):
                return Dialect.SEMICOLONS if delimiter == ";" else Dialect.PLAIN
    return Dialect.PLAIN
