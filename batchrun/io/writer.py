"""Appends rows to an output folder."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from batchrun.io.folder import OutputFolder
from batchrun.io.result_batch import ResultBatch

FLUSH_SECONDS = 2.0
PART_BYTES = 4 << 20  # A part (one Arrow file of rows) is full once it reaches this size.
_MAX_UNFLUSHED_BYTES = 8 << 20
_ROW_BYTES = 600  # The approximate size of a row, excluding its metadata and embeddings.
_NUMBER_BYTES = 8  # An embedding's number takes 4 in a part, and several times that while it is buffered.


class PartWriter:
    """Collects one run's rows, and writes them as part files.

    Each flush rewrites the newest part with the new rows added, until that part is full. The number of files therefore
    depends on the size of the results, not on how long the run takes. When rows arrive quickly, a background thread
    writes one part while the next is collected.
    """

    def __init__(self, folder: OutputFolder, run_name: str) -> None:
        self._folder = folder
        self._run_name = run_name
        self._part_number = 0
        # The rows that the newest part holds so far. Even an empty table would import pandas. See `warm_up`.
        self._open_part: pa.Table | None = None
        self._results: list[ResultBatch] = []
        self._tables: list[pa.Table] = []
        self._unflushed_bytes = 0
        self._flushed_at = time.monotonic()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._write_in_progress: Future[None] | None = None
        self.written: dict[Path, None] = {}  # The parts written so far. The dict serves as an ordered set.

    @staticmethod
    def warm_up() -> None:
        """Trigger Arrow's lazy import of pandas now, so that it does not take a CPU core from the workers later."""
        pa.array([0])

    def add(self, results: ResultBatch) -> None:
        """Buffer new results, and start a background flush if the buffer is full."""
        requests = results.requests
        metadata_bytes = sum(map(len, requests.own_metadata)) + sum(map(len, requests.shared_metadata))
        num_bytes = _ROW_BYTES * len(results) + metadata_bytes + _NUMBER_BYTES * _embedded_numbers(results)
        if num_bytes > _MAX_UNFLUSHED_BYTES and len(results) > 1:
            # Split an oversized batch, so that a single flush never converts too much data at once.
            middle = len(results) // 2
            self.add(results.take(range(middle)))
            self.add(results.take(range(middle, len(results))))
            return
        self._results.append(results)
        self._unflushed_bytes += num_bytes
        if self._unflushed_bytes >= _MAX_UNFLUSHED_BYTES:
            self.flush(waits=False)

    def add_table(self, table: pa.Table) -> None:
        """Buffer rows that are already in the results' schema."""
        self._tables.append(table)
        self._unflushed_bytes += table.nbytes

    def flush_if_due(self) -> None:
        """Flush if the buffer is full, or if FLUSH_SECONDS have passed since the last flush."""
        if self._unflushed_bytes >= _MAX_UNFLUSHED_BYTES or time.monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self.flush()

    def flush(self, waits: bool = True) -> None:
        """Write all buffered rows. If `waits` is False, write in the background; the next flush raises any error."""
        new_tables = list(self._tables)
        if self._results:
            new_tables.append(ResultBatch.joined(self._results).table())
        self._finish_write()
        if not new_tables:
            return
        tables = [self._open_part, *new_tables] if self._open_part is not None else new_tables
        part = pa.concat_tables(tables).combine_chunks()
        path = self._folder.path / f"part-{self._run_name}-{self._part_number:05}.arrow"
        if waits:
            self._folder.add_part(path, part)
        else:
            self._write_in_progress = self._thread.submit(self._folder.add_part, path, part)
        self.written[path] = None
        self._results = []
        self._tables = []
        self._unflushed_bytes = 0
        self._flushed_at = time.monotonic()
        if part.nbytes >= PART_BYTES:
            self._part_number += 1
            self._open_part = None
        else:
            self._open_part = part

    def _finish_write(self) -> None:
        """Wait for the background write, if there is one, and raise its error if it failed."""
        write = self._write_in_progress
        self._write_in_progress = None
        if write is not None:
            write.result()


def _embedded_numbers(results: ResultBatch) -> int:
    """Return how many numbers the rows' embeddings hold."""
    columns = results.outcomes.columns
    vectors = list(filter(None, columns.get("embedding", ())))
    for of_row in filter(None, columns.get("embeddings", ())):
        vectors += of_row
    return sum(map(len, vectors))
