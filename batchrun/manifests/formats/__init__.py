"""One reader for each format of file."""

from pathlib import Path

from batchrun.errors import Refusal
from batchrun.manifests.formats import delimited, json_array
from batchrun.manifests.formats.jsonl import JsonLines
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, Hints, Reader

_SPREADSHEET_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_reader(path: Path, hints: Hints) -> Reader:
    """The format is told from the file's content. Only for a table does its name count too."""
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(_SPREADSHEET_MAGIC):
        raise Refusal(f"manifest {path} is a zip archive or a spreadsheet; save it as CSV")
    if start.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC)):
        from batchrun.manifests.formats.arrow import ArrowRows  # pyarrow is slow to import.

        return ArrowRows(path, hints.names_classes)
    text = TextFile(path, hints.encoding)
    if delimited.is_delimited(text):
        return delimited.DelimitedRows(text, hints)
    return json_array.JsonArray(text) if json_array.is_array(text) else JsonLines(text)
