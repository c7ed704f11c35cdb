"""The bytes of a part: an Arrow IPC file. Its checksum and its rows' identities are where plain readers do not look."""

import base64
import json
import zlib
from pathlib import Path

import pyarrow as pa

from batchrun.io.identity import Identity
from batchrun.io.schema import EARLIER_SCHEMAS, SCHEMA

_MARK = b"batchrun-crc32:"
_BLANK = b"0" * 8


class LaterFormat(ValueError):
    pass


def encode(table: pa.Table, identities: list[Identity]) -> bytearray:
    (batch,) = table.combine_chunks().to_batches() if len(table) else [pa.RecordBatch.from_pylist([], SCHEMA)]
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, SCHEMA) as writer:
        described = base64.b64encode(b"\n".join(each.json for each in identities))  # So that it cannot hold the mark.
        writer.write_batch(batch, custom_metadata={"checksum": _MARK + _BLANK, "identities": described})
    content = bytearray(sink.getvalue())
    at = content.index(_MARK) + len(_MARK)  # The batch's header comes before any user's text.
    content[at : at + len(_BLANK)] = _checksum(content, at)
    return content


def decode(content: bytes) -> tuple[pa.Table, list[Identity]]:
    """Raises ValueError if the part is damaged. One rewritten by another tool has no checksum to check.

    A part of an earlier format gets nulls for the columns that it lacks.
    """
    try:
        reader = pa.ipc.open_file(pa.py_buffer(content))
        facts = reader.num_record_batches == 1 and reader.get_batch_with_custom_metadata(0).custom_metadata
        if facts:
            at = content.index(_MARK) + len(_MARK)
            if content[at : at + len(_BLANK)] != _checksum(content, at):
                raise ValueError("its checksum is wrong")
        table = reader.read_all()
        if table.schema.names[: len(SCHEMA)] == SCHEMA.names and table.num_columns > len(SCHEMA) and facts:
            raise LaterFormat
        if not any(map(table.schema.equals, [SCHEMA, *EARLIER_SCHEMAS])):
            raise ValueError("its columns are not those of batchrun's results")
        table.validate(full=not facts)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(str(error)) from error
    for field in list(SCHEMA)[table.num_columns :]:
        table = table.append_column(field, pa.nulls(len(table), field.type))
    described = base64.b64decode((facts or {}).get(b"identities", b""))
    return table, [Identity(**json.loads(each)) for each in described.splitlines()]


def is_outdated(part: Path) -> bool:
    with part.open("rb") as file:
        return len(pa.ipc.open_file(file).schema) < len(SCHEMA)


def _checksum(content: bytes | bytearray, at: int) -> bytes:
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[at + len(_BLANK) :], zlib.crc32(view[:at]))
