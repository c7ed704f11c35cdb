"""How the user's own values travel through Arrow tables unchanged.

An Arrow column has one type, and a column of JSON Lines or of a workbook need not. Such a column holds each value as
JSON text, and null where a row lacks the key. Its field is marked, and names the type that it gets in a typed file.
"""

import base64
from typing import Any

import msgspec
import pyarrow as pa

# Keys of a field's metadata. They are stored in files.
_JSON_KEY = b"batchrun.json"
_CELLS_KEY = b"batchrun.cells"

_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode = msgspec.json.Decoder().decode


def json_field(name: str, typed_as: pa.DataType) -> pa.Field:
    """Return the field of a column that holds its values as JSON text.

    `typed_as` is the column's type in a typed file. That is Arrow's JSON type if no plainer one holds all the values.
    """
    serialized_type = pa.schema({"": typed_as}).serialize().to_pybytes()
    return pa.field(name, pa.string(), metadata={_JSON_KEY: base64.b64encode(serialized_type)})


def holds_json(field: pa.Field) -> bool:
    """Return whether the field was made by `json_field`."""
    return _JSON_KEY in (field.metadata or {})


def as_cells(field: pa.Field) -> pa.Field:
    """Mark a column of CSV or of a workbook, so that a later pass reads its cells as the first did."""
    return field.with_metadata((field.metadata or {}) | {_CELLS_KEY: b"true"})


def holds_cells(field: pa.Field) -> bool:
    """Return whether the field was marked by `as_cells`."""
    return _CELLS_KEY in (field.metadata or {})


def json_text(value: Any) -> str:
    """Return a value as JSON. What JSON has no type for becomes a string."""
    return _encode(value).decode()


def values_of(field: pa.Field, column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return a column's values as the user gave them."""
    values = column.to_pylist()
    if holds_json(field):
        return [None if text is None else _decode(text) for text in values]
    return values


def typed_field(field: pa.Field) -> pa.Field:
    """Return the field as Parquet and Arrow files have it."""
    if not holds_json(field):
        return field
    serialized_type = base64.b64decode(field.metadata[_JSON_KEY])
    data_type = pa.ipc.read_schema(pa.py_buffer(serialized_type)).types[0]
    typed = field.with_type(data_type)
    if data_type == pa.json_():
        return typed
    typed = typed.remove_metadata()
    return as_cells(typed) if holds_cells(field) else typed


def typed_column(field: pa.Field, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the column in the type of `typed_field`."""
    if not holds_json(field):
        return column
    data_type = typed_field(field).type
    values = values_of(field, column)
    if data_type == pa.json_():
        texts = [None if value is None else json_text(value) for value in values]
        return pa.array(texts, pa.string()).cast(data_type)
    if data_type == pa.string():
        values = [value if value is None or type(value) is str else json_text(value) for value in values]
    return pa.array(values, data_type)
