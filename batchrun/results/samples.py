"""The samples of requests with `n` above 1: as lists in the wide table, and as one row for each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import column_of
from batchrun.manifests.record import folded

# The wide table's lists of samples, each with the cell that holds the first sample alone.
SAMPLE_LISTS = {"samples": "text", "samples_truncated": "truncated", "samples_reasoning": "reasoning"}


class WideBatch(NamedTuple):
    table: pa.Table
    request_ids: Any  # If they were asked for: a column, which is null for a record that has no stored answer.


def sample_cells(rows: pa.Table) -> dict[str, pa.Array]:
    """Return the lists of samples for some stored rows. They are null in a row with only one sample."""
    if rows["samples"].null_count == len(rows):
        return {}
    samples = column_of(rows, "samples")
    items = samples.flatten()
    counts = samples.value_lengths().fill_null(0).to_numpy()
    offsets = np.concatenate([[0], counts.cumsum()])
    is_truncated = pc.equal(items.field("finish_reason"), "length")
    return {
        "samples": pa.ListArray.from_arrays(offsets, items.field("text"), mask=samples.is_null()),
        "samples_truncated": pa.ListArray.from_arrays(offsets, is_truncated, mask=samples.is_null()),
        "samples_reasoning": column_of(rows, "sample_reasonings"),
    }


def with_single_samples(cells: pa.Table, kind: str) -> pa.Array:
    """Return one of the lists of samples, in which a request that had only one has a list of that one."""
    first = column_of(cells, SAMPLE_LISTS[kind])
    singles = pa.ListArray.from_arrays(np.arange(len(first) + 1), first, mask=first.is_null())
    return pc.coalesce(column_of(cells, kind), singles)


class SampleTable:
    """The wide table with one row for each sample, in which the usual columns hold that sample's values.

    Where several questions have samples, a record's second row has the second of each, and so on.
    """

    def __init__(self, wide_schema: pa.Schema, list_columns: dict[str, str]) -> None:
        """`list_columns` gives, for each column that holds a first sample, the column that lists them all."""
        self._list_columns = list_columns
        self._kept = [name for name in wide_schema.names if name not in list_columns.values()]
        own_id = next((name for name in self._kept if folded(name) == "id"), None)
        self._lacks_id = own_id is None
        taken = set(map(folded, self._kept))
        source_id = _free_name("source_id", taken)
        fields = [pa.field("id", pa.string()), pa.field(_free_name("sample", taken), pa.int64())]
        if self._lacks_id:
            fields.append(pa.field(source_id, pa.string()))
        for name in self._kept:
            fields.append(wide_schema.field(name).with_name(source_id if name == own_id else name))
        self.schema = pa.schema(fields, wide_schema.metadata)

    def tables(self, batches: Iterator[WideBatch]) -> Iterator[pa.Table]:
        """Yield no row for a record that the first pass did not answer, and one for a record with only errors."""
        for table, request_ids in batches:
            counts = request_ids.is_valid().to_numpy().astype(np.int64)
            for name in self._list_columns.values():
                counts = np.maximum(counts, _lengths(column_of(table, name)))
            records = np.repeat(np.arange(len(table)), counts)
            sample_indices = np.arange(len(records)) - np.repeat(counts.cumsum() - counts, counts)

            source_ids = request_ids.take(records)
            numbers = pa.array(sample_indices + 1)
            columns = [pc.binary_join_element_wise(source_ids, numbers.cast(pa.string()), "#"), numbers]
            if self._lacks_id:
                columns.append(source_ids)
            for name in self._kept:
                if name in self._list_columns:
                    columns.append(_items_at(column_of(table, self._list_columns[name]), records, sample_indices))
                else:
                    columns.append(table[name].take(records))
            yield pa.table(columns, self.schema)


def _free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"batchrun_{name}"
    return name


def _lengths(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy()


def _items_at(lists: pa.Array, rows: np.ndarray, indices: np.ndarray) -> pa.Array:
    """Return an item from each of these rows' lists, or null where the list is too short."""
    lengths = _lengths(lists)
    starts = lengths.cumsum() - lengths
    return lists.flatten().take(pa.array(starts[rows] + indices, mask=indices >= lengths[rows]))
