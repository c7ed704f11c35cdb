"""Lays out the samples of requests with `n` above 1: as lists in the wide table, or as one row for each sample.

The wide table (`wide.py`) has one row per record of the job's input file, with extra columns for its answers. "Cells"
are the values that one answer contributes to those columns, under names like "text" and "truncated".
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import column_of
from batchrun.manifests.record import folded

# Maps the name of each cell that lists all samples to the name of the cell that holds only the first sample.
SAMPLE_LISTS = {"samples": "text", "samples_truncated": "truncated", "samples_reasoning": "reasoning"}


class WideBatch(NamedTuple):
    """Some rows of the wide table."""

    table: pa.Table
    # An Arrow column of record ids, null where a record has no stored answer. It is None unless ids were requested.
    request_ids: Any


def sample_cells(rows: pa.Table) -> dict[str, pa.Array]:
    """Return the list cells (see SAMPLE_LISTS) for these stored rows. They are null in a row with only one sample."""
    if rows["samples"].null_count == len(rows):
        return {}
    samples = column_of(rows, "samples")
    items = samples.flatten()
    offsets = np.concatenate([[0], _lengths(samples).cumsum()])
    is_truncated = pc.equal(items.field("finish_reason"), "length")
    return {
        "samples": pa.ListArray.from_arrays(offsets, items.field("text"), mask=samples.is_null()),
        "samples_truncated": pa.ListArray.from_arrays(offsets, is_truncated, mask=samples.is_null()),
        "samples_reasoning": column_of(rows, "sample_reasonings"),
    }


def with_single_samples(cells: pa.Table, list_name: str) -> pa.Array:
    """Return the list column `list_name`, filling in a one-item list for each request that had only one sample."""
    first = column_of(cells, SAMPLE_LISTS[list_name])
    # The offsets 0, 1, 2, ... wrap each value in a list of its own.
    singles = pa.ListArray.from_arrays(np.arange(len(first) + 1), first, mask=first.is_null())
    return pc.coalesce(column_of(cells, list_name), singles)


class SampleTable:
    """The wide table with one row for each sample, in which the usual columns hold that sample's values.

    If several questions have samples, a record's k-th row holds the k-th sample of each question.
    """

    def __init__(self, wide_schema: pa.Schema, list_columns: dict[str, str]) -> None:
        """Build the schema. `list_columns` maps each first-sample column to the column that lists all its samples."""
        self._list_columns = list_columns
        self._kept_names = [name for name in wide_schema.names if name not in list_columns.values()]
        # A sample's row gets an `id` of its own, like "7#2". The record's id moves to `source_id`.
        input_id_column = next((name for name in self._kept_names if folded(name) == "id"), None)
        self._lacks_id = input_id_column is None
        taken_names = set(map(folded, self._kept_names))  # `folded` trims and lower-cases a name.
        source_id_name = _unused_name("source_id", taken_names)

        fields = [pa.field("id", pa.string()), pa.field(_unused_name("sample", taken_names), pa.int64())]
        if self._lacks_id:
            fields.append(pa.field(source_id_name, pa.string()))
        for name in self._kept_names:
            field = wide_schema.field(name)
            fields.append(field.with_name(source_id_name) if name == input_id_column else field)
        self.schema = pa.schema(fields, wide_schema.metadata)

    def tables(self, batches: Iterator[WideBatch]) -> Iterator[pa.Table]:
        """Yield each batch with one row for each sample.

        A record that was not answered gets no row, and a record with only errors gets one.
        """
        for table, request_ids in batches:
            # A record gets as many rows as its longest list of samples, and at least one if it has a stored result.
            num_samples = request_ids.is_valid().to_numpy().astype(np.int64)
            for name in self._list_columns.values():
                num_samples = np.maximum(num_samples, _lengths(column_of(table, name)))
            # For each new row: its record's row in the wide table, and which of that record's samples it holds.
            # With num_samples [2, 0, 3], `records` is [0, 0, 2, 2, 2] and `sample_indices` is [0, 1, 0, 1, 2].
            records = np.repeat(np.arange(len(table)), num_samples)
            first_rows = num_samples.cumsum() - num_samples
            sample_indices = np.arange(len(records)) - first_rows[records]

            source_ids = request_ids.take(records)
            sample_numbers = pa.array(sample_indices + 1)
            sample_ids = pc.binary_join_element_wise(source_ids, sample_numbers.cast(pa.string()), "#")
            columns = [sample_ids, sample_numbers]
            if self._lacks_id:
                columns.append(source_ids)
            for name in self._kept_names:
                if name in self._list_columns:
                    lists = column_of(table, self._list_columns[name])
                    columns.append(_items_at(lists, records, sample_indices))
                else:
                    columns.append(table[name].take(records))
            yield pa.table(columns, self.schema)


def _unused_name(name: str, taken_names: set[str]) -> str:
    """Return the name, prefixed with "batchrun_" as often as needed to avoid the names already in use."""
    while name in taken_names:
        name = f"batchrun_{name}"
    return name


def _lengths(lists: pa.Array) -> np.ndarray:
    """Return the length of each list, which is 0 for a null."""
    return lists.value_lengths().fill_null(0).to_numpy()


def _items_at(lists: pa.Array, rows: np.ndarray, indices: np.ndarray) -> pa.Array:
    """Return `lists[rows[i]][indices[i]]` for each i, or null where that list is too short."""
    lengths = _lengths(lists)
    starts = lengths.cumsum() - lengths
    is_past_end = indices >= lengths[rows]
    return lists.flatten().take(pa.array(starts[rows] + indices, mask=is_past_end))
