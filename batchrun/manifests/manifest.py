"""A job's manifest: its input files, together with the parser that turns their records into requests.

A record is one table row or one JSON object. A manifest holds either ready-made requests, or a user's own table, about
whose rows a task asks questions.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from batchrun.core.errors import RowError
from batchrun.core.requests import content_hash
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.manifests.fields import KNOWN_FIELDS
from batchrun.manifests.formats import open_reader
from batchrun.manifests.formats.files import files_below
from batchrun.manifests.parser import ParseOptions, RecordParser
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Fields, Hints, Reader, Source, folded

# The header row of a table of requests is recognised by having at least one of these column names.
_INPUT_COLUMNS = (
    "prompt",
    "messages",
    "prompt_token_ids",
    "question",
    "questions",
    "primitive",
    "instruction",
    "conversations",
    "continuation",
)
# In a CSV file of requests, the cells of text columns are taken literally, and those of JSON columns are parsed.
_TEXT_SETTINGS = {name for name, option in RECORD_SETTINGS.items() if option.is_text}
_TEXT_COLUMNS = {"id", "prompt", "document", "document_path", "question"} | _TEXT_SETTINGS
_JSON_COLUMNS = (KNOWN_FIELDS - _TEXT_COLUMNS) | {"criteria", "continuation_token_ids"}
_LOCATION_SUFFIX = re.compile(r"(, [a-z]+ [0-9]+)+$")  # Matches an ending like ", line 3, question 2".
_MAX_FILES_PER_WARNING = 20


class Manifest:
    """Finds a job's input files and opens them on demand. `reading` holds the options for reading and parsing them."""

    def __init__(self, patterns: Iterable[Path], reading: ParseOptions, warn: Callable[[str], None]) -> None:
        patterns = list(patterns)
        self.warnings: list[str] = []  # The warnings shown so far. They and `layouts` are saved with the index.
        # For each path, this caches facts that take a full pass over the file to find, such as its CSV quoting style.
        self.layouts: dict[str, Any] = {}
        # If this is set, the first pass saves the parsed requests in a temporary file there, to avoid parsing twice.
        self.spool_folder: Path | None = None
        self._show_warning = warn
        self._num_files_by_warning: Counter[str] = Counter()
        self._warned: set[tuple[str, str]] = set()  # The (file, warning text) pairs that have been shown.
        # A folder with mixed file types is refused, except under the rules of releases up to 0.3, which only warn.
        self.paths = matching_files(patterns, self.warn, must_read_all=not reading.earlier_rules)
        self.shard_by = reading.shard_by
        self.name = str(self.paths[0])
        if len(self.paths) > 1:
            self.name += f" (and {len(self.paths) - 1} more)"
        # In a single file, or a single folder (which counts as one table), a record's position may serve as its id.
        is_single_folder = len(patterns) == 1 and patterns[0].is_dir()
        needs_ids = len(self.paths) > 1 and not is_single_folder
        self.parser = RecordParser(reading, self.warn, needs_ids=needs_ids)
        self._hints = self._hints_for(reading, folders=[pattern for pattern in patterns if pattern.is_dir()])
        self._root = os.path.commonpath([os.path.abspath(path.parent) for path in self.paths])

    def open(self, number: int) -> tuple[Reader, Source]:
        """Return a reader for `self.paths[number]`, and a description of that file for the parser."""
        path = self.paths[number]
        reader = open_reader(path, self._hints)
        relative_path = os.path.relpath(path, self._root)
        name = relative_path.encode(errors="replace").decode()  # A file's name need not be valid Unicode.
        folder = reader.folder or path.parent
        return reader, Source(name, reader.unit, folder, reader.implied, reader.notation, reader.trims_cells)

    def records(self) -> Iterator[tuple[Source, int, int, Fields | RowError]]:
        """Yield the arguments of `parser.parse` for each record: its file, its line, its position and its fields."""
        position = 0
        for number in range(len(self.paths)):
            reader, source = self.open(number)
            for (line, _), record in reader.read_all():
                position += 1
                yield source, line, position, record

    def warn(self, warning: str) -> None:
        """Show a warning of the form "origin: text", at most once per file, since records may be parsed repeatedly."""
        origin, _, text = warning.partition(": ")
        file = _LOCATION_SUFFIX.sub("", origin)
        if (file, text) in self._warned or self._num_files_by_warning[text] == _MAX_FILES_PER_WARNING:
            return
        self._warned.add((file, text))
        self._num_files_by_warning[text] += 1
        self.warnings.append(warning)
        if self._num_files_by_warning[text] == _MAX_FILES_PER_WARNING:
            warning += " (further files like it are not named)"
        self._show_warning(warning)

    def stamps(self) -> list[Stamp | None]:
        """Return every file's size and timestamps, which are used to detect that it has changed."""
        stamps: list[Stamp | None] = []
        for path in self.paths:
            files = files_below(path) if path.is_dir() else [path]
            stamps += map(stamp_of, files)
        return stamps

    def digest(self) -> str:
        """Return a digest of all the files. For a single file, this is the file's SHA-256."""
        digests = [_digest_of(path) for path in self.paths]
        return digests[0] if len(digests) == 1 else content_hash(digests)

    def _hints_for(self, reading: ParseOptions, folders: list[Path]) -> Hints:
        """Collect the job's options that the file readers need."""
        used_columns = {"id"}
        for alternative_names in self.parser.required:
            used_columns.update(alternative_names)
        if reading.shard_by:
            used_columns.add(folded(reading.shard_by))
        is_table_of_requests = self.parser.sought is None  # Otherwise it is a user's own table.
        if is_table_of_requests:
            used_columns |= KNOWN_FIELDS
        return Hints(
            sought=_INPUT_COLUMNS if self.parser.sought is None else self.parser.sought,
            as_json=_JSON_COLUMNS if is_table_of_requests else (),
            names_classes=not is_table_of_requests,
            encoding=reading.encoding,
            columns=[name.strip() for name in (reading.header or "").split(",") if name],
            table=reading.table,
            warn=self.warn,
            layouts=self.layouts,
            used=used_columns,
            is_manifest=True,
            folders=folders,
            earlier_defaults=reading.earlier_defaults,
            earlier_rules=reading.earlier_rules,
        )


def _digest_of(path: Path) -> str:
    if path.is_dir():
        # Hash only the file names. Each document's content is already covered by the hashes of its requests.
        return content_hash([bytes(file.relative_to(path)) for file in files_below(path)])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
