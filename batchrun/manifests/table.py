"""A manifest's own columns, as Arrow tables with one row for each record."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.errors import RowError
from batchrun.manifests.formats.arrow import ArrowRows
from batchrun.manifests.formats.grid import Grid
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import Fields

_ROWS_AT_ONCE = 4096
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_encode = msgspec.json.Encoder(enc_hook=str).encode


class OwnColumns:
    """Typed files keep their types. For the others, a column whose values are of no one type becomes text."""

    def __init__(self, manifest: Manifest) -> None:
        self._readers = [manifest.open(number)[0] for number in range(len(manifest.paths))]
        self._typed = [each for each in self._readers if isinstance(each, ArrowRows)]
        schemas = [batch.schema for reader in self._typed for batch in islice(reader.batches(), 1)]
        self._grids = [each for each in self._readers if isinstance(each, Grid) and each.plain_names]
        if len(self._grids) == len(self._readers):
            self.schema = pa.schema({name: pa.string() for each in self._grids for name in each.plain_names or ()})
        elif len(self._typed) == len(self._readers) and all(map(schemas[0].equals, schemas)):
            self.schema = pa.schema([(each.name, _without_dictionary(each.type)) for each in schemas[0]])
        else:
            self._typed, self._grids, self.schema = [], [], self._inferred_schema()

    def tables(self) -> Iterator[pa.Table]:
        for reader in self._typed:
            yield from (pa.Table.from_batches([batch]).cast(self.schema) for batch in reader.batches())
        for grid in self._grids:
            rows = (cells for _, cells in grid.data())
            while some := list(islice(rows, _ROWS_AT_ONCE)):
                yield self._of_cells(grid, some)
        yield from map(self._of_records, () if self._typed or self._grids else self._records())

    def _of_cells(self, grid: Grid, rows: list[list[str]]) -> pa.Table:
        with contextlib.suppress(ValueError):  # Rows of other lengths, or that are not valid text.
            texts = dict(zip(grid.plain_names or (), zip(*rows, strict=True), strict=True))
            columns = (
                [each.strip() or None for each in texts.get(name, [""] * len(rows))] for name in self.schema.names
            )
            return pa.table([pa.array(each, pa.string()) for each in columns], self.schema)
        return self._of_records([{} if isinstance(each, RowError) else each for each in map(grid.fields, rows)])

    def _of_records(self, records: list[Fields]) -> pa.Table:
        if not self.schema.names:
            return pa.table({"": pa.nulls(len(records))}).select([])  # It still has a length.
        return pa.table([_column([record.get(x.name) for record in records], x.type) for x in self.schema], self.schema)

    def _records(self) -> Iterator[list[Fields]]:
        records = (
            {} if isinstance(each, RowError) else {name: each[name] for name in each if name not in one.implied}
            for one in self._readers
            for _, each in one.read_all()
        )
        while some := list(islice(records, _ROWS_AT_ONCE)):
            yield some

    def _inferred_schema(self) -> pa.Schema:
        found: dict[str, set[pa.DataType]] = defaultdict(set)
        for records in self._records():
            for name in dict.fromkeys(name for record in records for name in record):
                try:
                    found[name].add(pa.array([record.get(name) for record in records]).type)
                except _MISFITS:
                    found[name] |= {pa.string()}
        return pa.schema({name: _common_type(types) for name, types in found.items()})


def _without_dictionary(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind  # Each batch may have a dictionary of its own.


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    try:
        common = pa.unify_schemas([pa.schema({"": each}) for each in types], promote_options="permissive")[0].type
    except _MISFITS:
        return pa.string()
    return pa.string() if pa.types.is_null(common) or "struct<>" in str(common) else common  # Parquet has neither.


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        values = [each if each is None or type(each) is str else _encode(each).decode() for each in values]
    return pa.array(values, kind)
