"""One reader for each format of file."""

from pathlib import Path

from batchrun.manifests.formats import delimited, json_array
from batchrun.manifests.formats.files import FileRows
from batchrun.manifests.formats.json_object import open_object
from batchrun.manifests.formats.jsonl import JsonLines
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, Hints, Reader

_SPREADSHEET_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_reader(path: Path, hints: Hints) -> Reader:
    """The format is told from the file's content. Only for a table does its name count too."""
    if path.is_dir():
        return FileRows(path, hints)
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(_SPREADSHEET_MAGIC):
        from batchrun.manifests.formats.sheet import SheetRows

        return SheetRows(path, hints)
    if start.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC)):
        from batchrun.manifests.formats.arrow import ArrowRows  # pyarrow is slow to import.

        return ArrowRows(path, hints.names_classes)
    text = TextFile(path, hints.encoding)
    if delimited.is_delimited(text):
        return delimited.DelimitedRows(text, hints)
    return json_array.JsonArray(text) if json_array.is_array(text) else open_object(text, hints) or JsonLines(text)
