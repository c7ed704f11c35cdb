"""How the user's own values travel through Arrow tables unchanged.

An Arrow column has one type, and a column of JSON Lines or of a workbook need not. Such a column holds each value as
JSON text, and null where a row lacks the key. Its field is marked, and names the type that it gets in a typed file.
"""

import base64
from typing import Any

import msgspec
import pyarrow as pa

_JSON_KEY = b"batchrun.json"
_CELLS_KEY = b"batchrun.cells"

_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode = msgspec.json.Decoder().decode


def json_field(name: str, typed_as: pa.DataType) -> pa.Field:
    """`typed_as` is Arrow's JSON type if no plainer one holds all the values."""
    serialized_type = pa.schema({"": typed_as}).serialize().to_pybytes()
    return pa.field(name, pa.string(), metadata={_JSON_KEY: base64.b64encode(serialized_type)})


def holds_json(field: pa.Field) -> bool:
    return _JSON_KEY in (field.metadata or {})


def as_cells(field: pa.Field) -> pa.Field:
    """Mark a column of CSV or of a workbook, so that a later pass reads its cells as the first did."""
    return field.with_metadata((field.metadata or {}) | {_CELLS_KEY: b"true"})


def holds_cells(field: pa.Field) -> bool:
    return _CELLS_KEY in (field.metadata or {})


def json_text(value: Any) -> str:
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
    kind = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(field.metadata[_JSON_KEY]))).types[0]
    typed = field.with_type(kind)
    if kind == pa.json_():
        return typed
    typed = typed.remove_metadata()
    return as_cells(typed) if holds_cells(field) else typed


def typed_column(field: pa.Field, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the column in the type of `typed_field`."""
    if not holds_json(field):
        return column
    kind = typed_field(field).type
    values = values_of(field, column)
    if kind == pa.json_():
        return pa.array([None if value is None else json_text(value) for value in values], pa.string()).cast(kind)
    if kind == pa.string():
        values = [value if value is None or type(value) is str else json_text(value) for value in values]
    return pa.array(values, kind)
