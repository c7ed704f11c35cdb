"""One or more manifest files, as a stream of requests."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from batchrun.manifests.columns import Columns
from batchrun.manifests.fields import KNOWN_FIELDS
from batchrun.manifests.formats import open_reader
from batchrun.manifests.parser import Reading, RecordParser, Source
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Hints, Reader
from batchrun.requests import content_hash
from batchrun.settings.table import RECORD_SETTINGS
from batchrun.stamps import Stamp, stamp_of

_INPUT_COLUMNS = ("prompt", "messages", "prompt_token_ids", "question", "questions", "primitive")
_TEXT_COLUMNS = {"id", "prompt", "document", "document_path", "question"}
_TEXT_COLUMNS |= {name for name, each in RECORD_SETTINGS.items() if each.is_text}
_JSON_COLUMNS = (KNOWN_FIELDS - _TEXT_COLUMNS) | {"criteria"}


class Manifest:
    def __init__(self, patterns: Iterable[Path], reading: Reading, warn: Callable[[str], None]) -> None:
        patterns = list(patterns)
        self.paths = matching_files(patterns)
        self.name = str(self.paths[0]) + (f" (and {len(self.paths) - 1} more)" if len(self.paths) > 1 else "")
        self.shard_by, self.columns = reading.shard_by, reading.columns or Columns()
        self._hints = Hints(_INPUT_COLUMNS, _JSON_COLUMNS, False, reading.encoding, warn)
        if self.columns.questions:
            self._hints = Hints(self.columns.required["--document-field"], (), True, reading.encoding, warn)
        is_one_dataset = len(patterns) == 1 and patterns[0].is_dir()
        self.parser = RecordParser(reading, warn, needs_ids=len(self.paths) > 1 and not is_one_dataset)
        self._root = os.path.commonpath([os.path.abspath(path.parent) for path in self.paths])

    def open(self, number: int) -> tuple[Reader, Source]:
        path = self.paths[number]
        reader = open_reader(path, self._hints)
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
