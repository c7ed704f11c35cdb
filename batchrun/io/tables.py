"""Rebatches and sorts streams of Arrow tables that are too large to hold in memory."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

BUCKET_BYTES = 64 << 20  # The approximate amount of data that `Sorter` sorts in memory at a time.
_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 1 << 16


def in_batches(tables: Iterable[pa.Table], max_rows: int = _BATCH_ROWS) -> Iterator[pa.Table]:
    """Yield the same rows in contiguous batches of a bounded size. Small tables are joined, and large ones split."""
    pieces: list[pa.Table] = []
    batch_rows = 0
    batch_bytes = 0
    for table in tables:
        bytes_per_row = table.nbytes / max(len(table), 1)
        while len(table):
            # The + 1 rounds up, so that at least one row is taken even if it is larger than a whole batch.
            rows_until_full = int((_BATCH_BYTES - batch_bytes) / max(bytes_per_row, 1)) + 1
            num_taken = min(len(table), max_rows - batch_rows, rows_until_full)
            pieces.append(table.slice(0, num_taken))
            table = table.slice(num_taken)
            batch_rows += num_taken
            batch_bytes += int(num_taken * bytes_per_row)
            if batch_rows >= max_rows or batch_bytes >= _BATCH_BYTES:
                yield pa.concat_tables(pieces).combine_chunks()
                pieces = []
                batch_rows = 0
                batch_bytes = 0
    if pieces:
        yield pa.concat_tables(pieces).combine_chunks()


class Cursor:
    """Takes any number of rows at a time from a stream of tables."""

    def __init__(self, tables: Iterator[pa.Table]) -> None:
        self._tables = tables
        self._remainder: pa.Table | None = None  # What is left of the last table.

    def take(self, count: int) -> list[pa.Table]:
        """Return the next `count` rows, as slices of the tables. The stream must have that many rows left."""
        pieces = []
        while count:
            table = next(self._tables) if self._remainder is None else self._remainder
            piece = table.slice(0, count)
            self._remainder = table.slice(count) if count < len(table) else None
            pieces.append(piece)
            count -= len(piece)
        return pieces


class Sorter:
    """Sorts rows on disk by "rank", which is the position that the caller wants a row to have.

    Rows are spilled to a temporary file in buckets of consecutive ranks. Each bucket is small enough to sort in memory.
    """

    def __init__(self, num_ranks: int, total_bytes: int, scratch: Path | None) -> None:
        """Size the buckets for ranks from 0 to about `num_ranks`, whose rows take at most `total_bytes` in all."""
        self._ranks_per_bucket = max(num_ranks * BUCKET_BYTES // max(total_bytes, 1), 1)
        # Maps each bucket to the indices of its record batches in the spill file.
        self._batches_of_bucket: dict[int, list[int]] = defaultdict(list)
        self._spill_file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (`tables` closes it)
        self._writer: pa.ipc.RecordBatchFileWriter | None = None

    def add(self, table: pa.Table, ranks: np.ndarray) -> None:
        """Write a table's rows to disk, as record batches that each belong to one bucket."""
        order = np.argsort(ranks)
        sorted_table = table.append_column("rank", pa.array(ranks)).take(order)
        if self._writer is None:
            self._writer = pa.ipc.new_file(self._spill_file, sorted_table.schema)
        bucket_of_row = ranks[order].astype(int) // self._ranks_per_bucket
        buckets, starts, lengths = np.unique(bucket_of_row, return_index=True, return_counts=True)
        for bucket, start, length in zip(buckets.tolist(), starts.tolist(), lengths.tolist(), strict=True):
            for batch in sorted_table.slice(start, length).to_batches():
                self._batches_of_bucket[bucket].append(self._writer.stats.num_record_batches)
                self._writer.write_batch(batch)

    def tables(self) -> Iterator[pa.Table]:
        """Yield all rows in order, a bucket at a time. Call this once, after the last table has been added."""
        with self._spill_file:
            if self._writer is None:
                return
            self._writer.close()
            reader = pa.ipc.open_file(self._spill_file)
            for _, batch_numbers in sorted(self._batches_of_bucket.items()):
                table = pa.Table.from_batches([reader.get_batch(number) for number in batch_numbers])
                order = np.argsort(table["rank"].to_numpy())
                yield table.drop_columns("rank").take(order)
