"""Appends rows to an output folder."""

import time

import pyarrow as pa

from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA, Row

FLUSH_SECONDS = 2.0
PART_BYTES = 4 << 20
_MAX_UNFLUSHED_ROWS = 8192


class PartWriter:
    """Replaces its newest part until that is full, so the number of files follows the results' size, not the time."""

    def __init__(self, folder: OutputFolder, run_name: str) -> None:
        self._folder = folder
        self._run_name = run_name
        self._number = 0
        self._part = SCHEMA.empty_table()
        self._unflushed: list[Row] = []
        self._flushed_at = time.monotonic()

    @staticmethod
    def warm_up() -> None:
        """Arrow imports pandas on first use, if that is installed, which would take a core from the workers."""
        pa.array([0])

    def add(self, row: Row) -> None:
        self._unflushed.append(row)

    def flush_if_due(self) -> None:
        if len(self._unflushed) >= _MAX_UNFLUSHED_ROWS or time.monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not self._unflushed:
            return
        part = pa.concat_tables([self._part, pa.Table.from_pylist(self._unflushed, SCHEMA)]).combine_chunks()
        self._folder.add_part(self._folder.path / f"part-{self._run_name}-{self._number:05}.arrow", part)
        self._part, self._unflushed, self._flushed_at = part, [], time.monotonic()
        if part.nbytes >= PART_BYTES:
            self._number += 1
            self._part = SCHEMA.empty_table()
