"""One or more manifest files, as a stream of requests."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from batchrun.core.errors import RowError
from batchrun.core.requests import content_hash
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.manifests.fields import KNOWN_FIELDS
from batchrun.manifests.formats import open_reader
from batchrun.manifests.formats.files import files_below
from batchrun.manifests.parser import Reading, RecordParser
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Fields, Hints, Reader, Source, folded

_INPUT_COLUMNS = (
    "prompt",
    "messages",
    "prompt_token_ids",
    "question",
    "questions",
    "primitive",
    "instruction",
    "conversations",
)
_TEXT_COLUMNS = {"id", "prompt", "document", "document_path", "question"}
_TEXT_COLUMNS |= {name for name, each in RECORD_SETTINGS.items() if each.is_text}
_JSON_COLUMNS = (KNOWN_FIELDS - _TEXT_COLUMNS) | {"criteria"}
_PLACE = re.compile(r"(, [a-z]+ [0-9]+)+$")
_MOST_ALIKE = 20


class Manifest:
    def __init__(self, patterns: Iterable[Path], reading: Reading, warn: Callable[[str], None]) -> None:
        patterns = list(patterns)
        self.warnings: list[str] = []
        self.layouts: dict[str, Any] = {}
        self._warn, self._alike, self._warned = warn, Counter[str](), set[tuple[str, str]]()
        self.paths = matching_files(patterns, self.warn, must_read_all=not reading.earlier_rules)
        self.shard_by = reading.shard_by
        self.name = str(self.paths[0]) + (f" (and {len(self.paths) - 1} more)" if len(self.paths) > 1 else "")
        is_one_table = len(patterns) == 1 and patterns[0].is_dir()
        self.parser = RecordParser(reading, self.warn, needs_ids=len(self.paths) > 1 and not is_one_table)
        sought, header = self.parser.sought, [each.strip() for each in (reading.header or "").split(",") if each]
        names, as_json = (_INPUT_COLUMNS, _JSON_COLUMNS) if sought is None else (sought, ())
        used = {"id", *(name for alternatives in self.parser.required for name in alternatives)}
        if sought is None:
            used |= KNOWN_FIELDS
        if reading.shard_by:
            used.add(folded(reading.shard_by))
        self._hints = Hints(
            sought=names,
            as_json=as_json,
            names_classes=sought is not None,
            encoding=reading.encoding,
            columns=header,
            table=reading.table,
            warn=self.warn,
            layouts=self.layouts,
            used=used,
            is_manifest=True,
            folders=[pattern for pattern in patterns if pattern.is_dir()],
            earlier_defaults=reading.earlier_defaults,
            earlier_rules=reading.earlier_rules,
        )
        self._root = os.path.commonpath([os.path.abspath(path.parent) for path in self.paths])

    def open(self, number: int) -> tuple[Reader, Source]:
        path = self.paths[number]
        reader = open_reader(path, self._hints)
        name = os.path.relpath(path, self._root).encode(errors="replace").decode()
        return reader, Source(name, reader.unit, reader.folder or path.parent, reader.implied, reader.notation)

    def records(self) -> Iterator[tuple[Source, int, int, Fields | RowError]]:
        """Each with what the parser takes besides: its source, its line, and its position from 1."""
        position = count(1)
        for reader, source in map(self.open, range(len(self.paths))):
            yield from ((source, place[0], next(position), record) for place, record in reader.read_all())

    def warn(self, warning: str) -> None:
        """Once for each file, since a record that is read again would repeat it under another line."""
        origin, _, text = warning.partition(": ")
        if (subject := (_PLACE.sub("", origin), text)) not in self._warned and self._alike[text] < _MOST_ALIKE:
            self._warned.add(subject)
            self._alike[text] += 1
            self.warnings.append(warning)
            self._warn(warning + " (further files like it are not named)" * (self._alike[text] == _MOST_ALIKE))

    def stamps(self) -> list[Stamp | None]:
        return [stamp_of(file) for path in self.paths for file in (files_below(path) if path.is_dir() else [path])]

    def digest(self) -> str:
        """For one file, its SHA-256."""
        digests = []
        for path in self.paths:
            if path.is_dir():  # Its documents' contents are in their requests' hashes.
                digests.append(content_hash([bytes(each.relative_to(path)) for each in files_below(path)]))
                continue
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return digests[0] if len(digests) == 1 else content_hash(digests)
