"""One or more manifest files, as a stream of requests."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from batchrun.errors import Refusal
from batchrun.manifests.columns import Columns
from batchrun.manifests.fields import KNOWN_FIELDS
from batchrun.manifests.formats import json_array
from batchrun.manifests.formats.delimited import DelimitedRows, is_delimited
from batchrun.manifests.formats.jsonl import JsonLines
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.parser import Reading, RecordParser, Source
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, Place, Record
from batchrun.requests import content_hash
from batchrun.settings.table import RECORD_SETTINGS
from batchrun.stamps import Stamp, stamp_of

_SPREADSHEET_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_INPUT_COLUMNS = ("prompt", "messages", "prompt_token_ids", "question", "questions", "primitive")
_TEXT_COLUMNS = {"id", "prompt", "document", "document_path", "question"}
_TEXT_COLUMNS |= {name for name, each in RECORD_SETTINGS.items() if each.is_text}
_JSON_COLUMNS = (KNOWN_FIELDS - _TEXT_COLUMNS) | {"criteria"}


class Reader(Protocol):
    unit: str  # What the format calls a record's place.

    def read_all(self) -> Iterator[Record]: ...

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        """`places` must be in file order."""


class Manifest:
    def __init__(self, patterns: Iterable[Path], reading: Reading, warn: Callable[[str], None]) -> None:
        patterns = list(patterns)
        self.paths = matching_files(patterns)
        self.name = str(self.paths[0]) + (f" (and {len(self.paths) - 1} more)" if len(self.paths) > 1 else "")
        self.shard_by, self.columns, self._warn = reading.shard_by, reading.columns or Columns(), warn
        is_one_dataset = len(patterns) == 1 and patterns[0].is_dir()
        self.parser = RecordParser(reading, warn, needs_ids=len(self.paths) > 1 and not is_one_dataset)
        self._root = os.path.commonpath([os.path.abspath(path.parent) for path in self.paths])

    def open(self, number: int) -> tuple[Reader, Source]:
        path = self.paths[number]
        reader = self._reader_for(path)
        name = os.path.relpath(path, self._root).encode(errors="replace").decode()
        return reader, Source(name, reader.unit, path.parent)

    def stamps(self) -> list[Stamp | None]:
        return list(map(stamp_of, self.paths))

    def digest(self) -> str:
        """For one file, its SHA-256."""
        digests = []
        for path in self.paths:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digests[0] if len(digests) == 1 else content_hash(digests)

    def _reader_for(self, path: Path) -> Reader:
        """The format is told from the file's content. Only for a table does its name count too."""
        with path.open("rb") as file:
            start = file.read(8)
        if start.startswith(_SPREADSHEET_MAGIC):
            raise Refusal(f"manifest {path} is a zip archive or a spreadsheet; save it as CSV")
        if start.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC)):
            from batchrun.manifests.formats.arrow import ArrowRows  # pyarrow is slow to import.

            return ArrowRows(path, names_classes=bool(self.columns.questions))
        text = TextFile(path)
        if not is_delimited(text):
            return json_array.JsonArray(text) if json_array.is_array(text) else JsonLines(text)
        if self.columns.questions:
            return DelimitedRows(text, self.columns.required["--document-field"], (), self._warn)
        return DelimitedRows(text, _INPUT_COLUMNS, _JSON_COLUMNS, self._warn)
