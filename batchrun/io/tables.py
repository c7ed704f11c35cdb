"""Streams of Arrow tables: cut to size, and put in order."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

BUCKET_BYTES = 64 << 20
_BATCH_BYTES = 16 << 20


def in_batches(tables: Iterable[pa.Table], most_rows: int = 1 << 16) -> Iterator[pa.Table]:
    """The same rows, each batch in one piece. Small tables are joined, and large ones cut."""
    held: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        own_size = table.nbytes / max(len(table), 1)
        while len(table):
            count = min(len(table), most_rows - rows, int((_BATCH_BYTES - size) / max(own_size, 1)) + 1)
            held.append(table.slice(0, count))
            table, rows, size = table.slice(count), rows + count, size + int(count * own_size)
            if rows >= most_rows or size >= _BATCH_BYTES:
                yield pa.concat_tables(held).combine_chunks()
                held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


class Cursor:
    """Takes any number of rows at a time."""

    def __init__(self, tables: Iterator[pa.Table]) -> None:
        self._tables, self._rest = tables, list[pa.Table]()

    def take(self, count: int) -> list[pa.Table]:
        taken = []
        while count:
            table = self._rest.pop() if self._rest else next(self._tables)
            taken.append(table.slice(0, count))
            self._rest += [table.slice(count)] * (count < len(table))
            count -= len(taken[-1])
        return taken


class Sorter:
    """Rows wait on disk, in buckets of ranks that fit in memory."""

    def __init__(self, count: int, size: int, scratch: Path | None) -> None:
        """For about `count` ranks from 0, whose rows take `size` bytes at most."""
        self._bucket_rows = max(count * BUCKET_BYTES // max(size, 1), 1)
        self._batches_of: dict[int, list[int]] = defaultdict(list)
        self._spill = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._writer: pa.ipc.RecordBatchFileWriter | None = None

    def add(self, table: pa.Table, ranks: np.ndarray) -> None:
        order = np.argsort(ranks)
        ranked = table.append_column("rank", pa.array(ranks)).take(order)
        self._writer = self._writer or pa.ipc.new_file(self._spill, ranked.schema)
        buckets = np.unique(ranks[order].astype(int) // self._bucket_rows, return_index=True, return_counts=True)
        for bucket, start, count in zip(*(each.tolist() for each in buckets), strict=True):
            for batch in ranked.slice(start, count).to_batches():
                self._batches_of[bucket].append(self._writer.stats.num_record_batches)
                self._writer.write_batch(batch)

    def tables(self) -> Iterator[pa.Table]:
        """Once, after the last has been added."""
        with self._spill:
            if self._writer is None:
                return
            self._writer.close()
            reader = pa.ipc.open_file(self._spill)
            for _, numbers in sorted(self._batches_of.items()):
                table = pa.Table.from_batches(map(reader.get_batch, numbers))
                yield table.drop_columns("rank").take(np.argsort(table["rank"].to_numpy()))
