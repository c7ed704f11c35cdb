"""A manifest's own columns as they were given, in Arrow tables with one row for each record."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import Any

import pyarrow as pa

from batchrun.core import own_values
from batchrun.core.errors import RowError
from batchrun.manifests.column_type import ColumnType
from batchrun.manifests.formats.arrow import FOLDER_KEY, ArrowRows
from batchrun.manifests.formats.delimited import DelimitedRows
from batchrun.manifests.formats.grid import Grid
from batchrun.manifests.formats.text import UNDECODED
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import Fields, Item, Reader

_ROWS_AT_ONCE = 4096


class OwnColumns:
    """Typed files keep their types, and CSV stays text. See `own_values` for a column that has no one type."""

    def __init__(self, manifest: Manifest) -> None:
        self._readers = [manifest.open(number)[0] for number in range(len(manifest.paths))]
        self._typed_files = [reader for reader in self._readers if isinstance(reader, ArrowRows)]
        self._text_files = [reader for reader in self._readers if isinstance(reader, DelimitedRows)]
        common_schema = _common_schema(self._typed_files) if self._typed_files == self._readers else None
        if common_schema is not None:
            self.schema = common_schema
            self.tables = self._typed_tables
        elif self._text_files == self._readers:
            names = dict.fromkeys(name for file in self._text_files for name in file.own_columns())
            self.schema = pa.schema([own_values.as_cells(pa.field(name, pa.string())) for name in names])
            self.tables = self._text_tables
        else:
            self.schema = self._inferred_schema()
            self.tables = self._inferred_tables

    def _typed_tables(self) -> Iterator[pa.Table]:
        for file in self._typed_files:
            for batch in file.batches():
                present = dict(zip(batch.schema.names, batch.columns, strict=True))
                columns = [
                    present[field.name] if field.name in present else pa.nulls(len(batch), field.type)
                    for field in self.schema
                ]
                yield pa.table(columns, self.schema)

    def _text_tables(self) -> Iterator[pa.Table]:
        for file in self._text_files:
            places = file.own_columns()
            for rows in _in_lists(file.given_rows()):
                cells = list(zip_longest(*rows))
                filled = {name: _text_column(cells[at]) for name, at in places.items() if at < len(cells)}
                empty = pa.nulls(len(rows), pa.string())
                yield pa.table([filled.get(name, empty) for name in self.schema.names], self.schema)

    def _inferred_tables(self) -> Iterator[pa.Table]:
        for records in self._records():
            if self.schema.names:
                yield pa.table([_column(field, records) for field in self.schema], self.schema)
            else:
                yield pa.table({"": pa.nulls(len(records))}).select([])  # It still has a length.

    def _records(self) -> Iterator[list[Fields]]:
        return _in_lists(record for reader in self._readers for record in _own_records(reader))

    def _inferred_schema(self) -> pa.Schema:
        types: dict[str, ColumnType] = defaultdict(ColumnType)
        num_present = Counter[str]()
        num_records = 0
        for records in self._records():
            counts = Counter(name for record in records for name in record)
            for name in counts:
                types[name].add(_values(name, records))
            num_present += counts
            num_records += len(records)
        are_cells = all(isinstance(reader, Grid) for reader in self._readers)
        return pa.schema([_field(name, types[name], num_present[name] < num_records, are_cells) for name in types])


def _in_lists(items: Iterator[Item]) -> Iterator[list[Item]]:
    while some := list(islice(items, _ROWS_AT_ONCE)):
        yield some


def _common_schema(files: list[ArrowRows]) -> pa.Schema | None:
    """Return the columns of all these files, or None if they give one column different types."""
    schemas = [batch.schema for file in files for batch in islice(file.batches(), 1)]
    try:
        common = pa.unify_schemas(schemas)
    except pa.ArrowException:
        return None
    fields = list(common)
    if len(schemas) > 1:
        fields = list(map(_for_several_files, fields))
    metadata = dict(common.metadata or {})
    metadata.pop(FOLDER_KEY, None)
    if b"pandas" in metadata:
        partition_names = {name for file in files for name in file.partition}
        metadata[b"pandas"] = _pandas_metadata(metadata[b"pandas"], partition_names)
    return pa.schema(fields, metadata)


def _for_several_files(field: pa.Field) -> pa.Field:
    """One of them may lack the column, and together they may have more categories than a small index counts."""
    if pa.types.is_dictionary(field.type):
        field = field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
    return field.with_nullable(True)


def _pandas_metadata(given: bytes, partition_names: set[str]) -> bytes:
    """Return it without what no longer holds of the table, on which pandas would fail."""
    try:
        facts = json.loads(given)
        # Our columns' names cannot be read as the numbers or tuples that the frame's own names were.
        levels = facts["column_indexes"]
        if len(levels) != 1 or levels[0]["pandas_type"] not in ("unicode", "object"):
            facts["column_indexes"] = []
        for column in facts["columns"]:
            if column["name"] in partition_names:
                column.update(pandas_type="unicode", numpy_type="object", metadata=None)
    except (ValueError, LookupError, TypeError):
        return given
    return json.dumps(facts).encode()


def _text_column(cells: Iterable[str | None]) -> pa.Array:
    texts = [cell or None for cell in cells]
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:  # An error row has bytes that are not text.
        return pa.array([text and UNDECODED.sub("\ufffd", text) for text in texts], pa.string())


def _own_records(reader: Reader) -> Iterable[Fields]:
    if isinstance(reader, Grid):
        places = reader.own_columns()
        return ({name: _cell_at(cells, at) for name, at in places.items()} for cells in reader.given_rows())
    records = ({} if isinstance(record, RowError) else record for _, record in reader.read_all())
    if not reader.implied:
        return records
    return ({name: value for name, value in record.items() if name not in reader.implied} for record in records)


def _cell_at(cells: list[Any], at: int) -> Any:
    if at >= len(cells) or cells[at] == "":
        return None
    return UNDECODED.sub("\ufffd", cells[at]) if type(cells[at]) is str else cells[at]


def _values(name: str, records: list[Fields]) -> list[Any]:
    values = [record.get(name) for record in records]
    return [value if value == value else None for value in values]  # NaN is how pandas writes a gap.


def _field(name: str, column: ColumnType, is_sometimes_absent: bool, are_cells: bool) -> pa.Field:
    exact_type = column.arrow_type()
    if exact_type is not None and not (is_sometimes_absent and column.is_from_json and not are_cells):
        field = pa.field(name, exact_type)
    else:
        typed_as = column.arrow_type(widens_integers=True)
        if typed_as is None or not column.is_from_json:
            typed_as = pa.string() if are_cells else pa.json_()
        field = own_values.json_field(name, typed_as)
    return own_values.as_cells(field) if are_cells else field


def _column(field: pa.Field, records: list[Fields]) -> pa.Array:
    name = field.name
    if not own_values.holds_json(field):
        return pa.array(_values(name, records), field.type)
    return pa.array([own_values.json_text(record[name]) if name in record else None for record in records], field.type)
