"""Appends rows to an output folder."""

import time
from pathlib import Path

import pyarrow as pa

from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA, Result, result_table

FLUSH_SECONDS = 2.0
PART_BYTES = 4 << 20
_MOST_UNFLUSHED_BYTES, _ROW_BYTES = 8 << 20, 1000  # The second is about what a row takes besides its metadata.


class PartWriter:
    """Replaces its newest part until that is full, so the number of files follows the results' size, not the time."""

    def __init__(self, folder: OutputFolder, run_name: str) -> None:
        self._folder = folder
        self._run_name = run_name
        self._number = 0
        self._part = SCHEMA.empty_table()
        self._results: list[Result] = []
        self._tables: list[pa.Table] = []
        self._unflushed_bytes = 0
        self._flushed_at = time.monotonic()
        self.written: dict[Path, None] = {}  # Its parts so far, in order.

    @staticmethod
    def warm_up() -> None:
        """Arrow imports pandas on first use, if that is installed, which would take a core from the workers."""
        pa.array([0])

    def add(self, result: Result) -> None:
        self._results.append(result)
        self._unflushed_bytes += _ROW_BYTES + len(result.request.own_metadata) + len(result.request.shared_metadata)
        if self._unflushed_bytes >= _MOST_UNFLUSHED_BYTES:
            self.flush()

    def add_table(self, table: pa.Table) -> None:
        self._tables.append(table)
        self._unflushed_bytes += table.nbytes

    def flush_if_due(self) -> None:
        if self._unflushed_bytes >= _MOST_UNFLUSHED_BYTES or time.monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not (tables := self._tables + ([result_table(self._results)] if self._results else [])):
            return
        part = pa.concat_tables([self._part, *tables]).combine_chunks()
        path = self._folder.path / f"part-{self._run_name}-{self._number:05}.arrow"
        self._folder.add_part(path, part)
        self.written[path] = None
        self._part, self._results, self._tables = part, [], []
        self._unflushed_bytes, self._flushed_at = 0, time.monotonic()
        if part.nbytes >= PART_BYTES:
            self._number += 1
            self._part = SCHEMA.empty_table()
